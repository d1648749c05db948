"""The `decompose` pass. Only `apply` imports torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from lowering.analysis.memory import Memory
from lowering.analysis.obstacles import find_written
from lowering.ir.program import Program
from lowering.passes.base import Changes, Fidelity, Obstacle, Pass, Phase, Trait, option
from lowering.support.sections import Table, plural


@dataclass(frozen=True)
class Decompose(Pass):
    """Lower to functional or Core ATen with PyTorch's own decompositions.

    In-place ops become pure ones, a write to a buffer or an input becomes an output, and autocast and
    no_grad regions are inlined. Shape guards, sample inputs, annotations and custom ops stay.
    """

    name = "decompose"
    fidelity = Fidelity.ROUNDING
    phase = Phase.OPS
    traits = (Trait.REWRITES,)

    to: Literal["functional", "core"] = option("core", "functional keeps ops such as linear and attention whole")

    def apply(self, program: Program) -> Changes:
        from lowering.passes.decompose.expansion import decompose

        done = decompose(program, to_core=self.to == "core")
        ops = Counter({op.removesuffix(".default"): count for op, count in done.decomposed.items()})
        rows = sorted(ops.items(), key=lambda row: (-row[1], row[0]))
        return Changes(
            f"decomposed {plural(ops.total(), 'op')}, made {plural(done.writes, 'write')} functional"
            f" and inlined {plural(done.regions, 'region')}",
            counts={"decomposed": ops.total(), "writes": done.writes, "regions": done.regions},
            tables=[Table("Decomposed", ["op", "nodes"], rows)] if rows else [],
            data={"ops": dict(rows)},
            left=done.left,
        )

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        if program.is_functional or not find_written(program):
            return []
        memory = Memory.declared(program)
        written = filter(memory.is_changed, memory.inputs_written_in_place)
        if not (names := [program.inputs[value].target or value.name for value in written]):
            return []
        what = f"state that is written in place: {plural(len(names), 'tensor')}, the first {names[0]}"
        return [Obstacle(what, f"{cls.name}:to=functional")]
