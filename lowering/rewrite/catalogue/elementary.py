"""Powers, logarithms, and the circular and hyperbolic functions, in forms that keep their accuracy near zero."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import choose, float_rule, negate_where, scalar, series, widen
from lowering.rewrite.rules import require

_MOST_FACTORS = 64
_HUGE = 2.0**30  # from here on, x * x + 1 is x * x even in float64


@float_rule(aten("reciprocal"))
def divide_one(x: Tensor) -> Tensor:
    return scalar(1, x) / x


@float_rule(aten("rsqrt"))
def divide_by_root(x: Tensor) -> Tensor:
    return scalar(1, x) / x.sqrt()


@rule(aten("pow.Tensor_Scalar"))
def multiply_out(x: Tensor, exponent: Any, *, result_dtype: torch.dtype) -> Tensor:
    require(type(exponent) in (int, float) and abs(exponent) <= _MOST_FACTORS and result_dtype != torch.bool, "")
    x = widen(x.to(result_dtype))
    if abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    require(exponent % 1 == 0, "")
    if exponent == 0:
        return torch.ones_like(x)
    power = x = x.reciprocal() if exponent < 0 else x
    for bit in f"{abs(int(exponent)):b}"[1:]:
        power = power * power * x if bit == "1" else power * power
    return power


@float_rule(aten("pow.Tensor_Tensor"))
def exponentiate_the_logarithm(x: Tensor, y: Tensor) -> Tensor:
    size, is_whole = x.abs(), y.floor() == y
    power = choose((y == 0).logical_or(size == 1), 1.0, (y * size.log()).exp())
    is_odd = is_whole.logical_and((y * 0.5).floor() * 2 < y)
    is_undefined = (x < 0).logical_and(x > -math.inf).logical_and(is_whole.logical_not())
    return choose(is_undefined, math.nan, negate_where(x.signbit().logical_and(is_odd), power))


@float_rule(aten("ldexp.Tensor"))
def scale_by_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    return x * torch.pow(2.0, exponent)


@float_rule(aten("expm1"))
def expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.35, x * series(x, lambda k: 1 / math.factorial(k + 1), 0.35), x.exp() - 1)


@float_rule(aten("log1p"))
def log1p(x: Tensor) -> Tensor:
    half = x / (x + 2)  # of which the result is twice the inverse hyperbolic tangent
    return torch.where(x.abs() < 0.3, half * series(half * half, lambda k: 2 / (2 * k + 1), 0.032), (x + 1).log())


@float_rule(aten("log2"))
def log2(x: Tensor) -> Tensor:
    return x.log() / math.log(2)


@float_rule(aten("log10"))
def log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@float_rule(aten("sinh"))
def sinh(x: Tensor) -> Tensor:
    root = (x * 0.5).exp()  # since exp(x) overflows before the result does
    inverse = root.reciprocal()
    near = x * series(x * x, lambda k: 1 / math.factorial(2 * k + 1), 1)
    return torch.where(x.abs() < 1, near, root * 0.5 * root - inverse * 0.5 * inverse)


@float_rule(aten("cosh"))
def cosh(x: Tensor) -> Tensor:
    root = (x * 0.5).exp()
    inverse = root.reciprocal()
    return root * 0.5 * root + inverse * 0.5 * inverse


@float_rule(aten("tanh"))
def tanh(x: Tensor) -> Tensor:
    decay = (x.abs() * -2).expm1()
    return negate_where(x > 0, decay / (decay + 2))


@float_rule(aten("asinh"))
def asinh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    moderate = (size + square / ((square + 1).sqrt() + 1)).log1p()
    return negate_where(x < 0, torch.where(size > _HUGE, size.log() + math.log(2), moderate))


@float_rule(aten("acosh"))
def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    return torch.where(x > _HUGE, x.log() + math.log(2), (excess + excess.sqrt() * (x + 1).sqrt()).log1p())


@float_rule(aten("atanh"))
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) * 0.5


@float_rule(aten("tan"))
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@float_rule(aten("atan"))
def atan(x: Tensor) -> Tensor:
    """The angle is brought within 45°, and then halved, so that its series is short."""
    is_steep = x.abs() > 1
    slope = torch.where(is_steep, x.reciprocal(), x)
    half = slope / ((slope * slope + 1).sqrt() + 1)
    angle = half * series(half * half, lambda k: 2 * (-1) ** k / (2 * k + 1), 0.172)
    return torch.where(is_steep, x.sign() * (math.pi / 2) - angle, angle)


@float_rule(aten("asin"))
def asin(x: Tensor) -> Tensor:
    return (x / ((1 - x) * (x + 1)).sqrt()).atan()


@float_rule(aten("acos"))
def acos(x: Tensor) -> Tensor:
    return ((1 - x) / (x + 1)).sqrt().atan() * 2


@float_rule(aten("atan2"))
def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    angle = torch.where(rise == run, rise.sign(), rise / run).atan()  # which mends 0 / 0 and inf / inf
    return negate_where(y.signbit(), torch.where(x.signbit(), math.pi - angle, angle))


@float_rule(aten("hypot"))
def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.abs(), b.abs()
    large, small = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = torch.where(small == 0, small, small / large)
    return choose((a == math.inf).logical_or(b == math.inf), math.inf, large * (ratio * ratio + 1).sqrt())
