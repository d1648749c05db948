"""When each value is made, and when its memory is written again."""

from __future__ import annotations

from bisect import bisect_right

from lowering.analysis.memory import Memory
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.program import Program


class Timeline:
    def __init__(self, program: Program) -> None:
        self.aliases = Memory.declared(program)
        self._times: dict[Node, int] = {}
        self._writes: dict[Value, list[int]] = {}
        self._number(program.graph)

    def _number(self, graph: Graph) -> None:
        """A node's time comes after those of its subgraphs, since its results are made by then."""
        for node in (*graph.nodes(), graph.sink):
            if node.op.startswith("higher_order."):
                for subgraph in node.subgraphs:
                    self._number(subgraph)
            self._times[node] = len(self._times)

    def _times_written(self, value: Value) -> list[int]:
        group = self.aliases.group(value)
        if group not in self._writes:
            writers = (node for node in self.aliases.writers(group) if node.packet != "aten.detach_")
            self._writes[group] = sorted(self._times[node] for node in writers)
        return self._writes[group]

    def is_written(self, value: Value, *, after: Node | None = None, before: Node | None = None) -> bool:
        """Whether the value's memory may be written strictly between two nodes."""
        if not self.aliases.is_written(value):
            return False
        times = self._times_written(value)
        first = bisect_right(times, self._times[after]) if after else 0
        return first < len(times) and (before is None or times[first] < self._times[before])

    def is_overwritten(self, value: Value, reader: Node) -> bool:
        """Whether a node may read something else than what the value held when it was made."""
        return self.is_written(value, after=value.producer, before=reader)
