"""Make a graph functional. Each write gives its base tensor a new value, and views are taken again from that.

Composite ops that may alias have been decomposed before, so an op's name says exactly what it shares. The
new value of a base lies in memory as the base did, so every recorded type stays true.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NoReturn

from lowering.analysis.memory import Memory
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Arg, Argument, Graph, Node, Operator, Value, values_in
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.program import InputKind, OutputSpec, Program
from lowering.ir.types import TensorType
from lowering.rewrite.editor import Editor, hand_over
from lowering.rewrite.functional import counterparts, inverses, overlap
from lowering.rewrite.functional.counterparts import written_names
from lowering.rewrite.strides import laid_out
from lowering.rewrite.tracer import TraceError

_MUTATION = {
    InputKind.USER: "user_input_mutation",
    InputKind.BUFFER: "buffer_mutation",
    InputKind.PARAMETER: "parameter_mutation",
}
_RESIZES = ("aten.resize_", "aten.resize_as_")


def written_places(node: Node) -> list[Value]:
    """What the op's schema says that it writes to. Unlike `effects.written_by`, it is exact for custom ops."""
    return [value for name in written_names(node.op) for value in values_in(node.arg(name, None))]


def remove_writes(editor: Editor) -> int:
    """Returns how many nodes wrote in place."""
    count = 0
    for graph in editor.program.graph.graphs():
        if writes := sum(bool(written_names(node.op)) for node in graph):
            _Places(editor, graph).rewrite()
            editor.forget_memory()
            count += writes
    return count


def _refuse(node: Node, reason: str) -> NoReturn:
    raise CannotLower("cannot make the program functional", problems=[Problem(f"{node.site.op}: {reason}", node.site)])


