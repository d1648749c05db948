"""What `inspect --blocks` and `inspect --module` show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from lowering.analysis.sharding.census import count_split
from lowering.analysis.structure import grouping, kinds, stacks
from lowering.analysis.structure.scopes import Scope
from lowering.analysis.structure.selection import near_paths
from lowering.analysis.structure.stacks import Stack, Structure
from lowering.errors import BadInput
from lowering.ir.annotation_keys import QPARAMS
from lowering.ir.graph import Node, Value
from lowering.ir.ops.families import QUANTIZING_PREFIXES
from lowering.ir.paths import spans
from lowering.ir.program import Program
from lowering.support.sections import Section, Table, plural, size_text

_COLUMNS = ("module", "class", "kind", "nodes", "weights", "dtypes", "values")


class _Facts(NamedTuple):
    """A module with all that is below it. The last three count values."""

    nodes: int
    weight_bytes: int
    dtypes: tuple[str, ...]  # of the weights, the one with most bytes first
    complex: int
    quantized: int
    sharded: int

    def cells(self) -> tuple[int, str, str, str]:
        marked = ", ".join(f"{count:,} {name}" for name, count in zip(self._fields[3:], self[3:], strict=True) if count)
        return self.nodes, size_text(self.weight_bytes) if self.weight_bytes else "", ", ".join(self.dtypes), marked


class _Survey:
    def __init__(self, program: Program) -> None:
        self.program, self.structure = program, Structure(program)
        self.root = self.structure.scopes.root
        self._facts: dict[Scope, _Facts] = {}
        # Quantizing and folding leave weights at the root, under new names. They count where they are read.
        self._lent = set(self.root.weights)

    def weights(self, scope: Scope) -> list[Value]:
        below = list(scope.walk())
        held = (value for module in below for value in module.weights)
        read = (value for module in below for node in module.nodes for value in node.operands if value in self._lent)
        return [value for value in dict.fromkeys([*held, *read]) if value.is_tensor]

    def facts(self, scope: Scope) -> _Facts:
        if scope not in self._facts:
            nodes, weights = [node for module in scope.walk() for node in module.nodes], self.weights(scope)
            stored = {
                (self.program.weights[self.program.inputs[value].target].blob, value.tensor.offset): value
                for value in weights
            }
            sizes: Counter[str] = Counter()
            for value in stored.values():
                sizes[str(value.tensor.dtype)] += value.tensor.nbytes
            self._facts[scope] = _Facts(
                len(nodes),
                sizes.total(),
                tuple(dtype for dtype, _ in sizes.most_common()),
                sum(value.is_complex for value in (*weights, *(result for node in nodes for result in node.results))),
                sum(map(_is_quantized, nodes)),
                count_split(self.program, weights, nodes),
            )
        return self._facts[scope]

    def data(self, scope: Scope) -> dict[str, Any]:
        facts = self.facts(scope)
        head = {"path": scope.path, "class": scope.class_name, "kinds": sorted(scope.kinds)}
        return head | facts._asdict() | {"dtypes": list(facts.dtypes)}

    def row(self, label: str, scope: Scope) -> tuple[str | int, ...]:
        return label, scope.class_name, _kind_text(scope), *self.facts(scope).cells()

    def rows(self, scope: Scope, depth: int = 1) -> Iterator[tuple[str | int, ...]]:
        """The children of a module. Blocks, and the modules that hold blocks, are opened."""
        alike: dict[Any, list[Scope]] = {}
        for child in _shown_children(scope):
            place = self.structure.place.get(child)
            key = (
                (place[0], *((module.class_name, *sorted(module.kinds), self.facts(module)) for module in child.walk()))
                if place
                else child
            )
            alike.setdefault(key, []).append(child)
        for first, *others in alike.values():
            label = first.path
            if others:
                numbers = [self.structure.place[block][1] for block in (first, *others)]
                label = f"{grouping.label(self.structure.place[first][0], numbers)} x{len(numbers)}"
            yield self.row("  " * depth + label.removeprefix(f"{scope.path}."), first)
            if stacks.BLOCK in first.kinds or first.holds(stacks.BLOCK):
                yield from self.rows(first, depth + 1)


def _shown_children(scope: Scope) -> list[Scope]:
    """A list, which is never called, gives way to its members."""
    shown, pending = [], list(reversed(scope.children.values()))
    while pending:
        child = pending.pop()
        if child.class_name or child.weights or stacks.BLOCK in child.kinds:
            shown.append(child)
        else:
            pending += reversed(child.children.values())
    return shown


def _is_quantized(node: Node) -> bool:
    return (node.op.startswith(QUANTIZING_PREFIXES) and "quantize_" in node.op) or QPARAMS in node.annotations


def _has_cross(block: Scope) -> bool:
    return kinds.CROSS in block.kinds or block.holds(kinds.CROSS)


def _kind_text(scope: Scope) -> str:
    if stacks.BLOCK not in scope.kinds:
        return "cross-attention" if kinds.CROSS in scope.kinds else ", ".join(sorted(scope.kinds))
    axis = scope.kinds & {stacks.SPATIAL, stacks.TEMPORAL}
    return " ".join([*axis, "block"]) + (", cross" if axis and _has_cross(scope) else "")


def _summary(stack: Stack) -> str:
    role = "" if stack.role == stacks.REPEATED else f"{stack.role} transformer "
    crossing = [at for at, block in stack.blocks.items() if _has_cross(block)]
    where = "" if len(crossing) == len(stack.blocks) else f" in {spans(crossing)}"
    cross = f", with cross-attention{where}" if crossing else ""
    return f"{stack.path or 'the model'}: {plural(len(stack.blocks), role + 'block')}{cross}"


def blocks_section(program: Program) -> Section:
    survey = _Survey(program)
    found = survey.structure.stacks
    shown = [stack for stack in found if stack.role != stacks.REPEATED] or found
    rows = [survey.row("(model)", survey.root), *survey.rows(survey.root)]
    data = {
        "stacks": [
            {
                "path": stack.path,
                "role": stack.role,
                "blocks": [
                    survey.data(block) | {"cross_attention": _has_cross(block)} for block in stack.blocks.values()
                ],
            }
            for stack in found
        ],
        "modules": [survey.data(scope) for scope in survey.root.walk()],
    }
    lines = [_summary(stack) for stack in shown] or ["no stack of blocks was found"]
    return Section("Blocks", lines, [Table("", _COLUMNS, rows, limit=None)], data)


def module_section(program: Program, path: str) -> Section:
    survey = _Survey(program)
    modules = survey.structure.scopes.by_path
    if (scope := modules.get(path)) is None:
        raise BadInput(f"{program.label} has no module {path}", hint=near_paths(path, filter(None, modules)))
    nodes = [node for module in scope.walk() for node in module.nodes]
    ops = Counter(node.site.op for node in nodes).most_common()
    weights = [
        (program.inputs[value].target, str(value.tensor), value.tensor.nbytes) for value in survey.weights(scope)
    ]
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in node.operands if value.producer not in inside)
    inputs = [value for value in read if not program.weight_of(value) and (value.producer or value in program.inputs)]
    outputs = [value for node in nodes for value in node.results if not inside.issuperset(value.uses)]
    edges = {"inputs": inputs, "outputs": outputs}
    rows = [(side.removesuffix("s"), value.name, str(value.type)) for side in edges for value in edges[side]]
    tables = [
        Table("", _COLUMNS, [survey.row(path or "(model)", scope), *survey.rows(scope)], limit=None),
        Table("Values", ("", "name", "type"), rows),
        Table("Weights", ("name", "type", "bytes"), weights),
        Table("Ops", ("op", "count"), ops),
    ]
    data = survey.data(scope) | {
        "children": [survey.data(child) for child in _shown_children(scope)],
        **{side: [{"name": value.name, "type": str(value.type)} for value in values] for side, values in edges.items()},
        "weights": [dict(zip(("name", "type", "bytes"), row, strict=True)) for row in weights],
        "ops": dict(ops),
    }
    return Section(f"Module {path}".strip(), (), tables, data)
