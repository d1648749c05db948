"""Whether a result shares memory with an operand must not change when its node is rewritten.

No rule has to mind this. The editor compares the old node with what a rule gave, and mends the difference.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from lowering.analysis.memory import origin
from lowering.errors import CannotLower
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.types import TensorType

if TYPE_CHECKING:
    from lowering.rewrite.editor import Editor


class Sharing:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.minds_shared_outputs = True  # whether outputs that are views of one another must stay so
        self._owners: dict[Value, Value] = {}  # for new memory, the old result that it went to

    def sources(self, node: Node) -> list[Value]:
        """`effects.aliased_by`, less the ops that may return their operand, but do not for these types."""
        sources = effects.aliased_by(node)
        if sources and node.packet in effects.MAYBE_VIEWS:
            return [] if self._editor.tracer.fakes.what_is_returned(node) == "new memory" else sources
        return sources

    def mend(self, node: Node, old: Value, new: Value, operands: Sequence[Value]) -> Value:
        """`keep`, where the program or its caller could tell the difference."""
        memory = self._editor.memory
        is_fixed = self._is_pinned(node, old) or (self.minds_shared_outputs and memory.is_returned_twice(old))
        if effects.written_by(node) or not (is_fixed or self._is_observed(node, operands)):
            return new
        if not is_fixed and self.sources(node):  # a view of memory that is only read may become a copy
            return new
        new = self.keep(node, old, new, operands, old.tensor if is_fixed else None)
        value = new
        while value not in operands and value.producer is not None:
            memory.stand_in(old, value)
            if not (sources := effects.aliased_by(value.producer)):
                break
            value = sources[0]
        return new

    def _is_pinned(self, node: Node, result: Value) -> bool:
        """`as_strided` pins the memory that it views. For its own result, only what comes after it counts."""
        memory = self._editor.memory
        if not effects.reads_layout(node) or memory.is_written(result):
            return memory.is_pinned(result)
        views = [result]
        while views:
            view = views.pop()
            for user in view.uses:
                if effects.reads_layout(user) or user.op.startswith("higher_order."):
                    return memory.is_pinned(result)
                if user is not view.graph.sink and view in effects.aliased_by(user):
                    views += user.results
        return result.graph.owner is not None and memory.is_pinned(result) and memory.is_leaving(result)

    def _is_observed(self, node: Node, operands: Sequence[Value]) -> bool:
        memory = self._editor.memory
        return any(map(memory.is_leaving, node.results)) or any(map(memory.is_pinned, (*operands, *node.results)))

    def keep(self, node: Node, old: Value, new: Value, operands: Sequence[Value], layout: TensorType | None) -> Value:
        """What to put for the result `old`, where a rule gave `new`.

        `operands` stand for the node's, in order. With a `layout`, new memory must lie so.
        """
        if self.sources(node):
            if origin(new, operands, self.sources) in operands:
                return new
            if effects.is_known(node):
                if self._editor.tracer.fakes.what_is_returned(node) != "the operand":
                    raise CannotLower("its result shares memory with its operand, and its rule's result cannot")
                return operands[0]
        # Where the old op chose by its operand's strides, the new one may go on choosing, for other sizes.
        source = origin(new, operands, self.sources if effects.aliased_by(node) else effects.aliased_by)
        is_foreign = source in operands or source.producer is None or self._owners.setdefault(source, old) is not old
        if is_foreign or (layout and not layout.lies_like(new.tensor)):
            return self.copy(new, layout or new.tensor, node)
        return new

    @contextlib.contextmanager
    def retyping(self, nodes: Iterable[Node]) -> Iterator[None]:
        """Around a change of these nodes' dtypes. A cast that is left with nothing to do must still copy."""
        copying = [node for node in nodes if node.packet in effects.MAYBE_VIEWS and not self.sources(node)]
        observed = {node for node in copying if self._is_observed(node, node.operands)}
        yield
        for node in filter(self.sources, copying):
            operand, result = node.operands[0], node.result
            if node in observed or not result.tensor.lies_like(operand.tensor):
                copy = self.copy(operand, result.tensor, node)
                self._editor.replace(node, copy, heir=copy.producer, is_checked=False)
        self._editor.forget_memory()

    def copy(self, value: Value, layout: TensorType, before: Node, like: Node | None = None) -> Value:
        from lowering.rewrite.strides import laid_out

        order = layout.axis_order
        if layout.strides[-1:] == (1,):  # an axis of stride 0, or a tie, must not displace the innermost
            order = (*(axis for axis in order if axis != len(order) - 1), len(order) - 1)
        copy: Value = self._editor.call(laid_out, value, order, before=before, like=like)
        return copy
