"""The `precision` pass."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lowering.errors import BadInput
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.passes.precision import literals
from lowering.support.sections import Section, plural


@dataclass(frozen=True)
class Precision(Pass):
    """Compute in float16 or bfloat16, without overflow. Inputs and outputs keep their dtypes.

    It runs the program to learn each value's range. Mask fills are clamped, large values are scaled by powers of
    two, and only what the budget needs stays in float32.
    """

    name = "precision"
    fidelity = Fidelity.LOSSY
    phase = Phase.WEIGHTS
    traits = (Trait.REWRITES, Trait.ADDS_VALUES)

    to: Literal["float16", "bfloat16"] = option("float16", "The dtype to compute in.")
    budget: float = option(0.01, "The relative error that an output may have.")
    inputs: Path | None = option(None, "A safetensors file of inputs to learn from, in place of the samples.")
    islands: bool = option(True, "false: for hardware with no float32. Rescale, or refuse and name the node.")

    def __post_init__(self) -> None:
        if not 0 < self.budget < 1:
            raise BadInput(f"precision: budget is a relative error above 0 and below 1, not {self.budget:g}")

    def apply(self, program: Program) -> Changes:
        from lowering.passes.precision import report
        from lowering.passes.precision.search import Search

        search = Search(program, DType[self.to], self.inputs, has_islands=self.islands)
        trial = search.run(self.budget)
        program.become(trial.program)
        return report.changes_of(trial, DType[self.to], self.budget)

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        if not (found := list(literals.find_beyond_float16(program))):
            return None
        number, site = found[0]
        lines = [
            f"warning: {plural(len(found), 'constant')} that float16 cannot hold, such as {number:.3g} ({site})",
            f"hint: -p {cls.name} makes the program safe in float16",
        ]
        return Section(
            "float16", lines, data={"beyond": [{"number": number, **site._asdict()} for number, site in found]}
        )
