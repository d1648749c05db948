"""Find and remove what no output, effect or annotation depends on."""

from __future__ import annotations

from collections.abc import Callable

from lowering.analysis.memory import Memory
from lowering.ir.expressions import parse, symbols_of
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.types import expressions_in


def dead_nodes(program: Program, may_go: Callable[[Node], bool] | None = None) -> list[Node]:
    """Dead nodes, among those that `may_go`.

    Asserts and custom ops stay, and so do random ops, since later ones draw from the same stream.
    An in-place op stays while its memory is read or belongs to an input.
    """
    nodes = list(program.graph.walk())
    aliases = Memory.of(program)
    live: set[Node] = set()
    seen: set[Value] = set()
    pending = [program.graph.sink, *(node for node in nodes if _is_root(node) or (may_go and not may_go(node)))]

    def need(value: Value) -> None:
        if value.producer is not None:
            pending.append(value.producer)
        if (group := aliases.group(value)) not in seen:
            seen.add(group)
            pending.extend(aliases.writers(group))

    for value in (*program.graph.inputs, *(kept for kept in program.preserved if kept.is_defined)):
        need(value)
    while pending:
        node = pending.pop()
        if node in live:
            continue
        live.add(node)
        for value in (*node.operands, *values_in(node.annotations)) if node.annotations else node.operands:
            need(value)
        if node.graph is not None and node.graph.owner is not None:
            pending.append(node.graph.owner)
        if node.op.startswith("higher_order."):
            pending += (subgraph.sink for subgraph in node.subgraphs)

    def checks_a_live_value(node: Node) -> bool:
        if node.op != effects.METADATA_ASSERT:
            return False
        return all(value.producer in live or any(user in live for user in value.uses) for value in node.operands)

    return [node for node in nodes if node not in live and not checks_a_live_value(node)]


def _is_root(node: Node) -> bool:
    if node.op.startswith("higher_order."):
        return not node.subgraphs  # the nodes inside speak for the others
    if node.op == effects.METADATA_ASSERT:
        return False
    if not effects.is_known(node) or effects.is_random(node):
        return True
    return not node.results and not effects.written_by(node)


def remove_dead_nodes(program: Program, may_go: Callable[[Node], bool] | None = None) -> list[Node]:
    dead = dead_nodes(program, may_go)
    for node in dead:
        assert node.graph is not None
        node.graph.remove(node)
    return dead


def unused_weights(program: Program) -> list[Value]:
    """Weights that no node reads, no annotation refers to, and no output is written to."""
    written = {spec.target for spec in program.outputs}
    preserved = program.preserved
    unread = (value for value in program.weight_inputs if not value.is_used and value not in preserved)
    return [value for value in unread if program.inputs[value].target not in written]


def symbols_in(program: Program) -> set[str]:
    types = {id(value.type): value.type for graph in program.graph.graphs() for value in graph.values()}
    return {symbol for value_type in types.values() for size in expressions_in(value_type) for symbol in size.symbols}


def drop_unused_ranges(program: Program) -> None:
    if program.ranges:
        used = symbols_in(program)
        program.ranges = {key: bounds for key, bounds in program.ranges.items() if symbols_of(parse(key)) <= used}
