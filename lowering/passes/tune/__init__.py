"""The `tune` pass. It imports torch only if there is something to do."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from lowering.ir.program import Program
from lowering.passes.base import Changes, Choice, Fidelity, Pass, Phase, Trait, option
from lowering.support.sections import Table, plural

if TYPE_CHECKING:
    from lowering.targets.fit import Fit
    from lowering.targets.target import Target

BuiltIn = Literal["onnx", "executorch", "litert", "openvino", "coreml"]
_SPLIT_ERROR = 0.01  # of an output, where layers read their inputs as two 8-bit parts


@dataclass(frozen=True)
class Tune(Pass):
    """Take the quick form: share equal work, cancel moves, and fold batch norms.

    With a target, it also rewrites what that back end takes but is measured to run slowly, and gives integer
    weights the form that its quantized kernels match.
    """

    name = "tune"
    fidelity = Fidelity.ROUNDING
    phase = Phase.SPEED
    traits = (Trait.REWRITES, Trait.ADDS_VALUES, Trait.CHANGES_SHAPES, Trait.REWRITES_QDQ)

    target: BuiltIn | Path | None = option(None, "A built-in target, or a TOML file.")
    bans: tuple[str, ...] = option((), "Forms of ops that it must not bring in.")

    def check_order(self, later: list[Pass]) -> None:
        self._resolve()

    def _resolve(self) -> Target:
        from lowering.targets import reading

        return reading.for_pass(self.target, self.bans)

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        from lowering.passes.tune import finding

        target = fit.target
        if not (reasons := list(finding.describe_work(fit))):
            return None
        step = cls(target.files[0] if target.files else cast(BuiltIn, target.name), tuple(map(str, target.learnt)))
        return Choice(step, ", and ".join(reasons[:2]))

    def apply(self, program: Program) -> Changes:
        from lowering.passes.tune.steps import run

        done: Counter[str] = +run(program, target := self._resolve())
        is_lossy = target.preferences.weight_kernel == "dynamic" and done["gave a layer its integer kernel"]
        return Changes(
            f"made {plural(done.total(), 'change')}" + (f" for {target.name}" if self.target else ""),
            {"changes": done.total()},
            [Table("", ("what", "times"), done.most_common())],
            {"changes": dict(done)},
            fidelity=Fidelity.LOSSY if is_lossy else None if done else Fidelity.EXACT,
            error_bound=_SPLIT_ERROR if is_lossy else None,
        )
