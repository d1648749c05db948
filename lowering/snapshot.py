"""A program's outline at one moment, small enough to keep while passes change the program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lowering.ir.graph import Value
from lowering.ir.program import Program


class Change(NamedTuple):
    name: str
    before: str | None  # None if it was added
    after: str | None  # None if it was removed


class Snapshot(NamedTuple):
    ops: Counter[str]
    inputs: dict[str, str]  # types as text, by name
    outputs: dict[str, str]  # by position
    weights: dict[str, str]
    weight_bytes: int

    @classmethod
    def of(cls, program: Program) -> Snapshot:
        outputs = (str(arg.type) if type(arg) is Value else repr(arg) for arg in program.user_outputs)
        return cls(
            Counter(node.op for node in program.graph.walk()),
            {value.name: str(value.type) for value in program.user_inputs},
            {str(position): text for position, text in enumerate(outputs)},
            {target: str(weight.type or "object") for target, weight in program.weights.items()},
            sum(blob.size for blob in {weight.blob for weight in program.weights.values()}),
        )

    @property
    def nodes(self) -> int:
        return self.ops.total()


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    every = (Change(name, before.get(name), after.get(name)) for name in {**before, **after})
    return [change for change in every if change.before != change.after]
