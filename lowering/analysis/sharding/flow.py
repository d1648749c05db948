"""A program as one list of steps over tensors. Inputs, outputs and the edges of subgraphs are steps too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from lowering.analysis.sharding.placements import REPLICATED
from lowering.analysis.sharding.rules import rule_of
from lowering.analysis.sharding.rules.kinds import Made, Rule, Strategy, Unsplit
from lowering.analysis.sharding.rules.table import alike, tensors_in
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import InputKind, Program
from lowering.ir.subgraphs import WRAPPERS, passed_by
from lowering.ir.types import Layout

Slot = tuple[Node, int]  # a position in a node's operands

# Splits pass into and out of these.
_OPEN = ("higher_order.cond", *(op for op in WRAPPERS if "invoke_subgraph" not in op))
# These call their subgraphs as they are, in the same order on every rank, so collectives may stand inside.
_CALLING = (*_OPEN, "higher_order.while_loop", "higher_order.map_impl", "higher_order.scan")


class Role(Enum):
    WEIGHT = auto()
    INPUT = auto()  # every rank is given all of it, whatever its placement
    CALL = auto()
    EDGE = auto()  # into or out of a subgraph
    OUTPUT = auto()
    WRITE_BACK = auto()  # an output that is stored in a weight


@dataclass(eq=False, slots=True)
class Step:
    role: Role
    node: Node
    slots: list[Slot]  # where each operand stands
    results: list[Value]
    rule: Rule | None  # None for an op that has none
    aliased: Sequence[int] = ()  # the operands whose memory it writes to or hands on
    index: int = 0
    operands: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.operands = [node.operands[at] for node, at in self.slots]

    @property
    def ports(self) -> list[Value]:
        return [*self.operands, *self.results]

    @property
    def is_open(self) -> bool:
        """Whether any split can pass."""
        return self.rule is not None and not isinstance(self.rule, Unsplit)

    @property
    def replicated(self) -> Strategy:
        unread = self.rule.unread if self.rule else ()
        return tuple(None if port in unread else REPLICATED for port in range(len(self.operands) + len(self.results)))


class Flow:
    """The steps are in an order in which operands come before their users."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: list[Step] = []
        self.sources: dict[Value, tuple[Step, int]] = {}  # the step and port that define a value
        self.users: dict[Value, list[tuple[Step, int]]] = {}
        self.calls: dict[Node, Step] = {}
        self.stored_in: dict[Step, Value] = {}  # for each write-back
        sink = program.graph.sink
        for value in tensors_in(program.graph.inputs):
            weight = program.weight_of(value)
            is_plain = value.tensor.layout is Layout.strided and not (weight and weight.is_pickled)
            is_given = program.inputs[value].kind is InputKind.USER
            rule = Made() if is_plain and (weight or is_given) else Unsplit()
            self._add(Step(Role.WEIGHT if weight else Role.INPUT, sink, [], [value], rule))
        self._add_graph(program.graph, is_closed=False)
        weights = {program.inputs[value].target: value for value in program.weight_inputs}
        specs = [spec for arg, spec in zip(program.graph.outputs, program.outputs, strict=True) if type(arg) is Value]
        for slot in _slots(sink):
            spec = specs[slot[1]]
            if spec.kind in ("buffer_mutation", "parameter_mutation") and spec.target in weights:
                self.stored_in[self._add(Step(Role.WRITE_BACK, sink, [slot], [], Unsplit([0])))] = weights[spec.target]
            else:
                self._add(Step(Role.OUTPUT, sink, [slot], [], Unsplit()))

    def producer(self, value: Value) -> Step:
        return self.sources[value][0]

    def _add(self, step: Step) -> Step:
        step.index = len(self.steps)
        self.steps.append(step)
        for port, value in enumerate(step.operands):
            self.users[value].append((step, port))
        for port, value in enumerate(step.results, len(step.operands)):
            self.sources[value], self.users[value] = (step, port), []
        return step

    def _add_graph(self, graph: Graph, is_closed: bool) -> None:
        for node in graph.nodes():
            if node.op.startswith("higher_order.") and node.subgraphs:
                self._add_owner(node, is_closed)
                continue
            slots, results = _slots(node), tensors_in(node.results)
            if slots or results:
                rule = rule_of(node) if slots or effects.is_random(node) else Unsplit()
                shared = _shared_by(node)
                aliased = [port for port, (_, at) in enumerate(slots) if node.operands[at] in shared] if shared else ()
                step = Step(Role.CALL, node, slots, results, Unsplit() if is_closed else rule, aliased)
                self.calls[node] = self._add(step)

    def _add_owner(self, node: Node, is_closed: bool) -> None:
        def edge(slots: list[Slot], results: list[Value], is_open: bool) -> None:
            step = Step(Role.EDGE, node, slots, results, Unsplit(), range(len(slots)))
            if is_open and all(value.tensor.layout is Layout.strided for value in step.ports):
                step.rule = alike([value.tensor.shape for value in step.ports], len(slots))
            self._add(step)

        graphs, slots = node.subgraphs, _slots(node)
        is_open = node.op in _OPEN and not is_closed and _is_regular(node)
        if is_open:
            inner = list(zip(*(tensors_in(graph.inputs) for graph in graphs), strict=True))
            own = len(slots) - len(inner)
            if own:
                edge(slots[:own], [], False)
            for slot, values in zip(slots[own:], inner, strict=True):
                edge([slot], list(values), True)
        else:
            edge(slots, [value for graph in graphs for value in tensors_in(graph.inputs)], False)
        for graph in graphs:
            self._add_graph(graph, is_closed or node.op not in _CALLING)
        exits = [_slots(graph.sink) for graph in graphs]
        if is_open:
            for result, *returned in zip(tensors_in(node.results), *exits, strict=True):
                edge(returned, [result], True)
        else:
            edge([slot for returned in exits for slot in returned], tensors_in(node.results), False)


def _slots(node: Node) -> list[Slot]:
    return [(node, at) for at, value in enumerate(node.operands) if value.is_tensor]


def _is_regular(node: Node) -> bool:
    """Whether the tensors of a node and of its subgraphs pair up."""
    passed = len([arg for arg in passed_by(node) if type(arg) is Value and arg.is_tensor])
    counts = {(len(tensors_in(graph.inputs)), len(_slots(graph.sink))) for graph in node.subgraphs}
    return counts == {(passed, len(tensors_in(node.results)))}


def _shared_by(node: Node) -> list[Value]:
    if node.packet in ("aten.to", "aten.type_as") and node.operands[0].tensor.dtype != node.result.tensor.dtype:
        return []
    layout_read = node.operands[:1] if effects.reads_layout(node) else []
    return [*effects.aliased_by(node), *effects.written_by(node), *layout_read]
