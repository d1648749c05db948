"""After a rewrite, a value may lie in memory in another way than its users were exported for."""

from __future__ import annotations

from dataclasses import replace

import torch

from lowering.analysis.memory import Memory
from lowering.errors import CannotLower
from lowering.ir import views
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.types import TensorType
from lowering.rewrite.editor import Editor


def laid_out(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """A dense copy whose axes lie in memory in this order."""
    if order == tuple(range(x.dim())):
        return x.clone(memory_format=torch.contiguous_format)
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(views.inverse(order))


def settle(editor: Editor) -> None:
    """Make the program right for the values in `editor.restrided`, and the types downstream true again.

    Strides are inferred anew and `view` becomes `reshape`. Where meaning depends on the layout (memory
    that is written in place, `as_strided`, subgraphs, custom ops), a copy restores the old one instead.
    """
    _Settler(editor).settle(editor.program.graph)


class _Settler:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._was = editor, editor.restrided
        self._memory = Memory.declared(editor.program)

    def settle(self, graph: Graph) -> None:
        for value in graph.inputs:
            if value in self._was and self._memory.is_pinned(value) and not self._memory.is_written(value):
                self._restore(value, graph.first, list(value.uses))
        for node in graph.nodes():
            if any(value in self._was for value in node.operands) and not self._infer(node):
                self._restore_operands(node)
            for value in node.results:
                if value in self._was and self._memory.is_pinned(value) and not effects.aliased_by(node):
                    self._restore(value, node.next, list(value.uses))
            if node.op.startswith("higher_order."):
                for subgraph in node.subgraphs:
                    self.settle(subgraph)
        if graph.owner is not None:
            self._restore_operands(graph.sink)

    def _infer(self, node: Node) -> bool:
        if not effects.is_known(node) or node.op in views.NEED_DENSE:
            return False
        if node.op == effects.METADATA_ASSERT:
            if node.arg("stride", None) is not None:
                node.set_arg("stride", None)
            return True
        views.loosen(node)
        if not any(value.is_tensor for value in node.results):
            return True
        try:
            inferred = self._editor.tracer.infer(node)
        except CannotLower:
            return False
        for value, found in zip(leaves_of(node.outputs), inferred, strict=False):
            if type(value) is Value and isinstance(found, TensorType) and not found.lies_like(value.tensor):
                self._was.setdefault(value, value.tensor)
                value.type = replace(value.tensor, strides=found.strides, offset=found.offset)
        return True

    def _restore_operands(self, node: Node) -> None:
        for value in dict.fromkeys(node.operands):
            if value in self._was and not self._memory.is_written(value):
                self._restore(value, node, [node])

    def _restore(self, value: Value, before: Node, users: list[Node]) -> None:
        if value.tensor.lies_like(was := self._was[value]):
            return
        copy = self._editor.call(laid_out, value, was.axis_order, before=before, like=value.producer)
        for user in users:
            user.replace_operand(value, copy)
