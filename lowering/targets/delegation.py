"""The nodes that a back end runs outside its quick delegate, on reference kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lowering.analysis.dependence import Dependence
from lowering.ir.ops import families
from lowering.ir.paths import joined, pattern_of
from lowering.ir.program import Program
from lowering.support.sections import plural
from lowering.targets.target import Target

_FREE = families.RESHAPES | families.IMPLIED_RESHAPES | families.SQUEEZES | families.ALIASES | families.DROPOUTS
_SHOWN = 5


class Fallen(NamedTuple):
    module: str  # those that differ only in their numbers are one
    ops: dict[str, int]

    @property
    def nodes(self) -> int:
        return sum(self.ops.values())

    def to_json(self) -> dict[str, object]:
        return {"module": self.module, "nodes": self.nodes, "ops": self.ops}


def find_fallen(program: Program, target: Target) -> list[Fallen]:
    """The modules with the most come first. Reshapes, idle casts and work on constants do not count."""
    if not target.preferences.delegated:
        return []
    is_computed = Dependence(program).is_computed
    found: dict[str, tuple[list[str], Counter[str]]] = {}
    for node in program.graph.walk():
        results = [value for value in node.results if value.is_tensor and is_computed(value)]
        if not results or node.packet in _FREE or target.preferences.is_delegated(node, is_computed):
            continue
        if node.packet not in families.CASTS or results[0].tensor.dtype != node.operands[0].tensor.dtype:
            modules, ops = found.setdefault(pattern_of(node.module), ([], Counter()))
            modules.append(node.module)
            ops[node.site.op] += 1
    fallen = (Fallen(joined(modules), dict(ops.most_common())) for modules, ops in found.values())
    return sorted(fallen, key=lambda entry: -entry.nodes)


def describe(fallen: list[Fallen], *, shows_all: bool = False) -> Iterator[str]:
    if not fallen:
        return
    yield f"off the delegate: {plural(sum(entry.nodes for entry in fallen), 'node')}"
    for entry in fallen if shows_all else fallen[:_SHOWN]:
        ops = ", ".join(op.removeprefix("aten.") for op in list(entry.ops)[:4]) + ", ..." * (len(entry.ops) > 4)
        yield f"  {entry.nodes:,} in {entry.module or 'the top module'}: {ops}"
    if not shows_all and len(fallen) > _SHOWN:
        yield f"  ... and in {plural(len(fallen) - _SHOWN, 'more module')}"
