"""Simplify control flow after folding: take decided branches, and stop passing what a subgraph does not read."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.ir import subgraphs
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.regions import inline
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding import eligibility
from lowering.rewrite.folding.symbols import Symbols, data_symbols


def take_branches(decided: Mapping[Node, Graph], editor: Editor) -> None:
    """Replace each `cond` by the nodes of one of its branches."""
    symbols = Symbols(editor.program)
    for node, branch in decided.items():
        given = set().union(*(data_symbols(value.type) for value in node.operands))
        for old, new in inline(branch).results:
            if type(new) is Value:  # where the branches' sizes differ, the result has a symbol of its own
                symbols.learn(old.type, new.type, data_symbols(old.type) - data_symbols(new.type) - given)
                symbols.resolve(old)
                if old.is_tensor:
                    editor.note_strides(new, old.tensor)
    symbols.apply()


def narrow_subgraphs(graph: Graph) -> bool:
    """Drop unread and repeated operands of higher-order ops, and unread results of wrappers. True if any went."""
    owners = [node for node in graph.walk() if node.op.startswith("higher_order.") and eligibility.can_enter(node)]
    return sum(_drop_operands(node) + _drop_results(node) for node in reversed(owners)) > 0


def _drop_operands(node: Node) -> bool:
    passed, start = subgraphs.passed_by(node), subgraphs.first_invariant(node)
    bodies = node.subgraphs
    if any(len(body.inputs) != len(passed) for body in bodies) or node.kwargs.get(subgraphs.WRITTEN_POSITIONS):
        return False
    kept: list[int] = list(range(start))
    first: dict[Value, int] = {}
    for position in range(start, len(passed)):
        if type(outer := passed[position]) is Value and outer in first:  # control flow refuses aliased operands
            for body in bodies:
                body.inputs[position].replace_uses(body.inputs[first[outer]])
        elif any(body.inputs[position].is_used for body in bodies):
            kept.append(position)
            if type(outer) is Value:
                first[outer] = position
    if len(kept) == len(passed):
        return False
    for body in bodies:
        body.inputs[:] = [body.inputs[position] for position in kept]
    if node.op in subgraphs.WRAPPERS:
        lead = subgraphs.WRAPPERS[node.op]
        gone = {lead + position for position in range(len(passed))} - {lead + position for position in kept}
        node.arguments = [argument for at, argument in enumerate(node.arguments) if at not in gone]
    else:
        at = max(at for at, arg in enumerate(node.args) if type(arg) is tuple)
        node.set_arg(at, tuple(passed[position] for position in kept[start:]))
    return True


def _drop_results(node: Node) -> bool:
    if node.op not in subgraphs.WRAPPERS or node.annotations:
        return False
    (body,) = node.subgraphs
    kept = [at for at, output in enumerate(node.outputs) if type(output) is not Value or output.is_used]
    if len(body.outputs) != len(node.outputs) or len(kept) in (0, len(node.outputs)):
        return False
    body.outputs = [body.outputs[at] for at in kept]
    node.set_outputs([node.outputs[at] for at in kept])
    return True
