"""Replace each complex node by its rule.

A complex value is held as whatever its rule gave: planes, so that a chain of arithmetic never interleaves
them, or pairs. A pinned value (see `pins`) is always held as pairs with the original's strides. Those are the
original's bytes, so every view and in-place write means what it did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.memory import Memory, origin
from lowering.errors import CannotLower, Problem
from lowering.ir import subgraphs
from lowering.ir.expressions import Sym, depends_on_data
from lowering.ir.graph import Argument, Graph, Node, Value, map_values
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.ops import effects, families
from lowering.ir.types import Type, expressions_in
from lowering.passes.complex import table
from lowering.passes.complex.expansion import NO_REAL_FORM
from lowering.passes.complex.pins import Pins
from lowering.passes.complex.table import Held, Wanted
from lowering.rewrite.editor import Editor

Owners = dict[Value, Value]  # for the origin of a new value, the group of old memory that it stands for

_TAKING_APART = families.aten("imag view_as_real view")


def _interleave(held: Held) -> Tensor:
    return table.unpack(held).pairs


class Rewriter:
    """`nodes` are the complex ones, `chosen` tells which to lower, and `failed` those that cannot be, with why."""

    def __init__(self, editor: Editor, nodes: set[Node], chosen: Callable[[Node], bool], failed: dict[Node, str]):
        self.editor = editor
        self.held: dict[Value, Held] = {}
        self.sharing = editor.sharing
        self.memory = Memory.of(editor.program)  # the editor's may be from before the nodes were expanded
        self.pins = Pins(self.memory, editor.program.graph.first)
        self.failed = failed
        self.skipped: list[Node] = []
        self._nodes, self._chosen = nodes, chosen
        self._native: dict[Value, Value] = {}  # the complex form of a value, where the graph still has one
        self._replaced: list[Node] = []
        # Where export preserved a module's call signature, only these values may cross the module's edge.
        self._preserved = editor.program.preserved

    def rewrite(self, graph: Graph, *, complex_outputs: Callable[[int], bool] = lambda position: False) -> None:
        """The graph's complex inputs must be in `held`. Its outputs become pairs, but for `complex_outputs`."""
        before = graph.outputs
        for node in graph.nodes():
            self.pins.now = node
            if node.op.startswith("higher_order.") and node.subgraphs and subgraphs.is_understood(node):
                self._enter(node)
            elif node in self._nodes:
                self._visit(node)
        outputs = list(graph.outputs)
        owners = {value: self.memory.group(value) for value in graph.inputs}
        is_strict = graph.owner is not None and graph.owner.op not in subgraphs.WRAPPERS
        for position, (old, new) in enumerate(zip(before, graph.outputs, strict=True)):
            if type(new) is not Value or not new.is_tensor:
                continue
            like, stays_complex = old.producer, new.is_complex and complex_outputs(position)
            if stays_complex and new in self._native:
                outputs[position] = self._native[new]
                continue
            if graph.owner is not None and self._is_conj(new) and self.pins.is_depended_on(new):
                reason = "it returns a conjugate whose memory is written in place"
                raise CannotLower("cannot leave a subgraph", problems=[Problem(reason, graph.owner.site)])
            if new.is_complex:
                new = self._make_pairs(new, graph.sink, like, keep_layout=is_strict or stays_complex)
            new = self._copy_if_shared(old, new, owners, graph.sink, like)
            if stays_complex:
                new = self.editor.call(torch.view_as_complex, new, before=graph.sink, like=like)
            outputs[position] = new
        if tuple(outputs) != graph.outputs:
            graph.outputs = outputs

    def _copy_if_shared(self, old: Value, new: Value, owners: Owners, before: Node, like: Node | None) -> Value:
        """At the edge of a graph, a value that had memory of its own must not have become a view of another."""
        source, group = origin(new), self.memory.group(old)
        is_table = source.producer is None and source in self.editor.constants
        if is_table or owners.setdefault(source, group) is not group:
            return self.sharing.copy(new, new.tensor, before, like)
        return new

    def relabel(self, value: Value, value_type: Type | None = None) -> Value:
        """Hold an input of a graph, or a result of a subgraph, as a new value of the same name: its pairs."""
        pairs = value.replacement = Value(value.graph, value.name, value_type or value.tensor.as_pairs())
        self.memory.stand_in(value, pairs)
        self.held[value] = Held(pairs)
        return pairs

    def remove_replaced(self) -> None:
        for node in self._replaced:
            assert node.graph is not None
            node.graph.remove(node)

    def hold_native(self, value: Value, before: Node, like: Node | None = None) -> None:
        """Take in a value that stays complex."""
        self._native[value] = plain = value
        if not self.pins.is_depended_on(value):  # a trace would drop this, since a fake tensor is never conjugated
            node = value.graph.add("aten.resolve_conj.default", {"self": value}, value.type, before=before, like=like)
            self.editor.added.add(node)
            plain = node.result
        self.held[value] = Held(self.editor.call(torch.view_as_real, plain, before=before, like=like))

    def _make_pairs(self, value: Value, before: Node, like: Node | None = None, *, keep_layout: bool = False) -> Value:
        """A held value as pairs. With `keep_layout`, its axes lie in memory in the order that they did."""
        held, is_pinned = self.held[value], self.pins.is_pinned(value)
        share = not is_pinned and not self._preserved
        pairs: Value = self.editor.call(_interleave, held, before=before, like=like, share=share)
        was = value.tensor.as_pairs()
        if keep_layout and not is_pinned and not replace(was, offset=0).lies_like(replace(pairs.tensor, offset=0)):
            return self.sharing.copy(pairs, was, before, like)
        return pairs

    def _visit(self, node: Node) -> None:
        if node.op == "aten.sym_size.int":
            held = self.held[node.operands[0]]
            carrier = held.pairs or held.re or held.im
            dim = node.arg("dim") % (carrier.tensor.rank - (held.pairs is not None))
            node.arguments = [Argument("self", carrier), Argument("dim", dim)]
        elif not self._chosen(node):
            self.skipped.append(node)
            self._keep(node)
        elif node in self.failed:
            self._keep(node)
        else:
            try:
                self._lower(node)
            except CannotLower as error:
                self.failed[node] = error.message
                self._keep(node)

    def _lower(self, node: Node) -> None:
        if table.find(node.op) is None:
            raise CannotLower(NO_REAL_FORM)
        pinned = [value for value in node.operands if value.is_tensor and self.pins.is_pinned(value)]
        is_negated = node.packet in _TAKING_APART and not node.result.is_complex and self._is_conj(node.operands[0])
        if is_negated and self.pins.is_depended_on(node.operands[0]):
            raise CannotLower("it is a view of a conjugate whose memory is written in place")
        given = {arg.name: map_values(arg.value, lambda value: self.held.get(value, value)) for arg in node.arguments}
        types = [value.type for value in node.results]
        results = self.editor.call(
            table.apply,
            node.op,
            given,
            _describe_results(node),
            before=node,
            share=not (pinned or self._preserved or any(map(self.pins.is_pinned, node.results))),
            expect=types * 2 if len(types) == 1 else types,  # a lone result may come as two planes
        )
        pinned_parts = set(self._list_parts(pinned))
        for old, new in zip(node.results, results, strict=True):
            if old.is_tensor and not is_negated:
                if self.pins.is_pinned(old):
                    new = self._restore_layout(old, new, node)
                elif pinned_parts:
                    new = map_leaves(new, lambda part: self._copy_if_view(part, pinned_parts, node))
            self._define(old, new, node)
        self._replaced.append(node)

    def _list_parts(self, values: Iterable[Value]) -> list[Value]:
        """The real values that stand for these."""
        return [part for part in leaves_of([self.held.get(value, value) for value in values]) if type(part) is Value]

    def _is_conj(self, value: Value) -> bool:
        return value in self.held and self.held[value].is_conj

    def _restore_layout(self, old: Value, new: Any, node: Node) -> Any:
        """A pinned result is a view if the original was, and otherwise has memory of its own, laid out as that was."""
        is_view = bool(self.sharing.sources(node))
        stays_conj = is_view and old.is_complex and new.is_conj
        if old.is_complex:
            new = new.pairs if stays_conj else self.editor.call(_interleave, new, before=node)
        was = old.tensor.as_pairs() if old.is_complex else old.tensor
        value = self.sharing.keep(node, old, new, self._list_parts(node.operands), was)
        if not is_view and not was.lies_like(value.tensor) and self.memory.is_layout_read(old):
            raise CannotLower("its result has gaps in memory, and a later op reads its layout")
        return Held(value, stays_conj) if old.is_complex else value

    def _copy_if_view(self, part: Any, pinned: set[Value], node: Node) -> Any:
        """A result must not change when an operand is written later. Unlike `Sharing.keep`, this allows other views."""
        is_view = type(part) is Value and origin(part, pinned) in pinned
        return self.sharing.copy(part, part.tensor, node) if is_view else part

    def _define(self, old: Value, new: Any, node: Node) -> None:
        if old.is_complex:
            self.held[old] = new
            if old in self._preserved:
                old.replacement = self._make_pairs(old, node)
                if not self.pins.is_pinned(old):
                    self.held[old] = Held(old.replacement)
            return
        if type(new) is Value and self.pins.is_pinned(old):
            self.memory.stand_in(old, new)
        self.editor.substitute(old, new)

    def _keep(self, node: Node) -> None:
        """Leave a node complex, and convert around it."""
        operands = [value for value in dict.fromkeys(node.operands) if value in self.held]
        may_conjugate = node.packet in families.CONJUGATIONS or any(self.held[value].is_conj for value in operands)
        if may_conjugate and effects.aliased_by(node) and any(map(self.pins.is_depended_on, node.results)):
            raise CannotLower(
                "cannot leave a conjugate complex while its memory is written in place",
                problems=[Problem(f"{node.site.op}: {self.failed.get(node, 'it is not selected')}", node.site)],
            )
        node.substitute({value: self._make_complex(value, node) for value in operands})
        following = node.next
        for value in node.results:
            if value.is_complex:
                self.hold_native(value, following, node)

    def _make_complex(self, value: Value, before: Node) -> Value:
        if value not in self._native:
            held = self.held[value]
            if self.pins.is_pinned(value):
                native = self.editor.call(torch.view_as_complex, held.pairs, before=before)
                native = self.editor.call(Tensor.conj, native, before=before) if held.is_conj else native
            else:
                pairs = self._make_pairs(value, before, keep_layout=True)
                if pairs.tensor.offset != 0:  # `view_as_complex` takes no odd offset
                    pairs = self.sharing.copy(pairs, pairs.tensor, before)
                native = self.editor.call(torch.view_as_complex, pairs, before=before)
            self._native[value] = native
        return self._native[value]

    def _enter(self, node: Node) -> None:
        """Pairs cross the edges of a subgraph."""
        is_wrapper = node.op in subgraphs.WRAPPERS
        passed: dict[Value, Value] = {}
        for value in dict.fromkeys(node.operands):
            if value.is_complex:
                if self.held[value].is_conj and self.pins.is_depended_on(value):
                    reason = "it takes a conjugate whose memory is written in place"
                    raise CannotLower("cannot enter a subgraph", problems=[Problem(reason, node.site)])
                passed[value] = self._make_pairs(value, node, keep_layout=not is_wrapper)
        if not is_wrapper:  # PyTorch's control flow takes no operands that share memory
            owners: Owners = {}
            for value in dict.fromkeys(operand for operand in node.operands if operand.is_tensor):
                passed[value] = self._copy_if_shared(value, passed.get(value, value), owners, node, node)
        received = {
            inner: self.relabel(inner, passed[outer].type if is_wrapper else None)
            for inner, outer in subgraphs.bindings(node)
            if inner.is_complex
        }
        node.substitute({old: new for old, new in passed.items() if old is not new})
        for subgraph in node.subgraphs:
            subgraph.inputs[:] = [received.get(value, value) for value in subgraph.inputs]
            self.rewrite(subgraph)
        returned = [output for output in node.subgraphs[0].outputs if type(output) is Value]
        results = {
            value: self.relabel(value, returned[position].type if is_wrapper else None)
            for position, value in enumerate(node.results)
            if value.is_complex
        }
        node.set_outputs(map_values(node.outputs, lambda value: results.get(value, value)))


def _describe_results(node: Node) -> list[Wanted | None]:
    known = {name for value in node.operands for size in expressions_in(value.type) for name in size.symbols}

    def size(dim: Any) -> Any:
        return None if isinstance(dim, Sym) and any(map(depends_on_data, dim.symbols - known)) else dim

    return [
        Wanted(value.tensor.dtype, tuple(map(size, value.tensor.shape)), value.is_used) if value.is_tensor else None
        for value in node.results
    ]
