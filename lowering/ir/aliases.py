"""Which values may share memory, and which of those are written in place."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.archive.blobs import Blob
from lowering.ir import effects
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.groups import Groups
from lowering.ir.program import Program
from lowering.ir.subgraphs import WRAPPERS, bindings


class Aliases(Groups[Value]):
    """Groups of values that may share memory, across a graph and its subgraphs, as the graph is now.

    Custom ops are taken to write to their operands unless `trust_custom_ops` is set.
    """

    @classmethod
    def of(cls, program: Program, *, trust_custom_ops: bool = False) -> Aliases:
        """With what the graph alone does not show: a write to one weight reaches those that share its blob."""
        sharers: dict[Blob, list[Value]] = {}
        for value in program.graph.inputs:
            if (weight := program.weight_of(value)) and weight.has_memory:
                sharers.setdefault(weight.blob, []).append(value)
        return cls(program.graph, [it for it in sharers.values() if it[1:]], trust_custom_ops=trust_custom_ops)

    def __init__(self, graph: Graph, ties: Sequence[list[Value]] = (), *, trust_custom_ops: bool = False) -> None:
        super().__init__()
        writes: list[tuple[Value, Node]] = []
        layout_reads: list[Value] = []
        for node in graph.walk():
            if node.op.startswith("higher_order."):
                self._join_subgraphs(node)
                continue
            if trust_custom_ops and not effects.is_known(node) and node.results and not effects.is_in_place(node):
                continue
            for source in effects.aliased_by(node):
                for result in node.results:
                    self.join(source, result)
            writes += ((value, node) for value in effects.written_by(node))
            if effects.reads_layout(node):
                layout_reads += node.operands[:1]
        written = {self.group(value) for value, _ in writes} if ties else set()
        for first, *others in [tie for tie in ties if not written.isdisjoint(map(self.group, tie))]:
            for other in others:
                self.join(first, other)
        self._writers: dict[Value, list[Node]] = {}
        for value, node in writes:
            self._writers.setdefault(self.group(value), []).append(node)
        self._layout_read = {self.group(value) for value in layout_reads}

    def _join_subgraphs(self, node: Node) -> None:
        for inner, outer in bindings(node):
            self.join(outer, inner)
        if node.op in WRAPPERS:
            for subgraph in node.subgraphs:
                for inner, result in zip(subgraph.outputs, node.outputs, strict=False):
                    if type(inner) is type(result) is Value:
                        self.join(inner, result)

    def writers(self, value: Value) -> list[Node]:
        """The nodes that may write to the value's memory."""
        return self._writers.get(self.group(value), [])

    def is_mutated(self, value: Value) -> bool:
        return self.group(value) in self._writers

    def is_layout_read(self, value: Value) -> bool:
        return self.group(value) in self._layout_read

    def is_pinned(self, value: Value) -> bool:
        """Whether the program's meaning can depend on how the value lies in memory."""
        group = self.group(value)
        return group in self._writers or group in self._layout_read
