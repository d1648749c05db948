"""A decomposed program checks for a singular matrix in a node of its own, which no back end has.

An unrolled system raises no error in the default export, so it loses that node here.
"""

from __future__ import annotations

from collections.abc import Container
from itertools import compress

from lowering.ir.graph import Node, Operator, Value
from lowering.ir.program import InputKind, Program
from lowering.passes.complex.solve import is_unrolled

_CHECK = "aten._linalg_check_errors.default"
_SOLVERS = ("aten.linalg_inv_ex", "aten.linalg_solve_ex", "aten._linalg_solve_ex")


def _find_checked(node: Node) -> Node | None:
    """The node whose `info` this one checks."""
    if node.op == _CHECK:
        return node.operands[0].producer
    if node.op == "higher_order.with_effects" and isinstance(op := node.arg(1), Operator):
        return node.operands[1].producer if op.target.endswith(_CHECK) else None
    return None


def checks(program: Program, lowered: Container[Node]) -> dict[Node, Node]:
    """Each check of a system that is to be unrolled, with its solver."""
    return {
        node: solver
        for node in program.graph.walk()
        if (solver := _find_checked(node)) and solver in lowered and solver.packet in _SOLVERS
        if is_unrolled(solver.operands[0].tensor.shape) and (node.op == _CHECK or node.graph is program.graph)
    }


def remove(program: Program, nodes: list[Node]) -> None:
    """Take checks out of the chain of effects, and the chain's token too if nothing is left in it."""
    for node in nodes:
        assert node.graph is not None
        if node.op != _CHECK:
            node.results[0].replace_uses(node.operands[0])
        node.graph.remove(node)
    graph = program.graph
    tokens = (value for value in graph.inputs if program.inputs[value].kind is InputKind.TOKEN)
    idle = {token for token in tokens if set(token.uses) == {graph.sink}}
    if nodes and idle:
        kept = [type(output) is not Value or output not in idle for output in graph.outputs]
        graph.sink.arguments = list(compress(graph.sink.arguments, kept))
        program.outputs = list(compress(program.outputs, kept))
        graph.inputs[:] = [value for value in graph.inputs if value not in idle]
        program.inputs = {value: spec for value, spec in program.inputs.items() if value not in idle}
