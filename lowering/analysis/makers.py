"""Where an operand comes from: a mask, an expansion or a reduction. Some back ends go wrong on just these."""

from __future__ import annotations

import math

from lowering.ir.graph import Arg, Node, Value
from lowering.ir.ops import families
from lowering.ir.types import DType

_COPYING = families.ALIASES | families.CASTS | families.CLONES | families.aten("detach_ type_as")
_KEEPING = _COPYING | families.aten("neg")
_REDUCTIONS = families.SUMS | families.aten("amax amin prod linalg_vector_norm logsumexp")
_ARITHMETIC = families.aten("add sub mul div")
_NUMBERS = {"aten.full": "fill_value", "aten.scalar_tensor": "s"}
_FILLERS = {"aten.where": ("self", "other"), "aten.masked_fill": ("value",)}


def is_masked(value: Value) -> bool:
    """Whether it was just filled, in places, with a number that may be infinite."""
    node = _find_maker(value)
    return node is not None and any(_may_be_infinite(node.arg(name, None)) for name in _FILLERS.get(node.packet, ()))


def find_unexpanded_mask(node: Node) -> Value | None:
    """For a `where` or `masked_fill`, what its mask was expanded from, if the op would broadcast that alike."""
    if node.packet not in _FILLERS:
        return None
    mask = node.arg("condition" if node.packet == "aten.where" else "mask")
    if (maker := _find_maker(mask)) is None or maker.packet not in families.EXPANSIONS:
        return None
    shapes = [value.tensor.shape for value in node.operands if value is not mask and value.is_tensor]
    source = maker.operands[0]
    return source if source.tensor.dtype is DType.bool and node.result.tensor.shape in shapes else None


def find_unexpanded_operand(node: Node) -> Value | None:
    """For a permutation, what its operand was expanded from."""
    if node.packet not in families.PERMUTATIONS:
        return None
    value = node.operands[0]
    while (maker := value.producer) and maker.packet in _COPYING:
        if maker.operands[0].tensor.dtype is not value.tensor.dtype:
            return None
        value = maker.operands[0]
    return maker.operands[0] if maker and maker.packet in families.EXPANSIONS else None


def may_hide_a_row(attention: Node) -> bool:
    """Whether it has a mask, other than the `where(amax(visible) > 0, ...)` that lets each row see some key."""
    if type(mask := attention.arg("attn_mask")) is not Value:
        return False
    if (maker := mask.producer) is None or maker.packet != "aten.where":
        return True
    condition = maker.operands[0]
    while condition.producer and condition.producer.packet in families.EXPANSIONS:
        condition = condition.producer.operands[0]
    test = condition.producer
    reduction = test.operands[0].producer if test and test.packet == "aten.gt" else None
    return reduction is None or reduction.packet != "aten.amax"


def follows_reduction(node: Node) -> bool:
    """Whether it divides a reduction's result, or combines that with a smaller tensor that is no scalar."""
    if node.packet not in _ARITHMETIC or not node.result.is_tensor or node.result.tensor.rank < 2:
        return False
    shape, tensors = node.result.tensor.shape, [value for value in node.operands if value.is_tensor]
    if node.packet == "aten.div" and _is_reduced(node.operands[0]):
        return True
    is_fusible = any(_is_reduced(value) and value.tensor.shape == shape for value in tensors)
    return is_fusible and any(value.tensor.rank and value.tensor.shape != shape for value in tensors)


def _is_reduced(value: Value) -> bool:
    return (node := _find_maker(value)) is not None and node.packet in _REDUCTIONS


def _find_maker(value: Value) -> Node | None:
    while value.producer and value.producer.packet in _KEEPING:
        value = value.producer.operands[0]
    return value.producer


def _may_be_infinite(filler: Arg) -> bool:
    if type(filler) is not Value:
        return type(filler) is float and math.isinf(filler)
    if (maker := _find_maker(filler)) and maker.packet in _NUMBERS:
        return _may_be_infinite(maker.arg(_NUMBERS[maker.packet]))
    return filler.is_tensor and not filler.tensor.rank
