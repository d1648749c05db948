"""How the operands of a higher-order op reach the inputs of its subgraphs."""

from __future__ import annotations

from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Arg, Argument, Graph, Node, Value

AUTOCAST = "higher_order.wrap_with_autocast"
# Ops that run their one subgraph once, on the positional arguments from this position on.
WRAPPERS = {
    AUTOCAST: 5,
    "higher_order.wrap_with_set_grad_enabled": 2,
    "higher_order.wrap": 1,
    "higher_order.invoke_subgraph": 2,
}
# Ops whose subgraphs take these tuples, joined. The last is passed as it is to every call.
_TUPLES = {
    "higher_order.cond": (3,),
    "higher_order.while_loop": (2, 3),
    "higher_order.map_impl": (1, 2),
    "higher_order.scan": (1, 2, 3),
    "higher_order.associative_scan": (1, 1, 2),
    "higher_order.hints_wrapper": (1,),
}
LOOPS = ("higher_order.while_loop", "higher_order.map_impl", "higher_order.scan", "higher_order.associative_scan")
WRITTEN_POSITIONS = "mutated_arg_indices"  # a loop's keyword that tells a compiler which operands its body writes to


def is_understood(node: Node) -> bool:
    return node.op in WRAPPERS or node.op in _TUPLES


def passed_by(node: Node) -> list[Arg]:
    """What the node gives its subgraphs, one entry per input; empty for an op that is not understood.

    `map_impl` and the scans give slices of some of these along their first axis.
    """
    args = node.args
    if node.op in WRAPPERS:
        return list(args[WRAPPERS[node.op] :])
    groups = [args[at] for at in _TUPLES.get(node.op, ()) if at < len(args)]
    return [arg for group in groups if type(group) is tuple for arg in group]


def first_invariant(node: Node) -> int:
    """From this position on, a subgraph's inputs are the node's operands as they are, in every call."""
    return len(passed_by(node)) - len(node.args[_TUPLES[node.op][-1]]) if node.op in LOOPS else 0


def bindings(node: Node) -> list[tuple[Value, Value]]:
    """Pairs of a subgraph's input and the operand that it receives."""
    passed = passed_by(node)
    pairs = (pair for subgraph in node.subgraphs for pair in zip(subgraph.inputs, passed, strict=False))
    return [(inner, outer) for inner, outer in pairs if type(outer) is Value]


def capture(graph: Graph, value: Value) -> Value:
    """Make a value of an enclosing graph available in `graph`, by passing it down as an operand."""
    if value.graph is graph:
        return value
    owner = graph.owner
    assert owner is not None and owner.graph is not None, f"{value.name} is not in an enclosing graph"
    if not is_understood(owner):
        raise CannotLower("cannot pass a value into a subgraph", problems=[Problem("the op is unknown", owner.site)])
    outer = capture(owner.graph, value)
    start = first_invariant(owner)
    for inner, passed in zip(graph.inputs[start:], passed_by(owner)[start:], strict=True):
        if passed is outer:
            return inner
    if owner.op in WRAPPERS:
        owner.arguments = [*owner.arguments, Argument("", outer)]
    else:
        position = _TUPLES[owner.op][-1]
        owner.set_arg(position, (*owner.args[position], outer))
    for subgraph in owner.subgraphs:
        subgraph.inputs.append(subgraph.new_value(outer.name, outer.type))
    return graph.inputs[-1]
