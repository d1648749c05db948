"""Find attention in the graph, fused or spelt out, and tell from the data flow what it attends to."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.ir.types import FLOATING

_PRODUCTS = families.BATCHED_PRODUCTS | {"aten.einsum"}
_REACH = 16  # how many scalings, masks, casts and views may lie between a softmax and its products


class Core(NamedTuple):
    query: Value
    key: Value
    value: Value


def core_at(node: Node, program: Program) -> Core | None:
    """The operands of the attention that this node computes, or whose softmax it is."""
    if node.packet in families.SOFTMAXES:
        return _around_softmax(node, program)
    if "attention" in node.op or "flash_attn" in node.op:
        tensors = [value for value in node.operands if value.is_tensor]
        return Core(*tensors[:3]) if len(tensors) >= 3 else None
    return None


def _around_softmax(softmax: Node, program: Program) -> Core | None:
    before, after = [softmax], [softmax]
    for node in before:
        if node.packet in _PRODUCTS or len(before) > 3 * _REACH:
            break
        producers = (operand.producer for operand in node.operands if _is_real(operand))
        before += (producer for producer in producers if producer and producer not in before)
    scores = [value for value in node.operands if value.is_tensor][-2:]
    if node.packet not in _PRODUCTS or len(scores) < 2 or any(value in program.inputs for value in scores[1:]):
        return None
    for node in after:
        if node.packet in _PRODUCTS:
            others = [value for value in node.operands if value.is_tensor and value.producer not in after]
            return Core(scores[0], scores[1], others[-1]) if others else None
        if len(after) < 3 * _REACH:
            after += (user for value in node.results for user in value.uses if user not in after)
    return None


def _is_real(value: Value) -> bool:
    return value.is_tensor and value.tensor.dtype in FLOATING


def is_cross(core: Core, is_inside: Callable[[Node], bool], program: Program) -> bool | None:
    """Whether keys and values come from other inputs of the module than the queries do.

    `is_inside` tells the module's nodes. None if the projections lie outside it, so that it cannot be told.
    """
    query, key, value = (_sources(operand, is_inside) for operand in core)
    weights = {source for source in query | key | value if program.weight_of(source)}
    if not weights & value:
        return None
    query, key, value = query - weights, key - weights, value - weights
    # A rotary table reaches queries and keys alike, and a position embedding may be added to both but not to values.
    return not (query & value or query <= key)


def _sources(start: Value, is_inside: Callable[[Node], bool]) -> set[Value]:
    seen, pending = {start}, [start]
    while pending:
        if (node := pending.pop().producer) is not None and is_inside(node):
            fresh = {operand for operand in node.operands if operand.is_tensor} - seen
            seen |= fresh
            pending += fresh
    return {value for value in seen if value.producer is None or not is_inside(value.producer)}
