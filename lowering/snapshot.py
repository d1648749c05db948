"""A program's outline at one moment, small enough to keep while passes change the program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lowering.ir.graph import Value
from lowering.ir.program import Program

PARTS = ("inputs", "outputs", "weights")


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


class Outline(NamedTuple):
    """What a report compares: all the models of an archive. Names outside the first have their model's before them."""

    ops: Counter[str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: dict[str, str]
    weight_bytes: int
    checksums: dict[str, int | None]  # of weights; None for one that a pass made
    modules: dict[str, Counter[str]]  # the ops that each module calls itself

    @classmethod
    def of(cls, program: Program) -> Outline:
        models = [program, *program.others]
        size = sum(blob.size for blob in {weight.blob for model in models for weight in model.weights.values()})
        whole = cls(Counter(), {}, {}, {}, size, {}, {})
        for model in models:
            part, prefix = Snapshot.of(model), "" if model is program else f"{model.name}: "
            whole.ops.update(part.ops)
            for side in PARTS:
                getattr(whole, side).update((prefix + name, text) for name, text in getattr(part, side).items())
            whole.checksums.update((prefix + name, weight.blob.crc) for name, weight in model.weights.items())
            for (module, op), count in Counter((node.module, node.op) for node in model.graph.walk()).items():
                whole.modules.setdefault(prefix + module, Counter())[op] = count
        return whole

    @property
    def nodes(self) -> int:
        return self.ops.total()


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    every = (Change(name, before.get(name), after.get(name)) for name in {**before, **after})
    return [change for change in every if change.before != change.after]
