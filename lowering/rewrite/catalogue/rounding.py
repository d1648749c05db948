"""Rounding, signs, bounds, and division with a remainder."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import are_alike, choose, float_rule, is_integer, negate_where, scalar
from lowering.rewrite.rules import require


@rule(aten("floor ceil trunc round.default"))
def keep_integers(x: Tensor) -> Tensor:
    require(is_integer(x), "")
    return x.clone()


@float_rule(aten("ceil"))
def mirror_floor(x: Tensor) -> Tensor:
    return -(-x).floor()


@float_rule(aten("trunc"))
def round_toward_zero(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@float_rule(aten("round.default"))
def round_half_to_even(x: Tensor) -> Tensor:
    below = x.floor()
    fraction, is_odd = x - below, (below * 0.5).floor() * 2 < below
    return torch.where((fraction > 0.5).logical_or(is_odd.logical_and(fraction == 0.5)), x.ceil(), below)


@rule(aten("sign"))
def compare_both_ways(x: Tensor) -> Tensor:
    return x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rule(aten("neg"))
def times_minus_one(x: Tensor) -> Tensor:
    return x * -1 if x.dtype.is_signed else scalar(0, x) - x


@rule(aten("abs"))
def larger_of_both_signs(x: Tensor) -> Tensor:
    require(is_integer(x), "")
    return torch.maximum(x, -x) if x.dtype.is_signed else x.clone()


@rule(aten("clamp"))
def bound_each_side(x: Tensor, low: Any, high: Any, *, result_dtype: torch.dtype) -> Tensor:
    x = x.to(result_dtype)
    for bound, limit in ((low, torch.maximum), (high, torch.minimum)):
        if type(bound) is float and x.is_floating_point() and abs(bound) > torch.finfo(x.dtype).max:
            bound = math.copysign(math.inf, bound)
        if bound is not None:
            x = limit(x, scalar(bound, x).to(result_dtype))
    return x


@rule(aten("maximum"))
def choose_the_larger(a: Tensor, b: Tensor) -> Tensor:
    require(are_alike(a, b), "")
    return torch.where((a > b).logical_or(a.isnan()) if a.is_floating_point() else a > b, a, b)


@rule(aten("minimum"))
def choose_the_smaller(a: Tensor, b: Tensor) -> Tensor:
    require(are_alike(a, b), "")
    return torch.where((a < b).logical_or(a.isnan()) if a.is_floating_point() else a < b, a, b)


@rule(aten("floor_divide"))
def as_div(a: Tensor, b: Any) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


@rule(aten("div.Tensor_mode div.Scalar_mode"))
def round_the_quotient(a: Any, b: Any, *, rounding_mode: str | None, result_dtype: torch.dtype) -> Tensor:
    if rounding_mode is None:
        return torch.div(a, b)
    require(isinstance(a, Tensor) and a.dtype == result_dtype and are_alike(a, b := scalar(b, a)), "")
    if a.is_floating_point():
        require(rounding_mode == "trunc", "")  # PyTorch's decomposition floors exactly, by way of `fmod`
        return torch.div(a, b).trunc()
    other = torch.div(a, b, rounding_mode="floor" if rounding_mode == "trunc" else "trunc")
    do_differ: Tensor = (other * b != a).logical_and((a < 0).logical_xor(b < 0)).to(a.dtype)
    return other + do_differ if rounding_mode == "trunc" else other - do_differ


@rule(aten("div.Tensor_mode"))
def divide_integers_by_floats(a: Tensor, b: Any, *, rounding_mode: str | None) -> Tensor:
    """Long division, exact for all integers: each digit has 20 bits, and is estimated from below in float32."""
    require(
        rounding_mode == "trunc" and isinstance(a, Tensor) and is_integer(a) and are_alike(a, b := scalar(b, a)), ""
    )
    if a.itemsize <= 2:
        return torch.div(a.float(), b.float()).trunc()
    divisor, quotient, rest = b.float() * (1 + 2**-21), scalar(0, a), a
    for _ in range(a.itemsize // 2):
        quotient = quotient + (rest.float() / divisor).to(a.dtype)
        rest = a - quotient * b
    is_short = torch.minimum(rest, -rest) <= torch.minimum(b, -b)  # the lowest integer has no absolute value
    return quotient + negate_where((a < 0).logical_xor(b < 0), is_short.to(a.dtype))


@rule(aten("remainder.Tensor"))
def take_the_sign_of_the_divisor(a: Tensor, b: Tensor) -> Tensor:
    require(are_alike(a, b), "")
    if is_integer(a):
        return a - torch.div(a, b, rounding_mode="floor") * b
    rest = a.fmod(b)
    return torch.where((rest != 0).logical_and((rest < 0).logical_xor(b < 0)), rest + b, rest)


@rule(aten("fmod.Tensor"))
def subtract_whole_multiples(a: Tensor, b: Tensor) -> Tensor:
    require(are_alike(a, b) and is_integer(a), "")
    return a - torch.div(a, b, rounding_mode="trunc") * b


@float_rule(aten("fmod.Tensor"))
def subtract_exact_multiples(a: Tensor, b: Tensor) -> Tensor:
    """Exact while the quotient has fewer than twice the dtype's digits, which for float32 is below 2 ** 46.

    `a - floor(a / b) * b` is not: it gives 0 for 1 and 0.1, where the remainder is nearly 0.1.
    """
    size, period = a.abs(), b.abs()
    scale = choose(size > 2.0**100, scalar(2.0**-16, a), 1.0)  # so that splitting does not overflow
    rest, step = size * scale, period * scale
    step_parts = _split(step)
    for _ in range(2):
        count = (rest / step).floor()
        product, (high, low) = count * step, _split(count)
        error = high * step_parts[0] - product + high * step_parts[1] + low * step_parts[0] + low * step_parts[1]
        rest = rest - product - error
    rest = torch.where(rest < 0, rest + step, rest) / scale
    return torch.where(size < period, a, negate_where(a < 0, rest))


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """Veltkamp's two halves of the digits, whose products are exact."""
    spread = x * (2**27 + 1 if x.dtype == torch.float64 else 2**12 + 1)
    high = spread - (spread - x)
    return high, x - high
