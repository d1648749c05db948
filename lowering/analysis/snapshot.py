"""A program's outline at one moment, small enough to keep while passes change the program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lowering.ir.graph import Value
from lowering.ir.program import Program, stored_bytes

PARTS = ("inputs", "outputs", "weights")


class Change(NamedTuple):
    name: str
    before: str | None  # None if it was added
    after: str | None  # None if it was removed


class Outline(NamedTuple):
    """What a report compares: all the models of an archive. Names outside the first have their model's before them."""

    ops: Counter[str]
    inputs: dict[str, str]  # types as text, by name
    outputs: dict[str, str]  # by position
    weights: dict[str, str]
    weight_bytes: int
    checksums: dict[str, int | None]  # of weights; None for one that a pass made
    modules: dict[str, Counter[str]]  # the ops that each module calls itself

    @classmethod
    def of(cls, program: Program) -> Outline:
        size = stored_bytes(weight for model in program.models for weight in model.weights.values())
        whole = cls(Counter(), {}, {}, {}, size, {}, {})
        for model in program.models:
            prefix = "" if model is program else f"{model.name}: "
            whole.inputs.update((prefix + value.name, str(value.type)) for value in model.user_inputs)
            for position, arg in enumerate(model.user_outputs):
                whole.outputs[f"{prefix}{position}"] = str(arg.type) if type(arg) is Value else repr(arg)
            for target, weight in model.weights.items():
                whole.weights[prefix + target] = str(weight.type or "object")
                whole.checksums[prefix + target] = weight.blob.crc
            for (module, op), count in Counter((node.module, node.op) for node in model.graph.walk()).items():
                whole.modules.setdefault(prefix + module, Counter())[op] = count
                whole.ops[op] += count
        return whole

    @property
    def nodes(self) -> int:
        return self.ops.total()


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    every = (Change(name, before.get(name), after.get(name)) for name in {**before, **after})
    return [change for change in every if change.before != change.after]
