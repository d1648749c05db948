"""Rules for arithmetic, comparisons, and the ops that make or take apart a complex value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowering.errors import CannotLower
from lowering.ir.ops import families
from lowering.passes.complex.number import Complex, Part, is_zero, times, where
from lowering.passes.complex.table import current, rule

aten = torch.ops.aten


def scaled_parts(z: Complex) -> tuple[Tensor, Tensor]:
    """The larger magnitude of the two parts, and the smaller as a fraction of it."""
    a, b = z.re.abs(), z.im.abs()
    large, small = torch.maximum(a, b), torch.minimum(a, b)
    return large, torch.where(small == large, 1.0, small / large)


def with_sign_of(magnitude: Tensor, x: Tensor) -> Tensor:
    """`copysign`, which back ends lack. The reciprocal shows the sign of a zero."""
    return torch.where(x + x.reciprocal() < 0, -magnitude, magnitude)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """ONNX's form of `atan2` gives -pi on the negative axis, so the sign is put on afterwards."""
    return with_sign_of(torch.atan2(y, x).abs(), y)


@rule(aten.complex)
def from_parts(real: Tensor, imag: Tensor) -> Complex:
    return Complex(real, imag)


@rule(aten.polar)
def polar(magnitude: Part, angle: Tensor) -> Complex:
    return Complex(times(magnitude, angle.cos()), times(magnitude, angle.sin()))


@rule(aten.abs, aten.absolute)
def absolute(z: Complex) -> Any:
    if any(map(is_zero, z.parts)):
        return (z.re if z.is_real else z.im).abs()
    large, ratio = scaled_parts(z)
    return large * (1 + ratio * ratio).sqrt()


@rule(aten.angle)
def angle(z: Complex) -> Tensor:
    return atan2(z.im, z.re)


@rule(aten.sgn)
def sgn(z: Complex) -> Complex:
    size = absolute(z)
    return z / torch.where(size == 0, 1.0, size)


@rule(aten.neg)
def neg(z: Complex) -> Complex:
    return -z


@rule(aten.add)
def add(a: Complex, b: Complex, alpha: complex = 1) -> Complex:
    return a + b * alpha


@rule(aten.sub)
def sub(a: Complex, b: Complex, alpha: complex = 1) -> Complex:
    return a - b * alpha


@rule(aten.rsub)
def rsub(a: Complex, b: Complex, alpha: complex = 1) -> Complex:
    return b - a * alpha


@rule(aten.mul)
def mul(a: Complex, b: Complex) -> Complex:
    return a * b


@rule(aten.div, aten.true_divide)
def div(a: Complex, b: Complex, rounding_mode: None = None) -> Complex:
    return a / b


@rule(aten.reciprocal)
def reciprocal(z: Complex) -> Complex:
    return 1 / z


@rule(aten.square)
def square(z: Complex) -> Complex:
    if any(map(is_zero, z.parts)):
        return z * z
    return Complex((z.re - z.im) * (z.re + z.im), z.re * z.im * 2)


@rule(aten.addcmul)
def addcmul(z: Complex, a: Complex, b: Complex, value: complex) -> Complex:
    return z + a * b * value


@rule(aten.addcdiv)
def addcdiv(z: Complex, a: Complex, b: Complex, value: complex) -> Complex:
    return z + a * value / b


@rule(aten.lerp)
def lerp(start: Complex, end: Complex, weight: Complex) -> Complex:
    return start + (end - start) * weight


@rule(aten.where.self)
def select(condition: Tensor, a: Complex, b: Complex) -> Complex:
    chosen = where(condition, a, b)
    return Complex(torch.where(condition, a.re, b.re)) if chosen.is_number else chosen


@rule(aten.eq)
def eq(a: Complex, b: Complex) -> Any:
    return (a.re == b.re) & (a.im == b.im)


@rule(aten.ne)
def ne(a: Complex, b: Complex) -> Any:
    return (a.re != b.re) | (a.im != b.im)


@rule(aten.isnan)
def isnan(z: Complex) -> Any:
    return z.re.isnan() | z.im.isnan()


@rule(aten.isinf)
def isinf(z: Complex) -> Any:
    return z.re.isinf() | z.im.isinf()


@rule(aten.isfinite)
def isfinite(z: Complex) -> Any:
    return ~(isnan(z) | isinf(z))


@rule(aten.isclose)
def isclose(a: Complex, b: Complex, rtol: float, atol: float, equal_nan: bool) -> Any:
    error = absolute(a - b)
    close = eq(a, b) | ((error <= atol + rtol * absolute(b)) & ~error.isinf())
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@rule(aten.allclose)
def allclose(a: Complex, b: Complex, *tolerances: Any) -> Any:
    return isclose(a, b, *tolerances).all().item()


@rule(aten.equal)
def equal(a: Complex, b: Complex) -> Any:
    return torch.equal(a.pairs, b.pairs)


@rule(families.aten("logical_and logical_or logical_xor logical_not all any count_nonzero nonzero nonzero_static"))
def on_truth(*args: Any, **kwargs: Any) -> Any:
    """These ask only whether each element is zero."""
    return current().op(*(ne(arg, Complex(0)) if isinstance(arg, Complex) else arg for arg in args), **kwargs)


@rule(aten._local_scalar_dense, aten.item)
def item(z: Complex) -> None:
    raise CannotLower("a program cannot hold a complex Python number")
