"""Which values may share memory, who writes to it, and when."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Container
from math import inf

from lowering.analysis.groups import Groups
from lowering.archive.blobs import Blob
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.subgraphs import WRAPPERS, bindings

_CARRIED_AT = {"higher_order.while_loop": 2, "higher_order.scan": 1}  # the argument that holds the carried values


def origin(
    value: Value, stop_at: Container[Value] = (), aliased_by: Callable[[Node], list[Value]] = effects.aliased_by
) -> Value:
    """The value whose memory this one may be a view of."""
    while value not in stop_at and value.producer is not None and (sources := aliased_by(value.producer)):
        value = sources[0]
    return value


class Memory(Groups[Value]):
    """Groups of values that may share memory, across subgraphs and tied weights, as the program is now."""

    @classmethod
    def of(cls, program: Program) -> Memory:
        """All that may happen, for a rewrite that must be safe: a custom op may write, where the dialect allows it."""
        return cls(program, suspects_custom_ops=not program.is_functional)

    @classmethod
    def declared(cls, program: Program) -> Memory:
        """What the ops say of themselves: a custom op writes only if it returns nothing, or is named as in place."""
        return cls(program, suspects_custom_ops=False)

    def __init__(self, program: Program, *, suspects_custom_ops: bool) -> None:
        super().__init__()
        self.program, graph = program, program.graph
        writes: list[tuple[Value, Node]] = []
        layout_reads: list[Value] = []
        owners: list[Node] = []
        for node in graph.walk():
            if node.op.startswith("higher_order."):
                self._join_subgraphs(node)
                owners.append(node)
            elif suspects_custom_ops or effects.is_known(node) or not node.results or effects.is_in_place(node):
                for source in effects.aliased_by(node):
                    for result in node.results:
                        self.join(source, result)
                writes += ((value, node) for value in effects.written_by(node))
                if effects.reads_layout(node):
                    layout_reads += node.operands[:1]
        for node in reversed(owners):  # the innermost first
            self._join_passed_through(node)
        written = {self.group(value) for value, _ in writes}
        # Without the weights that are only tied to one of these.
        self.inputs_written_in_place = [value for value in graph.inputs if self.group(value) in written]
        for first, *others in self._ties(self.inputs_written_in_place):
            for other in others:
                self.join(first, other)
        self._writers: dict[Value, list[Node]] = {}
        for value, node in writes:
            self._writers.setdefault(self.group(value), []).append(node)
        self._layout_read = set(map(self.group, layout_reads))
        returned, given = Counter(map(self.group, graph.sink.operands)), set(map(self.group, graph.inputs))
        self._returned_twice = {group for group, count in returned.items() if count > 1 and group not in given}
        edges = (value for node in owners for body in node.subgraphs for value in (*body.inputs, *body.sink.operands))
        self._leaving = {*returned, *map(self.group, edges)}
        self._spans: dict[Node, tuple[int, int]] = {}  # when a node starts and ends; its subgraphs run in between
        self._write_times: dict[Value, list[int]] = {}
        self._change_times: dict[Value, list[int]] = {}
        if writes:
            self._number(graph, 0)
            for group, writers in self._writers.items():
                self._write_times[group] = [self._spans[node][0] for node in writers]
                self._change_times[group] = [self._spans[node][0] for node in writers if node.packet != "aten.detach_"]

    def _ties(self, values: list[Value]) -> list[list[Value]]:
        """For each blob that holds one of these weights, all the weights in it."""
        weights = filter(None, map(self.program.weight_of, values))
        sharers: dict[Blob, list[Value]] = {weight.blob: [] for weight in weights if weight.has_memory}
        for value in self.program.graph.inputs if sharers else ():
            if (weight := self.program.weight_of(value)) and weight.blob in sharers:
                sharers[weight.blob].append(value)
        return list(sharers.values())

    def _number(self, graph: Graph, time: int) -> int:
        for node in (*graph.nodes(), graph.sink):
            start = time
            if node.op.startswith("higher_order."):
                for subgraph in node.subgraphs:
                    time = self._number(subgraph, time + 1)
            self._spans[node] = start, time
            time += 1
        return time

    def _span(self, node: Node) -> tuple[float, float]:
        """A node that was added since lies just before the next one that was not."""
        if node in self._spans:
            return self._spans[node]
        while node not in self._spans:
            node = node.next
        return self._spans[node][0] - 0.5, self._spans[node][0] - 0.5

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

    def stand_in(self, old: Value, new: Value) -> None:
        """A value that was added since takes over the memory of an older one."""
        self.join(old, new)

    def writers(self, value: Value) -> list[Node]:
        """The nodes that may write to the value's memory, in order."""
        return self._writers.get(self.group(value), [])

    def is_written(self, value: Value, *, after: Node | None = None, before: Node | None = None) -> bool:
        """Whether the value's memory may be written: at all, or after one node has ended and before another has."""
        return self._any_between(self._write_times.get(self.group(value)), after, before)

    def is_changed(self, value: Value, *, after: Node | None = None, before: Node | None = None) -> bool:
        """As `is_written`, but `detach_` does not count: it changes no contents."""
        return self._any_between(self._change_times.get(self.group(value)), after, before)

    def _any_between(self, times: list[int] | None, after: Node | None, before: Node | None) -> bool:
        if not times:
            return False
        first = bisect_right(times, self._span(after)[1]) if after else 0
        return first < len(times) and times[first] < (self._span(before)[1] if before else inf)

    def is_written_from(self, value: Value, node: Node) -> bool:
        """Whether the value's memory may be written by this node or a later one."""
        return self.version(value, node) < len(self.writers(value))

    def version(self, value: Value, node: Node) -> int:
        """How many writes the value's memory has had when a node starts."""
        times = self._write_times.get(self.group(value))
        return bisect_left(times, self._span(node)[0]) if times else 0

    def written_inputs(self, also: Callable[[Value], bool] = lambda value: False) -> set[Value]:
        """The inputs and weights that a call may change: in place, through an output, or through a tie."""
        program = self.program
        targets = {("user_input" in spec.kind, spec.target) for spec in program.outputs if spec.target}
        written = [
            value
            for value, spec in program.inputs.items()
            if (not spec.target, spec.target or value.name) in targets or self.is_written(value) or also(value)
        ]
        return set(written).union(*self._ties(written))

    def written_ties(self) -> list[Value]:
        """The weights that a call may change, and that share their blob with another."""
        return [value for tie in self._ties(list(self.written_inputs())) if len(tie) > 1 for value in tie]

    def is_layout_read(self, value: Value) -> bool:
        return self.group(value) in self._layout_read

    def is_pinned(self, value: Value) -> bool:
        """Whether the program's meaning can depend on how the value lies in memory."""
        group = self.group(value)
        return group in self._writers or group in self._layout_read

    def is_returned_twice(self, value: Value) -> bool:
        """Whether several outputs may be views of this memory, which the program itself makes."""
        return self.group(value) in self._returned_twice

    def is_leaving(self, value: Value) -> bool:
        """Whether the value's memory is returned, or crosses the edge of a subgraph."""
        return self.group(value) in self._leaving
