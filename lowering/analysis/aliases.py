"""Which values may share memory, and which of those are written in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from lowering.analysis.groups import Groups
from lowering.archive.blobs import Blob
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.subgraphs import WRAPPERS, bindings

_CARRIED_AT = {"higher_order.while_loop": 2, "higher_order.scan": 1}  # the argument that holds the carried values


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
        owners: list[Node] = []
        for node in graph.walk():
            if node.op.startswith("higher_order."):
                self._join_subgraphs(node)
                owners.append(node)
                continue
            if trust_custom_ops and not effects.is_known(node) and node.results and not effects.is_in_place(node):
                continue
            for source in effects.aliased_by(node):
                for result in node.results:
                    self.join(source, result)
            writes += ((value, node) for value in effects.written_by(node))
            if effects.reads_layout(node):
                layout_reads += node.operands[:1]
        for node in reversed(owners):  # the innermost first
            self._join_passed_through(node)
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

    def _join_passed_through(self, node: Node) -> None:
        """A branch or a loop's body may return an operand, or one tensor twice. Other results are new memory."""
        if node.op == "higher_order.cond":
            for branch in node.subgraphs:
                for position, inner in self._shared_outputs(branch, len(node.results)):
                    self.join(inner, node.results[position])
        elif node.op in _CARRIED_AT and node.subgraphs:
            body = node.subgraphs[-1]
            carried = min(len(leaves_of(node.arg(_CARRIED_AT[node.op], ()))), len(node.results), len(body.inputs))
            for position, inner in self._shared_outputs(body, carried):
                self.join(inner, node.results[position])
                self.join(inner, body.inputs[position])  # the next turn may pass it on to another place
        elif node.op == "higher_order.associative_scan":  # which returns an operand of one row as it is
            for operand, result in zip(node.operands, node.results, strict=False):
                if operand.is_tensor and operand.tensor.shape[:1] == (1,):
                    self.join(operand, result)

    def _shared_outputs(self, body: Graph, count: int) -> list[tuple[int, Value]]:
        """Of the first `count` outputs, those that share memory with an input or another output, by position."""
        outputs = [output for output in leaves_of(body.outputs) if output is not None]
        tensors = (value for value in (*body.inputs, *outputs) if type(value) is Value and value.is_tensor)
        sharers = Counter(map(self.group, tensors))
        return [
            (position, output)
            for position, output in enumerate(outputs[:count])
            if type(output) is Value and sharers[self.group(output)] > 1
        ]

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
