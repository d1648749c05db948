"""Bessel functions of orders 0 and 1, to the accuracy of float32.

Near zero each is a polynomial in x * x, once its logarithm and pole are taken out. Far from it, each is a polynomial
in 1 / x, once its growth or its waves are.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, special

from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue.numerics import choose, fit, float_rule, negate_where

Function = Callable[[Tensor], Tensor]


def _fit_near(function: Function, order: int, end: float) -> Function:
    """For a function that is even for order 0, and odd for order 1."""
    even = fit(lambda square: function(square.sqrt()) / square.sqrt() ** order, 0, end * end, 8)
    return lambda x: x * even(x * x) if order else even(x * x)


def _fit_far(function: Function, start: float) -> Function:
    """For a function that falls as 1 / sqrt(x)."""
    level = fit(lambda inverse: function(1 / inverse) / inverse.sqrt(), 0, 1 / start, 11)
    return lambda x: level(x.reciprocal()) / x.sqrt()


def _declare_modified(order: int, names: str) -> None:
    i, scaled_i = getattr(special, f"i{order}"), getattr(special, f"i{order}e")
    k, scaled_k = (getattr(special, f"{form}modified_bessel_k{order}") for form in ("", "scaled_"))

    def singular_part(x: Tensor, growing: Tensor) -> Tensor:
        return x.log() * growing + x.reciprocal() if order else -x.log() * growing

    near_i, far_i = _fit_near(i, order, 4), _fit_far(scaled_i, 4)
    regular_k, far_k = _fit_near(lambda x: k(x) - singular_part(x, i(x)), order, 1), _fit_far(scaled_k, 1)

    def scaled_far_i(x: Tensor) -> Tensor:
        return negate_where(x < 0, far_i(x.abs())) if order else far_i(x.abs())

    def near_k(x: Tensor) -> Tensor:
        return choose(x == 0, math.inf, regular_k(x) + singular_part(x, near_i(x)))

    @float_rule(aten(f"{names} special_modified_bessel_i{order}"), is_fitted=True)
    def bessel_i(x: Tensor) -> Tensor:
        return torch.where(x.abs() < 4, near_i(x), scaled_far_i(x) * x.abs().exp())

    @float_rule(aten(f"special_i{order}e"), is_fitted=True)
    def scaled_bessel_i(x: Tensor) -> Tensor:
        return torch.where(x.abs() < 4, near_i(x) / x.abs().exp(), scaled_far_i(x))

    @float_rule(aten(f"special_modified_bessel_k{order}"), is_fitted=True)
    def bessel_k(x: Tensor) -> Tensor:
        return torch.where(x < 1, near_k(x), far_k(x) * (-x).exp())

    @float_rule(aten(f"special_scaled_modified_bessel_k{order}"), is_fitted=True)
    def scaled_bessel_k(x: Tensor) -> Tensor:
        return torch.where(x < 1, near_k(x) * x.exp(), far_k(x))


def _declare_ordinary(order: int) -> None:
    j, y = getattr(special, f"bessel_j{order}"), getattr(special, f"bessel_y{order}")

    def singular_part(x: Tensor, first_kind: Tensor) -> Tensor:
        return (x.log() * first_kind - x.reciprocal() if order else x.log() * first_kind) * (2 / math.pi)

    near_j, regular_y = _fit_near(j, order, 5), _fit_near(lambda x: y(x) - singular_part(x, j(x)), order, 5)
    in_phase = _fit_far(lambda x: j(x) * x.cos() + y(x) * x.sin(), 5)
    out_of_phase = _fit_far(lambda x: j(x) * x.sin() - y(x) * x.cos(), 5)

    @float_rule(aten(f"special_bessel_j{order}"), is_fitted=True)
    def bessel_j(x: Tensor) -> Tensor:
        size = x.abs()
        far = in_phase(size) * size.cos() + out_of_phase(size) * size.sin()
        return torch.where(size < 5, near_j(x), negate_where(x < 0, far) if order else far)

    @float_rule(aten(f"special_bessel_y{order}"), is_fitted=True)
    def bessel_y(x: Tensor) -> Tensor:
        near = choose(x == 0, -math.inf, regular_y(x) + singular_part(x, near_j(x)))
        return torch.where(x < 5, near, in_phase(x) * x.sin() - out_of_phase(x) * x.cos())


_declare_modified(0, "i0")
_declare_modified(1, "special_i1")
_declare_ordinary(0)
_declare_ordinary(1)


@float_rule(aten("special_spherical_bessel_j0"))
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return choose(x == 0, 1.0, choose(x.abs() == math.inf, 0.0, x.sin() / x))
