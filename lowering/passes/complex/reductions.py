"""Rules for reductions and scans that are not linear, and for norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowering.ir.ops import families
from lowering.passes.complex.elementwise import absolute
from lowering.passes.complex.linear import each_part
from lowering.passes.complex.number import Complex, where
from lowering.passes.complex.table import current, rule
from lowering.passes.complex.transcendental import exp, log, log1p, logaddexp
from lowering.rewrite.doubling import scan_by_doubling

aten = torch.ops.aten
Combine = Callable[[Complex, Complex], Complex]


def _span(z: Complex, dim: int, start: int | None, stop: int | None) -> Complex:
    return z.map(lambda plane: aten.slice(plane, dim, start, stop))


def _scan(z: Complex, dim: int, combine: Combine) -> Complex:
    return scan_by_doubling(z, dim, z.shape[dim], combine, _span, partial(each_part, torch.cat))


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


def _log_running_sum(z: Complex, dim: int) -> Complex:
    """For a length of any size. The real op sums only positive terms, so each part is the difference of two sums."""
    bound = z.re.logcumsumexp(dim)
    bound = torch.where(bound.isinf(), 0.0, bound)

    def positive(factors: Tensor) -> Tensor:
        total: Tensor = ((z.re + factors.relu().log()).logcumsumexp(dim) - bound).exp()
        return total

    return log(Complex(z.im.cos(), z.im.sin()).map(lambda plane: positive(plane) - positive(-plane))) + bound


def _restarted_sum(steps: Tensor, carries: Tensor, dim: int) -> Tensor:
    """A running sum that starts anew wherever `carries` is 0."""
    if type(steps.shape[dim]) is int:
        pairs = _scan(Complex(carries, steps), dim, lambda a, b: Complex(a.re * b.re, a.im * b.re + b.im))
        total: Tensor = pairs.im
        return total
    places = torch.ones_like(steps, dtype=torch.int64).cumsum(dim) - 1
    starts = torch.where(carries == 0, places, 0).cummax(dim).values
    total = steps.cumsum(dim)
    return total - (total - steps).gather(dim, starts)


@rule(aten.logcumsumexp)
def logcumsumexp(z: Complex, dim: int) -> Complex:
    if not z.dim() or (type(z.shape[dim]) is int and z.shape[dim] < 2):
        return z
    total = _scan(z, dim, logaddexp) if type(z.shape[dim]) is int else _log_running_sum(z, dim)
    # That is right up to whole turns. PyTorch adds terms one by one, each time continuing the imaginary part
    # of the larger, which is a linear recurrence: im[k] = carries[k] * im[k - 1] + step[k].
    first = torch.ones_like(z.re, dtype=torch.int64).cumsum(dim) == 1
    before = total.map(lambda plane: plane.roll(1, dim))
    carries = (before.re > z.re) & ~first
    large, small = where(carries, before, z), where(carries, z, before)
    turn = torch.where(first | (small.re == -math.inf), 0.0, log1p(exp(small - large)).im)
    continued = _restarted_sum(torch.where(carries, turn, z.im + turn), carries.to(z.dtype), dim)
    return Complex(total.re, total.im + math.tau * ((continued - total.im) / math.tau).round())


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


@rule(families.aten("norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype"))
def norm(z: Complex, order: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return vector_norm(z, 2 if order is None else order, dim or None, keepdim)


@rule(aten.dist)
def dist(a: Complex, b: Complex, order: Any) -> Any:
    return vector_norm(a - b, order, None, False)


@rule(aten.renorm)
def renorm(z: Complex, order: Any, dim: int, limit: Any) -> Complex:
    sizes = vector_norm(z, order, [axis for axis in range(z.dim()) if axis != dim % z.dim()], True)
    return z * torch.where(sizes > limit, limit / (sizes + 1e-7), 1.0)
