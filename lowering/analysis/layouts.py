"""Where the strides of a value come from."""

from __future__ import annotations

from lowering.ir import ops
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.views import permutation_of

_KEEP_LAYOUT = families.PERMUTATIONS | families.ALIASES | families.DROPOUTS | families.CASTS
_MOST_STEPS = 32  # back from a view, so that a long residual stream costs no more than a short one


def has_strides_of_a_kernel(value: Value) -> bool:
    """Attention and channels-last convolutions choose strides, which a converter's decompositions do not keep."""
    reached = [value]
    for earlier in reached:
        if (node := earlier.producer) is None:
            continue
        is_view = node.packet in _KEEP_LAYOUT or node.packet in effects.VIEWS
        if is_view or (is_element_wise(node) and not node.arg("memory_format", None)):
            if len(reached) < _MOST_STEPS:
                reached += (operand for operand in node.operands if operand.is_tensor and operand not in reached)
        elif node.packet in families.ATTENTION or not earlier.tensor.is_contiguous:
            return True
    return False


def is_element_wise(node: Node) -> bool:
    schema = ops.schema(node.op)
    return schema is not None and "pointwise" in schema.tags


def swaps_like_axes_of_a_product(node: Node) -> bool:
    """A kernel that takes the transpose in may tell by the sizes alone whether it has, and be wrong."""
    if node.packet not in families.PERMUTATIONS or not (product := node.operands[0].producer):
        return False
    is_product = product.packet in families.MATRIX_PRODUCTS
    shape = node.result.tensor.shape
    return is_product and tuple(permutation_of(node) or ()) == (0, 2, 1, 3) and shape[1] == shape[2] != 1
