"""Replace each complex node by its rule.

A complex value is held as whatever its rule gave: planes, so that a chain of arithmetic never interleaves
them, or pairs. A pinned value (see `pins`) is always held as pairs with the original's strides. Those are the
original's bytes, so every view and in-place write means what it did.
"""

from __future__ import annotations

from collections.abc import Callable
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
from lowering.ir.ops import effects
from lowering.ir.types import Type, expressions_in
from lowering.passes.complex import table
from lowering.passes.complex.expansion import NO_REAL_FORM
from lowering.passes.complex.pins import Pins
from lowering.passes.complex.table import Held, Wanted
from lowering.rewrite.editor import Editor

_CONJUGATING = table.aten_ops("_conj conj mH adjoint matrix_H")
_TAKING_APART = table.aten_ops("imag view_as_real view")


def _interleaved(held: Held) -> Tensor:
    return table.unpack(held).pairs


def _conjugated(z: Tensor) -> Tensor:
    return z.conj()


class Rewriter:
    """`nodes` are the complex ones, `chosen` tells which to lower, and `failed` those that cannot be, with why."""

    def __init__(self, editor: Editor, nodes: set[Node], chosen: Callable[[Node], bool], failed: dict[Node, str]):
        self.editor = editor
        self.held: dict[Value, Held] = {}
        self.sharing = editor.sharing
        self.pins = Pins(Memory.of(editor.program), editor.program.graph.first)
        self.failed = failed
        self.skipped: list[Node] = []
        self.notes: list[Problem] = []
        self._nodes, self._chosen = nodes, chosen
        self._native: dict[Value, Value] = {}  # the complex form of a value, where the graph still has one
        self._replaced: list[Node] = []
        # Where export preserved a module's call signature, only these values may cross the module's edge.
        self._preserved = editor.program.preserved

    def rewrite(self, graph: Graph, *, complex_outputs: Callable[[int], bool] = lambda position: False) -> None:
        """The graph's complex inputs must be in `held`. Its outputs become pairs, but for `complex_outputs`."""
        before = graph.outputs
        for node in graph.nodes():
            self.pins.reach(node)
            if node.op.startswith("higher_order.") and node.subgraphs and subgraphs.is_understood(node):
                self._enter(node)
            elif node in self._nodes:
                self._visit(node)
        outputs = list(graph.outputs)
        owners = {value: self.pins.group(value) for value in graph.inputs}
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
                new = self._pairs(new, graph.sink, like, as_it_lay=is_strict or stays_complex)
            new = self._apart(old, new, owners, graph.sink, like)
            if stays_complex:
                new = self.editor.call(torch.view_as_complex, new, before=graph.sink, like=like)
            outputs[position] = new
        if tuple(outputs) != graph.outputs:
            graph.outputs = outputs

    def _apart(self, old: Value, new: Value, owners: dict[Value, Value], before: Node, like: Node | None) -> Value:
        """At the edge of a graph, a value that had memory of its own must not have become a view of another."""
        source, group = origin(new), self.pins.group(old)
        is_table = source.producer is None and source in self.editor.constants
        if is_table or owners.setdefault(source, group) is not group:
            return self.sharing.copy(new, new.tensor, before, like)
        return new

    def relabel(self, value: Value, kind: Type | None = None) -> Value:
        """Hold an input of a graph, or a result of a subgraph, as a new value of the same name: its pairs."""
        pairs = value.replacement = Value(value.graph, value.name, kind or value.tensor.as_pairs())
        self.pins.stand_in(value, pairs)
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

    def _pairs(self, value: Value, before: Node, like: Node | None = None, *, as_it_lay: bool = False) -> Value:
        """A held value as pairs. With `as_it_lay`, its axes lie in memory in the order that they did."""
        held, is_pinned = self.held[value], self.pins.is_pinned(value)
        share = not is_pinned and not self._preserved
        pairs: Value = self.editor.call(_interleaved, held, before=before, like=like, share=share)
        was = value.tensor.as_pairs()
        if as_it_lay and not is_pinned and not replace(was, offset=0).lies_like(replace(pairs.tensor, offset=0)):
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
        given = {it.name: map_values(it.value, lambda value: self.held.get(value, value)) for it in node.arguments}
        kinds = [value.type for value in node.results]
        noted: list[str] = []
        token = table.notes.set(noted)
        try:
            results = self.editor.call(
                table.apply,
                node.op,
                given,
                _wanted(node),
                before=node,
                share=not (pinned or self._preserved or any(map(self.pins.is_pinned, node.results))),
                expect=kinds * 2 if len(kinds) == 1 else kinds,
            )
        finally:
            table.notes.reset(token)
        self.notes += (Problem(text, node.site) for text in noted)
        unsteady = {it for it in leaves_of([self.held.get(value, value) for value in pinned]) if type(it) is Value}
        for old, new in zip(node.results, results, strict=True):
            if old.is_tensor and not is_negated:
                new = self._pinned(old, new, node) if self.pins.is_pinned(old) else self._steady(new, unsteady, node)
            self._define(old, new, node)
        self._replaced.append(node)

    def _is_conj(self, value: Value) -> bool:
        return value in self.held and self.held[value].is_conj

    def _pinned(self, old: Value, new: Any, node: Node) -> Any:
        """A pinned result is a view if the original was, and otherwise has memory of its own, laid out as that was."""
        is_view = bool(self.sharing.sources(node))
        stays_conj = is_view and old.is_complex and new.is_conj
        if old.is_complex:
            new = new.pairs if stays_conj else self.editor.call(_interleaved, new, before=node)
        held = leaves_of([self.held.get(value, value) for value in node.operands])
        was = old.tensor.as_pairs() if old.is_complex else old.tensor
        value = self.sharing.keep(node, old, new, [part for part in held if type(part) is Value], was)
        if not is_view and not was.lies_like(value.tensor) and self.pins.is_layout_read(old):
            raise CannotLower("its result has gaps in memory, and a later op reads its layout")
        return Held(value, stays_conj) if old.is_complex else value

    def _steady(self, new: Any, unsteady: set[Value], node: Node) -> Any:
        """A result must not change when an operand is written later."""

        def steady(part: Any) -> Any:
            is_view = type(part) is Value and origin(part, unsteady) in unsteady
            return self.sharing.copy(part, part.tensor, node) if is_view else part

        return map_leaves(new, steady) if unsteady else new

    def _define(self, old: Value, new: Any, node: Node) -> None:
        if old.is_complex:
            self.held[old] = new
            if old in self._preserved:
                old.replacement = self._pairs(old, node)
                if not self.pins.is_pinned(old):
                    self.held[old] = Held(old.replacement)
            return
        if type(new) is Value and self.pins.is_pinned(old):
            self.pins.stand_in(old, new)
        self.editor.substitute(old, new)

    def _keep(self, node: Node) -> None:
        """Leave a node complex, and convert around it."""
        operands = [value for value in dict.fromkeys(node.operands) if value in self.held]
        may_conjugate = node.packet in _CONJUGATING or any(self.held[value].is_conj for value in operands)
        if may_conjugate and effects.aliased_by(node) and any(map(self.pins.is_depended_on, node.results)):
            raise CannotLower(
                "cannot leave a conjugate complex while its memory is written in place",
                problems=[Problem(f"{node.site.op}: {self.failed.get(node, 'it is not selected')}", node.site)],
            )
        node.substitute({value: self._complex(value, node) for value in operands})
        following = node.next
        for value in node.results:
            if value.is_complex:
                self.hold_native(value, following, node)

    def _complex(self, value: Value, before: Node) -> Value:
        if value not in self._native:
            held = self.held[value]
            if self.pins.is_pinned(value):
                native = self.editor.call(torch.view_as_complex, held.pairs, before=before)
                native = self.editor.call(_conjugated, native, before=before) if held.is_conj else native
            else:
                native = self.editor.call(torch.view_as_complex, self._even(value, before), before=before)
            self._native[value] = native
        return self._native[value]

    def _even(self, value: Value, before: Node) -> Value:
        pairs = self._pairs(value, before, as_it_lay=True)
        return pairs if pairs.tensor.offset == 0 else self.sharing.copy(pairs, pairs.tensor, before)

    def _enter(self, node: Node) -> None:
        """Pairs cross the edges of a subgraph."""
        is_wrapper = node.op in subgraphs.WRAPPERS
        passed: dict[Value, Value] = {}
        for value in dict.fromkeys(node.operands):
            if value.is_complex:
                if self.held[value].is_conj and self.pins.is_depended_on(value):
                    reason = "it takes a conjugate whose memory is written in place"
                    raise CannotLower("cannot enter a subgraph", problems=[Problem(reason, node.site)])
                passed[value] = self._pairs(value, node, as_it_lay=not is_wrapper)
        if not is_wrapper:  # PyTorch's control flow takes no operands that share memory
            owners: dict[Value, Value] = {}
            for value in (it for it in dict.fromkeys(node.operands) if it.is_tensor):
                passed[value] = self._apart(value, passed.get(value, value), owners, node, node)
        received = {
            inner: self.relabel(inner, passed[outer].type if is_wrapper else None)
            for inner, outer in subgraphs.bindings(node)
            if inner.is_complex
        }
        node.substitute({old: new for old, new in passed.items() if old is not new})
        for subgraph in node.subgraphs:
            subgraph.inputs[:] = [received.get(value, value) for value in subgraph.inputs]
            self.rewrite(subgraph)
        returned = [it for it in node.subgraphs[0].outputs if type(it) is Value]
        results = {
            value: self.relabel(value, returned[position].type if is_wrapper else None)
            for position, value in enumerate(node.results)
            if value.is_complex
        }
        node.set_outputs(map_values(node.outputs, lambda value: results.get(value, value)))


def _wanted(node: Node) -> list[Wanted | None]:
    known = {name for value in node.operands for size in expressions_in(value.type) for name in size.symbols}

    def size(dim: Any) -> Any:
        return None if isinstance(dim, Sym) and any(map(depends_on_data, dim.symbols - known)) else dim

    return [
        Wanted(it.tensor.dtype, tuple(map(size, it.tensor.shape)), it.is_used) if it.is_tensor else None
        for it in node.results
    ]
