"""Put a traced rule in a node's place, with the node's annotations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowering.ir.graph import Node, Value
from lowering.ir.leaves import leaves_of
from lowering.rewrite.strides import laid_out
from lowering.rewrite.tracer import Tracer


def splice(tracer: Tracer, node: Node, rule: Callable[..., Any], *args: Any, keep_layout: bool) -> None:
    """`rule(*args)` gives the node's results."""
    graph, last = node.graph, node.previous
    assert graph is not None
    results = leaves_of(tracer.call(rule, *args, before=node, expect=[it.type for it in node.results]))
    if node.annotations and node.previous is last:  # the op does nothing, but its annotations need a node
        results[0] = graph.add("aten.alias.default", {"self": results[0]}, results[0].type, before=node).result
    hand_over(node, node.previous)
    for old, new in zip(leaves_of(node.outputs), results, strict=False):
        if type(old) is Value and new is not None:
            if keep_layout and old.is_tensor and not old.tensor.lies_like(new.tensor):
                new = tracer.call(laid_out, new, old.tensor.axis_order, before=node)
            tracer.substitute(old, new)
    graph.remove(node)


def hand_over(node: Node, heir: Node) -> None:
    for key, data in node.annotations.items():
        heir.annotate(key, data)
