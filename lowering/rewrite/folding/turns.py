"""Compute a constant loop, but only for so many turns. A file can hold one that never ends."""

from __future__ import annotations

from typing import Any

from lowering.bridge.interpreter import Interpreter, RunError, Values
from lowering.errors import Problem
from lowering.ir.graph import Graph, Node

MOST_TURNS = 10_000  # of one loop and the loops inside it, together
# These turn once for each row of the tensors in this argument.
_ROWS_AT = {"higher_order.map_impl": 1, "higher_order.scan": 2, "higher_order.associative_scan": 1}


class TooManyTurns(RunError):
    """A constant loop passed the limit."""


class TurnCounter(Interpreter):
    """Runs one node, and counts the turns of all the loops in it."""

    def __init__(self) -> None:
        super().__init__()
        self._turns = 0

    def step(self, node: Node, values: Values) -> None:
        if node.op in _ROWS_AT:
            self._count_turns(node, len(values[node.arg(_ROWS_AT[node.op])[0]]))
        super().step(node, values)

    def run_graph(self, graph: Graph, values: Values) -> list[Any]:
        owner = graph.owner
        if owner is not None and owner.op == "higher_order.while_loop" and graph is owner.arg(1):
            self._count_turns(owner, 1)
        return super().run_graph(graph, values)

    def _count_turns(self, loop: Node, turns: int) -> None:
        self._turns += turns
        if self._turns > MOST_TURNS:
            raise TooManyTurns(
                f"a constant loop takes more than {MOST_TURNS:,} turns, which is the most that are folded",
                problems=[Problem(f"{loop.site.op} passes the limit", loop.site)],
                hint="compute it before the export, or leave unbound an input that it depends on",
            )
