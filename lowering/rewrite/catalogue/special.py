"""The error function and the gamma function, and their kin, to the accuracy of float32."""

from __future__ import annotations

import math

import torch
from torch import Tensor, special

from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue.numerics import choose, fit, float_rule, negate_where, polynomial, scalar
from lowering.rewrite.rules import require


def _quantile_ratio(depth: Tensor) -> Tensor:
    """erfinv(x) / x, where `depth` is -log(1 - x * x)."""
    x = (-(-depth).expm1()).sqrt()
    quantile: Tensor = special.ndtri((-depth).exp() / (2 + 2 * x))
    return -quantile / (math.sqrt(2) * x)


_ERF = fit(lambda square: square.sqrt().erf() / square.sqrt(), 0, 1, 6)
_ERFCX = fit(lambda t: special.erfcx(2 / t - 2) / t, 0, 1, 12)
_CENTRAL_QUANTILE = fit(_quantile_ratio, 0, 5, 10)
_TAIL_QUANTILE = fit(lambda log: _quantile_ratio(log.exp()) / (log / 2).exp(), math.log(5), math.log(104), 9)
_LGAMMA = fit(lambda x: x.lgamma() / ((x - 1) * (x - 2)), 1, 4, 14)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)  # the even numbers, from the second
_SHIFT = 8  # how far a recurrence moves an argument, to where an asymptotic series holds


def _erfcx_of_magnitude(x: Tensor) -> Tensor:
    t = (x.abs() * 0.5 + 1).reciprocal()
    return t * _ERFCX(t)


@float_rule(aten("erf"), is_fitted=True)
def erf(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1, x * _ERF(x * x), negate_where(x > 0, (-x * x).exp() * _erfcx_of_magnitude(x) - 1))


@float_rule(aten("erfc"), is_fitted=True)
def erfc(x: Tensor) -> Tensor:
    tail = (-x * x).exp() * _erfcx_of_magnitude(x)
    return torch.where(x < 0, 2 - tail, tail)


@float_rule(aten("special_erfcx"), is_fitted=True)
def erfcx(x: Tensor) -> Tensor:
    mirrored = _erfcx_of_magnitude(x)
    return torch.where(x < 0, (x * x).exp() * 2 - mirrored, mirrored)


def _invert_erf(x: Tensor, gap: Tensor) -> Tensor:
    """`gap` is 1 - x * x, which the caller can compute without cancellation."""
    depth = -gap.log()
    ratio = torch.where(depth < 5, _CENTRAL_QUANTILE(depth), depth.sqrt() * _TAIL_QUANTILE(depth.log()))
    return x * choose(gap == 0, math.inf, ratio)


@float_rule(aten("erfinv"), is_fitted=True)
def erfinv(x: Tensor) -> Tensor:
    return _invert_erf(x, (1 - x) * (x + 1))


@float_rule(aten("special_ndtri"), is_fitted=True)
def ndtri(p: Tensor) -> Tensor:
    return _invert_erf(p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2)


@float_rule(aten("lgamma"), is_fitted=True)
def lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    log, inverse, is_small = size.log(), size.reciprocal(), size < 1
    near = (size - 1) * torch.where(is_small, size, size - 2) * _LGAMMA(torch.where(is_small, size + 1, size))
    correction = inverse * polynomial(inverse * inverse, [1 / 12, -1 / 360, 1 / 1260])
    stirling = (size - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2 + correction
    positive = torch.where(size < 4, torch.where(is_small, near - log, near), stirling)
    sine = ((x - x.round()) * math.pi).sin().abs()
    reflected = math.log(math.pi) - sine.log() - log - positive
    is_pole = (x <= 0).logical_and(x == x.floor())
    return choose(is_pole, math.inf, torch.where(x < 0, reflected, positive))


@float_rule(aten("digamma"), is_fitted=True)
def digamma(x: Tensor) -> Tensor:
    start = torch.where(x < 0, 1 - x, x)
    inverse = (start + _SHIFT).reciprocal()
    square = inverse * inverse
    total = (start + _SHIFT).log() - inverse * 0.5 - square * polynomial(square, [1 / 12, -1 / 120, 1 / 252])
    for step in reversed(range(_SHIFT)):
        total = total - (start + step if step else start).reciprocal()
    offset = x - x.round()
    return torch.where(x < 0, choose(offset == 0, math.nan, total - math.pi / (offset * math.pi).tan()), total)


def _sum_inverse_powers(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function for q > 0, by the Euler-Maclaurin formula."""
    end = q + _SHIFT
    inverse, rising, tail = end.reciprocal(), s / end, (s - 1).reciprocal() + 0.5 / end
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + rising * inverse * (bernoulli / math.factorial(2 * k))
        rising = rising * (s + 2 * k - 1) * (s + 2 * k) * inverse * inverse
    weight = end.pow(1 - s)
    total = torch.where(weight == 0, weight, weight * tail)
    for step in reversed(range(_SHIFT)):
        total = total + (q + step).pow(-s)
    return total


@float_rule(aten("special_zeta.default"), is_fitted=True)
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Below zero, the sum is split at the pole: what lies on its left is a difference of two sums."""
    is_negative, fraction = q < 0, q - q.floor()
    right = _sum_inverse_powers(s, torch.where(is_negative, fraction, q))
    left = _sum_inverse_powers(s, q.ceil() - q) - _sum_inverse_powers(s, 1 - q)
    left = choose(s == s.floor(), negate_where((s * 0.5).floor() * 2 < s, left), math.nan)
    is_pole = (q <= 0).logical_and(q == q.floor()).logical_or(s == 1)
    return choose(s < 1, math.nan, choose(is_pole, math.inf, torch.where(is_negative, right + left, right)))


@float_rule(aten("polygamma"), is_fitted=True)
def polygamma(n: int, x: Tensor) -> Tensor:
    require(n < 30, "its factorial overflows")
    result: Tensor = special.zeta(scalar(n + 1, x), x) * ((-1.0) ** (n + 1) * math.factorial(n)) if n else x.digamma()
    return result
