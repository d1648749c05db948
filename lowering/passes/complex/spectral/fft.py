"""Rules for `torch.fft`, and for the three ops that it decomposes to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowering.passes.complex.number import Complex
from lowering.passes.complex.spectral.transform import (
    FORWARD,
    INVERSE,
    Transform,
    check_lengths,
    from_half_spectrum,
    transform,
)
from lowering.passes.complex.table import rule

aten = torch.ops.aten
Axes = Sequence[tuple[int, Any]]  # each dim with the length of its transform


def _along(z: Complex, dim: int, function: Callable[..., Any], *args: Any) -> Complex:
    """Apply a function of the last axis to another."""
    dim, last = dim % z.dim(), z.dim() - 1

    def swapped(value: Complex) -> Complex:
        if dim == last:
            return value
        if value.stored is not None:
            return Complex.of_pairs(value.stored.transpose(dim, last), value.is_conj)
        return value.map(lambda plane: plane.transpose(dim, last))

    return swapped(Complex.of(function(swapped(z), *args)))


def _transform_axis(z: Complex, dim: int, how: Transform) -> Complex:
    if z.is_real and how.sign == INVERSE:  # as in PyTorch, down to the sign of a zero; and the tables are shared
        return _along(z, dim, transform, how._replace(sign=FORWARD)).conj()
    return _along(z, dim, transform, how)


def whole(z: Complex, axes: Axes, sign: int, power: float) -> Complex:
    check_lengths(*(n for _, n in axes))
    for dim, n in reversed(axes):
        z = _transform_axis(z, dim, Transform(n, sign, power, n))
    return z


def to_half(z: Complex, axes: Axes, sign: int, power: float) -> Complex:
    check_lengths(*(n for _, n in axes))
    dim, n = axes[-1]
    return whole(_transform_axis(z, dim, Transform(n, sign, power, n // 2 + 1)), axes[:-1], sign, power)


def from_half(z: Complex, axes: Axes, sign: int, power: float) -> Complex:
    check_lengths(*(n for _, n in axes))
    dim, n = axes[-1]
    return _along(whole(z, axes[:-1], sign, power), dim, from_half_spectrum, n, sign, power)


def _resolve_axes(z: Complex, lengths: Sequence[Any] | None, dims: Sequence[int] | None, is_half: bool) -> Axes:
    if dims is None:
        dims = range(0 if lengths is None else z.dim() - len(lengths), z.dim())
    natural = [z.shape[dim] for dim in dims]
    if is_half:
        natural[-1] = 2 * (natural[-1] - 1)
    given = [None if isinstance(n, int) and n == -1 else n for n in lengths or [None] * len(dims)]
    return [(dim, own if n is None else n) for dim, own, n in zip(dims, natural, given, strict=True)]


def _register(name: str, compute: Callable[[Complex, Axes, int, float], Complex], sign: int) -> None:
    @rule(f"aten.fft_{name}2", f"aten.fft_{name}n", always=True)
    def over_dims(z: Complex, lengths: Sequence[Any] | None, dims: Sequence[int] | None, norm: str | None) -> Complex:
        power = 0.5 if norm == "ortho" else int((norm == "forward") == (sign == FORWARD))
        return compute(z, _resolve_axes(z, lengths, dims, compute is from_half), sign, power)

    @rule(f"aten.fft_{name}", always=True)
    def over_one_dim(z: Complex, n: Any, dim: int, norm: str | None) -> Complex:
        return over_dims(z, [n], [dim], norm)


_register("fft", whole, FORWARD)
_register("ifft", whole, INVERSE)
_register("rfft", to_half, FORWARD)
_register("ihfft", to_half, INVERSE)
_register("hfft", from_half, FORWARD)
_register("irfft", from_half, INVERSE)


# Their `normalization` is twice the power of n that divides the result.
@rule(aten._fft_c2c)
def complex_to_complex(z: Complex, dims: list[int], normalization: int, forward: bool) -> Complex:
    return whole(z, _resolve_axes(z, None, dims, False), FORWARD if forward else INVERSE, normalization / 2)


@rule(aten._fft_r2c)
def real_to_complex(z: Complex, dims: list[int], normalization: int, onesided: bool) -> Complex:
    return (to_half if onesided else whole)(z, _resolve_axes(z, None, dims, False), FORWARD, normalization / 2)


@rule(aten._fft_c2r)
def complex_to_real(z: Complex, dims: list[int], normalization: int, n: Any) -> Complex:
    return from_half(z, [*_resolve_axes(z, None, dims[:-1], False), (dims[-1], n)], INVERSE, normalization / 2)
