"""Rules for roots, powers, exponentials and their inverses, on PyTorch's branches.

The sign of a zero part tells on which side of a cut a value lies, so these keep it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.passes.complex.elementwise import absolute, angle, atan2, eq, polar, scaled_parts, square, with_sign_of
from lowering.passes.complex.number import Complex, is_zero, where
from lowering.passes.complex.table import rule

aten = torch.ops.aten
_BY_SQUARING = 16  # the largest whole exponent that is multiplied out
_SATURATED = 20  # from here on, tanh is 1 to the last bit of a double


def _turn(z: Complex) -> Complex:
    """z times i."""
    return Complex(-z.im, z.re)


def _turn_back(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


@rule(aten.exp)
def exp(z: Complex) -> Complex:
    if z.is_real:
        return Complex(z.re.exp())
    if is_zero(z.parts[0]):
        return polar(1, z.im)
    root: Tensor = (z.re * 0.5).exp()  # in two steps, since the modulus may overflow where neither part does
    return polar(root, z.im) * root


@rule(aten.exp2)
def exp2(z: Complex) -> Complex:
    return exp(z * math.log(2))


@rule(aten.expm1)
def expm1(z: Complex) -> Complex:
    half_sine = (z.im * 0.5).sin()
    return Complex(z.re.expm1() * z.im.cos() - half_sine * half_sine * 2, z.re.exp() * z.im.sin())


@rule(aten.ldexp)
def ldexp(z: Complex, exponent: Complex) -> Complex:
    return z * exp2(exponent)


@rule(aten.log)
def log(z: Complex) -> Complex:
    large, ratio = scaled_parts(z)
    return Complex(large.log() + (ratio * ratio).log1p() * 0.5, angle(z))


@rule(aten.log2)
def log2(z: Complex) -> Complex:
    return log(z) / math.log(2)


@rule(aten.log10)
def log10(z: Complex) -> Complex:
    return log(z) / math.log(10)


@rule(aten.log1p)
def log1p(z: Complex) -> Complex:
    a, b = z.re, z.im
    plain = log(z + 1)
    near_zero = (a * (a + 2) + b * b).log1p() * 0.5
    return Complex(torch.where(a.abs() + b.abs() < 0.5, near_zero, plain.re), plain.im)


@rule(aten.logaddexp)
def logaddexp(a: Complex, b: Complex) -> Complex:
    first = a.re >= b.re
    large, small = where(first, a, b), where(first, b, a)
    return where(small.re == -math.inf, large, large + log1p(exp(small - large)))


@rule(aten.sqrt)
def sqrt(z: Complex) -> Complex:
    a, b = z.re, z.im
    large = (a.abs() * 0.5 + absolute(z * 0.5)).sqrt()
    small = torch.where(large == 0, large, b.abs() / large * 0.5)
    right = a >= 0
    return Complex(torch.where(right, large, small), with_sign_of(torch.where(right, small, large), b))


@rule(aten.rsqrt)
def rsqrt(z: Complex) -> Complex:
    return 1 / sqrt(z)


def _whole_power(z: Complex, n: int) -> Complex:
    if n == 1:
        return z
    half = square(_whole_power(z, n // 2))
    return half * z if n % 2 else half


@rule(aten.pow, aten.float_power)
def power(z: Complex, w: Complex) -> Any:
    if w.is_number and w.is_real and isinstance(n := w.re, int | float):
        if n == 0:
            return torch.ones_like(z.re)
        if n == 0.5 or n == -0.5:
            return sqrt(z) if n > 0 else rsqrt(z)
        if abs(n) <= _BY_SQUARING and n == int(n):
            return _whole_power(z if n > 0 else 1 / z, int(abs(n)))
    if z.is_number:
        z = Complex(*(torch.full((), part, dtype=w.dtype, device=w.device) for part in z.parts))
    result = exp(w * log(z))
    if w.is_number and w.is_real:
        return result
    at_zero = eq(z, Complex(0))
    return where(at_zero & (w.re > 0), 0, result)


@rule(aten.sinh)
def sinh(z: Complex) -> Complex:
    return Complex(z.re.sinh() * z.im.cos(), z.re.cosh() * z.im.sin())


@rule(aten.cosh)
def cosh(z: Complex) -> Complex:
    return Complex(z.re.cosh() * z.im.cos(), z.re.sinh() * z.im.sin())


@rule(aten.tanh)
def tanh(z: Complex) -> Complex:
    """Kahan's form, which does not cancel near the poles."""
    s, t = z.re.clamp(-_SATURATED, _SATURATED).sinh(), z.im.tan()
    weighted = (1 + t * t) * s
    return Complex(weighted * (1 + s * s).sqrt(), t) / Complex(1 + weighted * s)


@rule(aten.sin)
def sin(z: Complex) -> Complex:
    return Complex(z.re.sin() * z.im.cosh(), z.re.cos() * z.im.sinh())


@rule(aten.cos)
def cos(z: Complex) -> Complex:
    return Complex(z.re.cos() * z.im.cosh(), -z.re.sin() * z.im.sinh())


@rule(aten.tan)
def tan(z: Complex) -> Complex:
    return _turn_back(tanh(_turn(z)))


@rule(aten.sinc)
def sinc(z: Complex) -> Complex:
    return where(eq(z, Complex(0)), 1, sin(z * math.pi) / (z * math.pi))


@rule(aten.sigmoid)
def sigmoid(z: Complex) -> Complex:
    right = z.re >= 0
    decay = exp(where(right, -z, z))
    return where(right, 1, decay) / (decay + 1)


@rule(aten.silu)
def silu(z: Complex) -> Complex:
    return z * sigmoid(z)


# The inverse functions follow Kahan's formulas in two square roots, which square nothing.


def _roots(z: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(1 + z.re, z.im))


@rule(aten.asin)
def asin(z: Complex) -> Complex:
    below, above = _roots(z)
    return Complex(atan2(z.re, (below * above).re), (below.conj() * above).im.asinh())


@rule(aten.acos)
def acos(z: Complex) -> Complex:
    below, above = _roots(z)
    return Complex(atan2(below.re, above.re) * 2, (above.conj() * below).im.asinh())


@rule(aten.acosh)
def acosh(z: Complex) -> Complex:
    below, above = sqrt(z - 1), sqrt(z + 1)
    return Complex((below.conj() * above).re.asinh(), atan2(below.im, above.re) * 2)


@rule(aten.asinh)
def asinh(z: Complex) -> Complex:
    return _turn_back(asin(_turn(z)))


@rule(aten.atanh)
def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(Complex(-z.re, -z.im))) * 0.5


@rule(aten.atan)
def atan(z: Complex) -> Complex:
    return _turn_back(atanh(_turn(z)))
