"""How an op's result scales when its operands do."""

from __future__ import annotations

from lowering.ir.graph import Node
from lowering.ir.ops import effects, families
from lowering.ir.ops.families import aten

COMPARISONS = aten("eq ne lt le gt ge argmax argmin argsort isinf isnan isfinite")
MOVES = families.MOVES | families.CASTS | families.DROPOUTS | aten("type_as copy")
SUMS = aten("add sub rsub")
# Each result is one of the operands' elements, or nearly.
CHOOSING = MOVES | aten("neg abs relu clamp clamp_min clamp_max hardtanh maximum minimum max min amax amin sort topk")
FILLING = aten("full full_like new_full fill scalar_tensor")
# f(c·x, c·y) = c·f(x, y) for c > 0, if the numbers among the arguments are scaled too.
LINEAR = (
    CHOOSING
    | SUMS
    | FILLING
    | COMPARISONS
    | aten("""
        sum mean cumsum leaky_relu index_add scatter_add avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
        max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d upsample_bilinear2d
    """)
)
PRODUCTS = families.MATRIX_PRODUCTS | families.CONVOLUTIONS | families.TRANSPOSED_CONVOLUTIONS
MATRIX_WORK = PRODUCTS | families.ATTENTION | aten("_grouped_mm")
NORMS = aten("layer_norm rms_norm group_norm")  # which give the same for any scale, if epsilon follows
_POWERS = {"aten.sqrt": 0.5, "aten.rsqrt": -0.5, "aten.reciprocal": -1.0, "aten.square": 2.0}


def powers_of(node: Node) -> dict[str, float] | None:
    """For an op that multiplies its arguments, the power of each, by name. Any other operand is a bias."""
    if node.packet in PRODUCTS:
        names = [argument.name for argument in node.arguments if argument.name != "bias"]
        return dict.fromkeys(names[1:] if node.packet in ("aten.addmm", "aten.baddbmm") else names, 1)
    if node.packet == "aten.mul":
        return {"self": 1, "other": 1}
    if node.packet == "aten.div" and node.arg("rounding_mode", None) is None:
        return {"self": 1, "other": -1}
    if node.op == "aten.pow.Tensor_Scalar" and type(node.arg("exponent")) in (int, float):
        return {"self": node.arg("exponent")}
    return {"self": _POWERS[node.packet]} if node.packet in _POWERS else None


def find_obstacle(node: Node) -> str:
    """Why the node cannot be narrowed at all."""
    if node.subgraphs:
        return "it is control flow"
    if not node.op.startswith("aten."):
        return "it is no ATen op"
    if any(value.is_complex for value in (*node.operands, *node.results)):
        return "it has complex values"
    if effects.is_random(node):
        return "it would draw other random numbers"
    return "it reads the bits of its operand" if node.op in families.BITCASTS else ""