class _Places:
    """Values of the original graph name places in memory; `read` gives what a place holds by now."""

    def __init__(self, editor: Editor, graph: Graph) -> None:
        self._editor, self._graph = editor, graph
        self._parent: dict[Value, Value] = {}  # of a view
        self._base: dict[Value, Value] = {}  # of a view
        self._held: dict[Value, Value] = {}  # what a written base holds, or a view when it was last taken
        self._taken_from: dict[Value, Value] = {}  # what a view's base held then
        self._writer: dict[Value, Node] = {}  # of a base
        self._passed_through = _find_passed_through(editor.program, graph)
        self._maybe_shared: dict[Value, Node] = {}  # a base, and the control flow that may have given it a second name

    def rewrite(self) -> None:
        for node in self._graph:
            self._visit(node)
        self._refresh(self._graph.sink)
        self._return_mutations()

    def _visit(self, node: Node) -> None:
        names = written_names(node.op)
        if names and counterparts.changes_only_metadata(node.op):
            self._make_view(node)
            names = ()
        places = written_places(node) if names else []
        if self._has_overlap(node, places):
            if not node.op.startswith("aten._foreach_"):
                _refuse(node, "it writes to memory that another of its operands shares")
            if len(places) > 1 and effects.is_in_place(node):  # with `out=`, all is computed before any write
                self._write_in_turn(node, len(places))
                return
        given = {argument.name: argument.value for argument in node.arguments} if names else {}
        viewed = node.operands[0] if node.packet in effects.VIEWS and node.operands else None
        if node in self._passed_through:
            values = [*node.operands, *node.results]
            shared = (values[position] for position in self._passed_through[node])
            self._maybe_shared.update((self._base.get(value, value), node) for value in shared)
        self._refresh(node)
        if names:
            self._write_purely(node, places, given)
        elif viewed is not None:
            base = self._base.get(viewed, viewed)
            for view in node.results:
                self._parent[view], self._base[view] = viewed, base
                self._taken_from[view] = self._held.get(base, base)

    def _has_overlap(self, node: Node, places: list[Value]) -> bool:
        """Whether one write may change what the op goes on to read or write, which its pure form would not see."""
        is_aten = node.op.startswith("aten.")
        if len(places) < (2 if is_aten else 1):
            return False
        operands = [value for argument in node.arguments for value in values_in(argument.value)]
        if is_aten and not effects.is_in_place(node):  # ATen's kernels allow for an `out` that is also an input
            operands = places
        by_base: dict[Value, list[Value]] = {}
        for value in operands:
            by_base.setdefault(self._base.get(value, value), []).append(value)
        for place in places:
            others = list(by_base[self._base.get(place, place)])
            others.remove(place)
            if any(overlap.may_overlap(place, other, self._parent) for other in others):
                return True
        return False

    def _write_in_turn(self, node: Node, count: int) -> None:
        """A `_foreach` op means one op for each entry of its lists, and each sees what the earlier ones wrote."""
        for entry in range(count):
            arguments = [
                argument._replace(value=argument.value[entry : entry + 1])
                if type(argument.value) is tuple
                else argument
                for argument in node.arguments
            ]
            single = self._graph.add(node.op, arguments, before=node, like=node)
            if entry == count - 1:
                self._editor.replace(node, (), heir=single, is_checked=False)
            self._visit(single)

    def _refresh(self, node: Node) -> None:
        if changes := {place: now for place in node.operands if (now := self._read(place, node)) is not place}:
            node.substitute(changes)

    def _read(self, place: Value, before: Node) -> Value:
        base = self._base.get(place, place)
        current, stale, view = self._held.get(base, base), [], place
        while view is not base and self._taken_from[view] is not current:
            stale.append(view)
            view = self._parent[view]
        for view in reversed(stale):
            assert view.producer is not None
            parent = self._parent[view]
            mapping: dict[Value, Arg] = {value: value for value in view.producer.operands}
            mapping[view.producer.operands[0]] = self._held.get(parent, parent)
            self._editor.added.add(self._graph.copy_node(view.producer, mapping, before))
            for result in view.producer.results:
                self._held[result], self._taken_from[result] = mapping[result], current
        return self._held.get(place, place)

    def _make_view(self, node: Node) -> None:
        """Export makes later nodes take the result of `x.t_()`, so the op can be the plain view."""
        operand = node.operands[0]
        if node.packet in _RESIZES and _is_same_view(operand.tensor, node.result.tensor):  # as before many an `out=`
            node.retarget("aten.alias.default", [Argument("self", operand)])
            return
        pure = counterparts.counterpart(node.op)
        if pure is None or pure.rpartition(".")[0] not in effects.VIEWS:
            _refuse(node, "it changes which memory a tensor holds")
        if operand.producer is None and node.packet != "aten.detach_":
            _refuse(node, "it changes the shape of an input")
        node.retarget(pure)

    def _write_purely(self, node: Node, places: list[Value], given: dict[str, Arg]) -> None:
        try:
            own, contents = self._compute(node, places)
            hand_over(node, next((new.producer for new in contents if new.producer), node.previous))
            for place, new in zip(places, contents, strict=True):
                self._write(place, new, node)
        except TraceError as error:
            _refuse(node, error.message)
        results = iter(own)
        for output, name in zip(node.outputs, counterparts.returned_names(node.op), strict=False):
            new = given[name] if name else next(results)
            for was, now in zip(leaves_of(output), leaves_of(new), strict=False):
                if type(was) is not Value:
                    continue
                if name:
                    self._follow(was, now, node)
                else:
                    self._editor.substitute(was, now)
        self._graph.remove(node)

    def _follow(self, result: Value, place: Value, node: Node) -> None:
        """Users of an in-place op's result go on naming the place; annotations mean what it holds now."""
        for user in list(result.uses):
            user.replace_operand(result, place)
        result.replace_uses(self._read(place, node))

    def _compute(self, node: Node, places: list[Value]) -> tuple[list[Any], list[Value]]:
        given = {argument.name: argument.value for argument in node.arguments}
        if not node.op.startswith("aten."):
            return self._wrap_custom_op(node, given)
        if node.packet == "aten.copy_" and self._can_take(places[0], given["src"]):
            return [], [given["src"]]
        own, contents = self._editor.call(counterparts.compute_purely, node.op, given, before=node)
        return own, contents

    def _can_take(self, place: Value, source: Arg) -> bool:
        """Whether the scatter that writes `place` back can read `source` itself, with no copy between."""
        if place not in self._parent or type(source) is not Value or not source.is_tensor:
            return False
        a, b = place.tensor, source.tensor
        is_part = place.producer is not None and place.producer.packet in ("aten.select", "aten.slice")
        is_whole = a.shape == self._parent[place].tensor.shape
        return is_part and not is_whole and (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)

    def _wrap_custom_op(self, node: Node, given: dict[str, Arg]) -> tuple[list[Any], list[Value]]:
        written = [given.get(name) for name in written_names(node.op)]
        if any(counterparts.returned_names(node.op)) or not all(type(arg) is Value for arg in written):
            _refuse(node, "it is a custom op that returns what it writes, or writes to a list")
        arguments = [Argument("", Operator(node.target)), *(Argument(key, arg, True) for key, arg in given.items())]
        own = [output.type if type(output) is Value else None for output in node.outputs] or [None]
        types = [*own, *(value.type for value in values_in(written))]
        outputs = self._graph.add("higher_order.auto_functionalized", arguments, types, before=node, like=node).outputs
        return list(outputs[: len(own)]), list(outputs[len(own) :])

    def _write(self, place: Value, new: Value, node: Node) -> None:
        call, base = self._editor.call, self._base.get(place, place)
        if str(new.tensor) != str(place.tensor) and place.tensor.is_static:
            _refuse(node, "it resizes the tensor that it writes to")
        if base in self._maybe_shared:
            _refuse(node, f"it writes to memory that a result of {self._maybe_shared[base].site.op} may share")
        chain = overlap.lineage(place, self._parent)
        views = [(view, view.producer) for view in chain[:-1] if view.producer]
        if all(producer.packet in inverses.INVERTIBLE for _, producer in views):
            for view, producer in views:
                given = {argument.name: argument.value for argument in producer.arguments[1:]}
                whole, index = self._read(self._parent[view], node), producer.results.index(view)
                new = call(inverses.write_back, producer.op, whole, new, index, given, before=node)
        else:
            view_type, order = place.tensor, base.tensor.axis_order
            if not _is_dense(base.tensor) or any(
                link.tensor.dtype != view_type.dtype or link.is_complex for link in chain
            ):
                _refuse(node, "it writes through a view that cannot be inverted")
            new = call(
                inverses.write_at, self._read(base, node), new, order, view_type.strides, view_type.offset, before=node
            )
        if not new.tensor.lies_like(base.tensor):
            new = call(laid_out, new, base.tensor.axis_order, before=node)
        self._editor.note_strides(new, base.tensor)
        self._held[base], self._writer[base] = new, node

    def _return_mutations(self) -> None:
        program, graph = self._editor.program, self._graph
        mutated = [value for value in graph.inputs if value in self._writer]
        if not mutated:
            return
        if graph.owner is not None:
            _refuse(self._writer[mutated[0]], "it writes to an operand of the control flow around it")
        weights = {value: program.weight_of(value) for value in graph.inputs if value.uses or value in self._writer}
        blobs = [weight.blob for weight in weights.values() if weight and weight.has_memory]
        specs = []
        program.make_buffers(mutated)  # only a buffer can hold state
        for value in mutated:
            spec, weight = program.inputs[value], weights[value]
            if weight and blobs.count(weight.blob) > 1:
                _refuse(self._writer[value], f"it writes to {spec.target}, whose memory another weight shares")
            specs.append(OutputSpec(_MUTATION[spec.kind], spec.target or value.name))
        start = sum(spec.kind == "token" for spec in program.outputs)
        program.outputs[start:start] = specs
        outputs = list(graph.sink.arguments)
        outputs[start:start] = (Argument("", self._held[value]) for value in mutated)
        graph.sink.arguments = outputs


def _find_passed_through(program: Program, graph: Graph) -> dict[Node, list[int]]:
    """For each node of control flow, which of its operands and results share memory if it takes a certain path.

    They are told by position, since rewriting a write replaces operands.
    """
    owners = [node for node in graph if node.op.startswith("higher_order.") and node.subgraphs]
    if not owners:
        return {}
    memory, found = Memory.declared(program), {}
    for node in owners:
        groups = [memory.group(value) for value in (*node.operands, *node.results)]
        sharers = Counter(groups)
        shared = {memory.group(result) for result in node.results if sharers[memory.group(result)] > 1}
        found[node] = [position for position, group in enumerate(groups) if group in shared]
    return found


def _is_same_view(a: TensorType, b: TensorType) -> bool:
    return (a.shape, a.strides, a.offset) == (b.shape, b.strides, b.offset)


def _is_dense(tensor_type: TensorType) -> bool:
    return tensor_type.offset == 0 and tensor_type.extent == tensor_type.nbytes
