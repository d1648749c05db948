"""Rules for reductions and scans that are not linear, and for norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowering.errors import CannotLower
from lowering.passes.complex.elementwise import absolute
from lowering.passes.complex.linear import each_part
from lowering.passes.complex.number import Complex, where
from lowering.passes.complex.table import aten_ops, current, rule
from lowering.passes.complex.transcendental import exp, log, log1p, logaddexp

aten = torch.ops.aten
Combine = Callable[[Complex, Complex], Complex]


def _span(z: Complex, dim: int, start: int | None, stop: int | None) -> Complex:
    return z.map(lambda plane: aten.slice(plane, dim, start, stop))


def _scan(z: Complex, dim: int, combine: Combine) -> Complex:
    """An inclusive scan of a static length, in log n steps that each double the reach."""
    reach = 1
    while reach < z.shape[dim]:
        rest = combine(_span(z, dim, None, -reach), _span(z, dim, reach, None))
        z, reach = each_part(torch.cat, [_span(z, dim, None, reach), rest], dim), reach * 2
    return z


@rule(aten.cumprod)
def cumprod(z: Complex, dim: int, **_: Any) -> Complex:
    if not z.dim():
        return z
    if type(z.shape[dim]) is int:
        return _scan(z, dim, Complex.__mul__)
    return exp(log(z).map(lambda plane: plane.cumsum(dim)))


@rule(aten.prod)
def prod(z: Complex, dim: int | None = None, keepdim: bool = False, **_: Any) -> Complex:
    if not z.dim():
        return z
    if dim is None:
        z, dim = z.map(torch.flatten), 0
    if type(length := z.shape[dim]) is not int or not length:
        return exp(log(z).map(lambda plane: plane.sum(dim, keepdim)))
    while length > 1:
        half = length // 2
        folded = _span(z, dim, None, half) * _span(z, dim, half, 2 * half)
        z = each_part(torch.cat, [folded, _span(z, dim, -1, None)], dim) if length % 2 else folded
        length -= half
    return z if keepdim else z.map(lambda plane: plane.squeeze(dim))


@rule(aten.logsumexp)
def logsumexp(z: Complex, dims: list[int], keepdim: bool) -> Complex:
    if not z.dim():
        return log(exp(Complex(0, z.im))) + Complex(z.re)
    if any(type(size) is int and not size for size in z.shape):
        return log(exp(z).map(lambda plane: plane.sum(dims, keepdim)))
    peak = z.re.amax(dims, keepdim=True)
    peak = torch.where(peak.isinf(), 0.0, peak)
    total = log(exp(z - peak).map(lambda plane: plane.sum(dims, keepdim=True))) + peak
    return total if keepdim else total.map(lambda plane: plane.squeeze(dims))


@rule(aten.logcumsumexp)
def logcumsumexp(z: Complex, dim: int) -> Complex:
    if not z.dim() or (type(z.shape[dim]) is int and z.shape[dim] < 2):
        return z
    if type(z.shape[dim]) is not int:
        raise CannotLower("it has no real form along a dynamic length")
    total = _scan(z, dim, logaddexp)
    # That is right up to whole turns. PyTorch adds terms one by one, each time continuing the imaginary part
    # of the larger, which is a linear recurrence: im[k] = carries[k] * im[k - 1] + step[k].
    before, term = _span(total, dim, None, -1), _span(z, dim, 1, None)
    carries = before.re > term.re
    large, small = where(carries, before, term), where(carries, term, before)
    turn = torch.where(small.re == -math.inf, 0.0, log1p(exp(small - large)).im)
    first = _span(z, dim, None, 1).im
    carried = torch.cat([torch.zeros_like(first), carries.to(z.dtype)], dim)
    steps = torch.cat([first, torch.where(carries, turn, term.im + turn)], dim)
    recurrence = _scan(Complex(carried, steps), dim, lambda a, b: Complex(a.re * b.re, a.im * b.re + b.im))
    return Complex(total.re, recurrence.im)


@rule(aten.var.correction)
def var(z: Complex, dim: Any, **kwargs: Any) -> Any:
    return aten.var.correction(z.re, dim, **kwargs) + aten.var.correction(z.im, dim, **kwargs)


@rule(aten.std.correction)
def std(z: Complex, dim: Any, **kwargs: Any) -> Any:
    return var(z, dim, **kwargs).sqrt()


@rule(aten.var_mean.correction, aten.std_mean.correction)
def spread_and_mean(z: Complex, dim: Any, *, correction: Any, keepdim: bool) -> tuple[Tensor, Complex]:
    spread = var if current().op is aten.var_mean.correction else std
    return spread(z, dim, correction=correction, keepdim=keepdim), z.map(lambda plane: plane.mean(dim, keepdim))


@rule(aten.linalg_vector_norm)
def vector_norm(z: Complex, order: Any, dim: Any, keepdim: bool, **_: Any) -> Any:
    if order == 2 and z.dim():  # PyTorch squares here too
        return (z.re * z.re + z.im * z.im).sum(dim, keepdim).sqrt()
    return torch.linalg.vector_norm(absolute(z), order, dim, keepdim)


@rule(*aten_ops("norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype"))
def norm(z: Complex, order: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return vector_norm(z, 2 if order is None else order, dim or None, keepdim)


@rule(aten.dist)
def dist(a: Complex, b: Complex, order: Any) -> Any:
    return vector_norm(a - b, order, None, False)


@rule(aten.renorm)
def renorm(z: Complex, order: Any, dim: int, limit: Any) -> Complex:
    sizes = vector_norm(z, order, [axis for axis in range(z.dim()) if axis != dim % z.dim()], True)
    return z * torch.where(sizes > limit, limit / (sizes + 1e-7), 1.0)
