"""One rank's program: a copy of the whole with local types, the rank's weights, and collectives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from lowering.analysis.sharding import record
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Step
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placements, Rank, Shard, is_split
from lowering.analysis.sharding.rules.table import DRAWN_BY_ELEMENT
from lowering.analysis.sharding.transfers import Move, Traffic, Transfer, draws_of, is_summed_in_float32
from lowering.ir import views
from lowering.ir.graph import Argument, Node, Value, map_values, values_in
from lowering.ir.ops import effects
from lowering.ir.program import Data, Program
from lowering.ir.sizes import Sizes
from lowering.ir.types import DType
from lowering.passes.partition import sums
from lowering.passes.partition.calls import LOCALIZERS, Call
from lowering.passes.partition.nodes import Cursor, Shapes, redirect_users
from lowering.passes.partition.resharding import Resharder
from lowering.passes.partition.slices import part_of
from lowering.passes.partition.stages import keep_own


class RankBuilder:
    def __init__(
        self, completion: Completion, traffic: Traffic, number: int, stages: Mapping[Node, int], *, wide_sums: bool
    ) -> None:
        """`stages` has the stage of each node, if the mesh has a pipeline."""
        whole = completion.flow.program
        self._completion, self._traffic = completion, traffic
        self._number, self._rank = number, Rank.of(completion.mesh, number)
        self._program = program = whole.copy()
        self._nodes: dict[Node, Node] = {}
        self._values: dict[Value, Value] = {}
        for graph, copy in zip(whole.graph.graphs(), program.graph.graphs(), strict=True):
            self._nodes.update(zip((*graph.nodes(), graph.sink), (*copy.nodes(), copy.sink), strict=True))
            self._values.update(zip(graph.values(), copy.values(), strict=True))
        self._stages = {self._nodes[node]: stage for node, stage in stages.items() if node in self._nodes}
        self._shapes, self._sizes = Shapes(whole), Sizes()
        sources = completion.flow.sources if wide_sums else {}
        self._wide = dict.fromkeys(value for value in sources if is_summed_in_float32(completion, value))

    def build(self) -> Program:
        completion = self._completion
        self._set_types()
        self._slice_weights()
        self._reshard()
        for value in self._wide:
            self._widen(value)
        for step in completion.flow.calls.values():
            self._localize(step)
        for step, value, axes in draws_of(completion):
            self._draw(step, value, axes)
        for value in completion.flow.sources:
            if value in completion.restrided:
                self._restride(value)
        for value in self._wide:
            sums.exempt_from_autocast(self._nodes[completion.flow.producer(value).node])
        identity: dict[str, Any] = {"version": record.VERSION, "mesh": completion.mesh.to_json(), "rank": self._number}
        if (axis := completion.pipeline) is not None:
            sends = keep_own(self._program, self._stages, self._rank, axis, self._cursor)
            identity["pipeline"] = {"axis": completion.mesh.names[axis], "sends": sends}
        self._program.annotate(record.RANK_KEY, identity)
        return self._program

    def _cursor(self, before: Node, like: Node) -> Cursor:
        return Cursor(self._shapes, self._sizes, before, like)

    def _set_types(self) -> None:
        for value in self._completion.flow.sources:
            if is_split(held := self._completion.held(value)):
                shape = self._rank.shape(value.tensor.shape, held)
                self._values[value].type = self._shapes.like(value.tensor, shape, value.tensor.axis_order)
        for value in self._wide:
            self._values[value].type = replace(self._values[value].tensor, dtype=DType.float32)

    def _slice_weights(self) -> None:
        completion, whole, memory = self._completion, self._completion.flow.program, self._completion.memory
        stored = {
            value: Data(weight.type, weight.blob)
            for value in whole.weight_inputs
            if (weight := whole.weight_of(value)) and weight.type and value.is_tensor and not weight.is_pickled
        }
        cut = {data.blob for value, data in stored.items() if is_split(completion.of(value))}
        parts: dict[tuple[Data, Placements], Data] = {}
        for value, data in stored.items():
            placements = completion.of(value)
            # A replicated weight that lies inside a split one's storage must not bring all of that along.
            is_inside = data.type.nbytes < data.blob.size and memory.group(value) not in memory.rigid
            if is_split(placements) or (data.blob in cut and is_inside):
                if (data, placements) not in parts:
                    parts[data, placements] = part_of(data, placements, self._rank)
                self._program.set_weight(self._values[value], parts[data, placements])

    def _reshard(self) -> None:
        made: dict[Transfer, Value] = {}
        for transfer in self._traffic.transfers:
            user = self._nodes[transfer.user.slots[transfer.port][0]]
            source = made[transfer.source] if transfer.source else self._values[transfer.value]
            cursor = self._cursor(user, transfer.value.producer or transfer.user.node)
            resharder = Resharder(cursor, self._rank, transfer.axis, transfer.before)
            made[transfer] = resharder.apply(transfer.move, source, transfer.after)
            if PARTIAL in transfer.before and PARTIAL not in transfer.after:
                made[transfer] = cursor.cast(made[transfer], transfer.value.tensor.dtype)
        changes: dict[Node, dict[int, Value]] = {}
        for step, port, transfer in self._traffic.reads:
            node, position = step.slots[port]
            changes.setdefault(self._nodes[node], {})[position] = made[transfer]
        for node, operands in changes.items():
            _set_operands(node, operands)

    def _widen(self, value: Value) -> None:
        completion, result = self._completion, self._values[value]
        step, dtype = completion.flow.producer(value), value.tensor.dtype
        node = self._nodes[step.node]
        terms = [
            node.operands[position]
            for port, (_, position) in enumerate(step.slots)
            if PARTIAL in (completion.at(step, port) or ()) and step.operands[port] in self._wide
        ]
        sums.widen(node, self._cursor(node, node), dtype, terms)
        for user, port in completion.flow.users[value]:
            reader, position = user.slots[port]
            if completion.at(user, port) is None and reader.packet not in ("aten.sym_size", "aten.sym_numel"):
                reader = self._nodes[reader]  # it reads no element, but goes by the dtype
                _set_operands(reader, {position: self._cursor(reader, reader).cast(result, dtype)})

    def _localize(self, step: Step) -> None:
        completion, node = self._completion, self._nodes[step.node]
        placements = [completion.at(step, port) or completion.held(value) for port, value in enumerate(step.ports)]
        if (localizer := LOCALIZERS.find(node.op)) and any(map(is_split, placements)):
            cursors = self._cursor(node, node), self._cursor(node.next, node)
            localizer(Call(node, step.node, self._rank, placements, *cursors))
        if not step.operands or completion.memory.must_alias(step):
            return
        views.loosen(node)  # a rank's strides are not the original's
        if node.op in views.NEED_DENSE:
            source = node.arg(0)
            node.set_arg(0, self._cursor(node, node).in_order(source, range(source.tensor.rank)))

    def _draw(self, step: Step, value: Value, axes: list[int]) -> None:
        """Every rank draws the whole tensor and keeps its part, so that equal seeds give what one device would."""
        node, result = self._nodes[step.node], self._values[value]
        before, after = self._cursor(node, node), self._cursor(node.next, node)
        users, placements = list(result.uses), self._completion.of(value)
        is_in_place = bool(effects.written_by(node))
        local = node.operands[0] if node.packet in DRAWN_BY_ELEMENT and is_split(placements) else None
        if local:
            shape = tuple(before.size(size, local) for size in value.tensor.shape)
            whole = before.type_like(local, value.tensor.shape)
            node.set_arg(0, before.add("aten.new_ones.default", {"self": local, "size": shape}, whole))
        if not is_in_place and node.operands:
            orders = {at: step.operands[port].tensor.axis_order for port, (_, at) in enumerate(step.slots)}
            _set_operands(node, {at: before.in_order(node.operands[at], order) for at, order in orders.items()})
        result.type, drawn = value.type, result
        held: Placements = (REPLICATED,) * len(placements)
        for axis, placement in enumerate(placements):
            if isinstance(placement, Shard):
                split = (*held[:axis], placement, *held[axis + 1 :])
                drawn, held = Resharder(after, self._rank, axis, held).apply(Move.SLICE, drawn, split), split
        if local and node.packet == "aten.dropout":
            drawn = after.add("aten.mul.Tensor", {"self": local, "other": drawn}, drawn.tensor)
        for axis in axes:
            drawn = Resharder(after, self._rank, axis, held).apply(Move.BROADCAST, drawn, held)
        if is_in_place and axes:
            drawn = after.add("aten.copy_.default", {"self": result, "src": drawn}, result.tensor)
        for user in users:
            user.replace_operand(result, drawn)
        self._values[value] = drawn

    def _restride(self, value: Value) -> None:
        """Whether a reshape is a view, and so sees a later write, depends on strides."""
        order, local = value.tensor.axis_order, self._values[value]
        if local.producer and local.producer.operands and value.tensor.permuted(order).is_contiguous:
            cursor = self._cursor(local.producer.next, local.producer)
            redirect_users(local, lambda x: cursor.in_order(x, order))


def _set_operands(node: Node, operands: dict[int, Value]) -> None:
    """By position, since a node may read one value twice and want it in two placements."""
    positions = count()

    def changed(argument: Argument) -> Any:
        if not values_in(argument.value):
            return argument
        return argument._replace(value=map_values(argument.value, lambda value: operands.get(next(positions), value)))

    node.arguments = [changed(argument) for argument in node.arguments]
