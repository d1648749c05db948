"""Each workload on each runtime: as it was exported, as rewritten by hand, and after `--target`.

`python -m benchmarks.bench_runtimes NAME...` measures some of the workloads or runtimes. Exports and conversions are
kept in build/runtimes under a digest of what they were made from, so a second run converts only what has changed.
"""

import hashlib
import logging
import math
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.measure import interleaved, print_table
from benchmarks.runtimes import RUNTIMES
from lowering.driver import job
from lowering.targets import reading

FOLDER = Path(__file__).parent.parent / "build" / "runtimes"
TRANSFORMERS = ("dinov2", "minilm", "smollm2")
TOLERANCE = 2e-3  # of the largest output
ROUNDS = 15


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def exported(name, by_hand):
    path = FOLDER / f"{name}-{'hand' if by_hand else 'stock'}-{digest(Path(workloads.__file__))}.pt2"
    if not path.exists():
        program = workloads.export(name, by_hand)
        inputs = program.example_inputs[0]
        with torch.no_grad():
            torch.save((inputs, program.module()(*inputs)), path.with_suffix(".ref"))
        torch.export.save(program, path)
    return path


def lowered(name, target):
    path = FOLDER / f"{name}-lowered-{target}.pt2"
    job.run(job.Job(exported(name, False), path, target=reading.find(target)))
    return path


def converted(source, target):
    """The back end's file, or None if its converter refuses the program."""
    path = FOLDER / f"{digest(source)}{RUNTIMES[target].suffix}"
    failure = path.with_name(f"{path.name}.failed")
    if not path.exists() and not failure.exists():
        import transformers.integrations.moe  # noqa: F401  (it registers an op that a file names)

        try:
            RUNTIMES[target].convert(torch.export.load(source), path)
        except Exception as error:
            failure.write_text(repr(error))
    return None if failure.exists() else path


def runner(source, target, inputs, expected):
    """A call that has given the right result, or why there is none."""
    if (path := converted(source, target)) is None:
        return "fails"
    try:
        call = partial(RUNTIMES[target].load(path), *inputs)
        error = (torch.as_tensor(call()) - expected).abs().max() / expected.abs().max()
    except Exception:
        return "fails"
    return call if error <= TOLERANCE else "wrong"


def measure(name, target):
    """Milliseconds for stock, by hand and ours, each of which may be a word instead."""
    stock = exported(name, False)
    inputs, expected = torch.load(stock.with_suffix(".ref"))
    calls = [runner(path, target, inputs, expected) for path in (stock, exported(name, True), lowered(name, target))]
    times = iter(interleaved(*filter(callable, calls), rounds=ROUNDS, clock=time.process_time))
    return [next(times) * 1e3 if callable(call) else call for call in calls]


def ratio(ours, *others):
    others = [other for other in others if not isinstance(other, str)]
    return ours / min(others) if others and not isinstance(ours, str) else math.nan


def main(words):
    if unknown := set(words) - {*RUNTIMES, *workloads.WORKLOADS}:
        sys.exit(f"no runtime or workload {', '.join(unknown)}; there are {[*RUNTIMES, *workloads.WORKLOADS]}")
    targets, names = ([key for key in keys if key in words] or list(keys) for keys in (RUNTIMES, workloads.WORKLOADS))
    FOLDER.mkdir(parents=True, exist_ok=True)
    times = {(name, target): measure(name, target) for target in targets for name in names}
    print_table(
        ["workload", "runtime", "stock ms", "by hand ms", "`--target` ms", "share of the quicker"],
        [(*key, stock, hand, ours, ratio(ours, stock, hand)) for key, (stock, hand, ours) in times.items()],
    )
    if all((name, "executorch") in times for name in TRANSFORMERS):
        gains = [1 / ratio(times[name, "executorch"][2], times[name, "executorch"][0]) for name in TRANSFORMERS]
        print(f"\nThe transformers on ExecuTorch are {math.prod(gains) ** (1 / 3):.2f} times as fast as stock.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    main(sys.argv[1:])
