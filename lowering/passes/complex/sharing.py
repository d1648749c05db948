"""Whether a result shares memory with an operand must not change when its node is rewritten.

No rule has to mind this. `Sharing.keep` compares the old node with what a rule gave, and mends the difference.
Nothing here is particular to complex values.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from lowering.analysis.aliases import Aliases
from lowering.errors import CannotLower
from lowering.ir.graph import Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.types import TensorType
from lowering.rewrite.strides import laid_out
from lowering.rewrite.tracer import Tracer


def origin(
    value: Value, stop_at: Container[Value] = (), aliased_by: Callable[[Node], list[Value]] = effects.aliased_by
) -> Value:
    """The value whose memory this one may be a view of."""
    while value not in stop_at and value.producer is not None and (sources := aliased_by(value.producer)):
        value = sources[0]
    return value


def aliased_at_sample(tracer: Tracer, node: Node) -> list[Value]:
    """`effects.aliased_by`, less the ops that may return their operand, but do not for these types."""
    sources = effects.aliased_by(node)
    if sources and node.packet in effects.MAYBE_VIEWS and tracer.fakes.what_is_returned(node) == "new memory":
        return []
    return sources


class Sharing:
    """Made before the rewrites that it checks, since it reads from the graph where sharing can be seen."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, graph = tracer, tracer.program.graph
        self.aliases = aliases = Aliases.of(tracer.program)
        crossing = [value for inner in graph.graphs()[1:] for value in (*inner.inputs, *inner.sink.operands)]
        returned = Counter(map(aliases.group, graph.sink.operands))
        given = set(map(aliases.group, graph.inputs))
        self._returned_twice = {group for group, count in returned.items() if count > 1 and group not in given}
        leaving = {*returned, *map(aliases.group, crossing)}
        self._observed = {
            node
            for node in graph.walk()
            if any(aliases.group(value) in leaving for value in node.results)
            or any(map(aliases.is_pinned, (*node.operands, *node.results)))
        }
        self._owners: dict[Value, Value] = {}

    def is_returned_twice(self, value: Value) -> bool:
        """Whether several outputs may be views of this memory, which the program itself makes."""
        return self.aliases.group(value) in self._returned_twice

    def sources(self, node: Node) -> list[Value]:
        return aliased_at_sample(self._tracer, node)

    def keep(self, node: Node, old: Value, new: Value, operands: Sequence[Value], layout: TensorType | None) -> Value:
        """What to put for the result `old`, where a rule gave `new`.

        `operands` stand for the node's, in order. With a `layout`, new memory must lie so.
        """
        if self.sources(node):
            if origin(new, operands, self.sources) in operands:
                return new
            if effects.is_known(node):
                return self._operand_itself(node, operands)
        # Where the old op chose by its operand's strides, the new one may go on choosing, for other sizes.
        source = origin(new, operands, self.sources if effects.aliased_by(node) else effects.aliased_by)
        is_foreign = source in operands or source.producer is None or self._owners.setdefault(source, old) is not old
        if is_foreign or (layout and not layout.lies_like(new.tensor)):
            return self.copy(new, layout or new.tensor, node)
        return new

    def _operand_itself(self, node: Node, operands: Sequence[Value]) -> Value:
        if self._tracer.fakes.what_is_returned(node) != "the operand":
            raise CannotLower("its result shares memory with its operand, and its real form cannot")
        return operands[0]

    def replace(self, node: Node, rule: Callable[..., Any], *args: Any) -> None:
        """`Tracer.replace`, checked."""
        if node not in self._observed or effects.written_by(node):
            self._tracer.replace(node, rule, *args)
            return
        made = self._tracer.call(rule, *args, before=node, expect=[value.type for value in node.results])
        results = dict(zip(node.results, (leaf for leaf in leaves_of(made) if leaf is not None), strict=False))
        for old, new in results.items():
            if old.is_tensor:
                layout = old.tensor if self.aliases.is_pinned(old) or self.is_returned_twice(old) else None
                results[old] = self.keep(node, old, new, node.operands, layout)
        for old in node.results:
            self._tracer.substitute(old, results[old])
        assert node.graph is not None
        node.graph.remove(node)

    @contextlib.contextmanager
    def retyping(self, nodes: Iterable[Node]) -> Iterator[None]:
        """Around a change of these nodes' dtypes. A cast that is left with nothing to do must still copy."""
        copying = [node for node in nodes if node.packet in effects.MAYBE_VIEWS and not self.sources(node)]
        yield
        for node in filter(self.sources, copying):
            operand, result = node.operands[0], node.result
            if node in self._observed or not result.tensor.lies_like(operand.tensor):
                self._tracer.replace(node, laid_out, operand, result.tensor.axis_order)

    def copy(self, value: Value, layout: TensorType, before: Node, like: Node | None = None) -> Value:
        order = layout.axis_order
        if layout.strides[-1:] == (1,):  # an axis of stride 0, or a tie, must not displace the innermost
            order = (*(axis for axis in order if axis != len(order) - 1), len(order) - 1)
        copy: Value = self._tracer.call(laid_out, value, order, before=before, like=like)
        return copy
