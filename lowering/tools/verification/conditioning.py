"""What the original itself gives when it rounds otherwise: the measure of how well it is conditioned."""

from __future__ import annotations

from typing import Any

from lowering.bridge.interpreter import RunError
from lowering.tools.verification.closeness import COARSE_GAIN, MOST_NOISE, Noise, Tolerance, compare
from lowering.tools.verification.inputs import Case
from lowering.tools.verification.jitter import Jitter
from lowering.tools.verification.pairing import Pair
from lowering.tools.verification.trial import Trial

_RUNS = 3
_INTEGER_KERNELS = 2**-11  # they round biases and multipliers, and so move numbers this far before a Q
_SINGLE_PRECISION = 1e-6  # a pass with a bound above this may compute doubles as singles


def measure_noise(trial: Trial, case: Case, pairs: list[Pair], errors: list[float]) -> dict[str, Noise]:
    """For each of the results that are off, by these relative errors."""
    bound = trial.tolerance.error_bound
    loss = max(bound, _INTEGER_KERNELS) if trial.candidate.is_converted else bound

    def run(seed: int, gain: float = 1) -> dict[str, Any]:
        jitter = Jitter(seed, gain=gain, as_single=bound > _SINGLE_PRECISION, loss=loss)
        try:
            return trial.pairing.named(trial.run_original(case, jitter=jitter))
        except RunError:
            return {}

    coarse = run(_RUNS, COARSE_GAIN) if max(errors) > MOST_NOISE else {}
    # Only a result that is all noise may be far off, and the one coarse run shows that most are not.
    moves = (compare("", "", pair.expected, coarse.get(pair.name), Tolerance()).relative_error for pair in pairs)
    is_hopeless = min(errors) > bound + MOST_NOISE and max(moves) < 1
    runs = [] if is_hopeless else [run(seed) for seed in range(_RUNS)]
    names = (pair.name for pair in pairs)
    return {name: Noise([results[name] for results in runs if name in results], coarse.get(name)) for name in names}
