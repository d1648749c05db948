"""Ops that treat each element alone, and ops that read no element."""

from __future__ import annotations

from lowering.analysis.sharding.extents import follows_from_inputs, same
from lowering.analysis.sharding.rules.kinds import Rule, Unsplit
from lowering.analysis.sharding.rules.table import aligned, all_but, einsum, labelled, rank_of, rule, shapes_of
from lowering.ir.expressions import Sym
from lowering.ir.graph import Node
from lowering.ir.types import ScalarType


@rule("""
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip complex
    conj_physical copysign cos cosh deg2rad digamma div divide elu eq erf erfc erfinv exp exp2 expm1 float_power floor
    floor_divide fmax fmin fmod frac ge gelu greater greater_equal gt hardshrink hardsigmoid hardswish hardtanh
    heaviside hypot isclose isfinite isinf isnan isneginf isposinf ldexp le leaky_relu lerp less less_equal lgamma log
    log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logical_or logical_xor logit lt masked_fill
    max.other maximum min.other minimum mish mul multiply nan_to_num ne neg negative not_equal polar positive pow
    rad2deg reciprocal relu relu6 remainder round rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh softplus
    softshrink special_erf special_expit sqrt square sub subtract tan tanh threshold true_divide trunc xlogy
    where.self where.ScalarSelf where.ScalarOther where.Scalar
    __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __invert__ __lshift__ __rshift__
    alias alias_copy clone contiguous copy detach detach_copy lift_fresh lift_fresh_copy to _to_copy fill zero
    _conj conj real imag resolve_conj resolve_neg dropout feature_dropout alpha_dropout native_dropout
    empty_like full_like ones_like zeros_like rand_like randn_like expand_as broadcast_tensors
    fake_quantize_per_tensor_affine
""")
@rule("convert_element_type", "prims")
@rule("_to_dim_order_copy _clone_dim_order", "dim_order_ops")
def elementwise(node: Node) -> Rule | None:
    if not node.results or not node.results[0].is_tensor:  # an overload that gives a Python number
        return None
    result = node.results[0].tensor.shape
    ends = (zip(reversed(range(len(result))), reversed(shape), strict=False) for shape in shapes_of(node))
    unlike = {dim: size for pairs in ends for dim, size in pairs if size != 1 and not same(size, result[dim])}
    if not all(isinstance(size, Sym) and isinstance(result[dim], Sym) for dim, size in unlike.items()):
        return None
    labels = all_but(len(result), unlike)  # sizes that only a guard makes equal
    return labelled(node, [aligned(labels, value) for value in (*node.operands, *node.results) if value.is_tensor])


@rule("type_as to.other")
def cast_like(node: Node) -> Rule:
    labels = all_but(rank_of(node))
    return einsum(node, {0: labels, 1: None}, [labels])


@rule("view_as_real view_as_complex view_as_real_copy view_as_complex_copy view.dtype view_copy.dtype")
def reinterpret(node: Node) -> Rule:
    before, after = shapes_of(node)
    shared = len(before) - 1 if len(before) == len(after) and before != after else min(len(before), len(after))
    return labelled(node, [all_but(len(shape), range(shared, len(shape))) for shape in (before, after)])


@rule("prelu")
def prelu(node: Node) -> Rule:
    labels = all_but(rank_of(node))
    return einsum(node, {0: labels, 1: [1] * rank_of(node, 1)}, [labels])


@rule("_assert_tensor_metadata new_empty new_full new_ones new_zeros")
def reads_metadata(node: Node) -> Rule:
    return Unsplit(unread=[0])


@rule("sym_size.int sym_numel")
def size(node: Node) -> Rule:
    scalar = node.result.type
    assert isinstance(scalar, ScalarType)
    # A dim whose size depends on data is never split, so any rank can read it off its own part.
    is_known = node.packet == "aten.sym_size" or not isinstance(scalar.value, Sym) or follows_from_inputs(scalar.value)
    return Unsplit(unread=[0] if is_known else [])


@rule("item _local_scalar_dense _assert_async is_nonzero")
def reads_one_number(node: Node) -> Rule:
    return Unsplit()
