"""Resizing, one axis at a time: each output is a weighted sum of a few gathered taps.

A dense matrix of weights would spread one NaN or infinity over the whole image. Positions are rounded as in
PyTorch's CPU kernels, since that decides which neighbour is the nearest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.axes import along, gather_taps, sum_taps, table, widen
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

aten = torch.ops.aten
Sizes = Sequence[int]

_SMALL_IMAGE = 128  # up to this height plus width, PyTorch has another kernel for nearest neighbours


class Axis(NamedTuple):
    length: int
    size: int  # of the result
    factor: float | None
    align_corners: bool
    dtype: torch.dtype

    def step(self) -> Tensor:
        """The distance between two outputs, in inputs."""
        if self.factor and not self.align_corners:
            return self.number(1 / self.factor)
        if not self.align_corners:
            return self.number(self.length) / self.number(self.size)
        gaps = self.number(self.size - 1)
        return self.number(self.length - 1) / gaps.clamp(min=1) * gaps.clamp(max=1)

    def number(self, value: float) -> Tensor:
        return torch.full((1,), value, dtype=self.dtype)

    def outputs(self) -> Tensor:
        return torch.arange(self.size).to(self.dtype)

    def centres(self) -> Tensor:
        return self.step() * self.outputs() if self.align_corners else self.step() * (self.outputs() + 0.5) - 0.5

    def unless_same_size(self, positions: Tensor) -> Tensor:
        """Most kernels copy an axis that keeps its size, whatever the factor."""
        return torch.where(self.number(self.length) == self.number(self.size), self.outputs(), positions)


def _axes_of(x: Tensor, shape: Sizes, align_corners: bool, scales: Sequence[Any]) -> dict[int, Axis]:
    """`scales` are the last arguments of the op: a list or None in `.vec`, and else one for each axis."""
    factors = scales[0] if isinstance(scales[0], list | tuple) else scales
    factors = [factors[axis % len(factors)] for axis in range(x.dim() - 2)]
    require(not any(isinstance(factor, torch.SymFloat) for factor in factors), "its scale factor is dynamic")
    dtype = torch.promote_types(x.dtype, torch.float32)
    axes = {dim: Axis(x.shape[dim], shape[dim], factors[dim - 2], align_corners, dtype) for dim in range(2, x.dim())}
    # The last axis is the slowest to gather from, so it is done when the tensor is smallest.
    grows = is_certain(shape[-1] >= x.shape[-1])
    return dict(reversed(axes.items())) if grows else axes


def _ops(*names: str) -> list[str]:
    return [f"aten.{name}.{overload}" for name in names for overload in ("default", "vec")]


@rule(aten.upsample_nearest2d.default)
def nearest_by_size(x: Tensor, size: Sizes, *factors: float | None) -> Any:
    return aten.upsample_nearest2d.vec(x, *_size_or_factors(x, size, factors))


@rule(aten.upsample_bilinear2d.default)
def bilinear_by_size(x: Tensor, size: Sizes, align_corners: bool, *factors: float | None) -> Any:
    given_size, given_factors = _size_or_factors(x, size, factors)
    return aten.upsample_bilinear2d.vec(x, given_size, align_corners, given_factors)


def _size_or_factors(x: Tensor, size: Sizes, factors: Sequence[float | None]) -> tuple[Sizes | None, Any]:
    if not any(factors):
        return size, None
    axes = zip(x.shape[2:], size, factors, strict=True)
    fits = (factor and is_certain(count == torch.sym_int(length * factor)) for length, count, factor in axes)
    require(all(fits), "its size does not follow from its factors")
    return None, factors


@rule(*_ops("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"))
def gather_nearest(x: Tensor, _: Any, *scales: Any, result_shape: Sizes) -> Tensor:
    is_small = x.dim() == 4 and is_certain(sum(result_shape[2:]) <= _SMALL_IMAGE)
    for dim, axis in _axes_of(x, result_shape, False, scales).items():
        is_plain = is_small and axis.size in (axis.length, 2 * axis.length)
        x = _pick(x, dim, axis._replace(factor=None) if is_plain else axis, 0.0)
    return x


@rule(*_ops("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"))
def gather_nearest_to_centres(x: Tensor, _: Any, *scales: Any, result_shape: Sizes) -> Tensor:
    for dim, axis in _axes_of(x, result_shape, False, scales).items():
        x = _pick(x, dim, axis, 0.5)
    return x


def _pick(x: Tensor, dim: int, axis: Axis, shift: float) -> Tensor:
    return x if _is_kept(axis) else along(x, dim, gather_taps(x, dim, table(_nearest_places, axis, shift, like=x)))


def _is_kept(axis: Axis) -> bool:
    return is_certain(axis.length == axis.size) and axis.factor in (None, 1)


def _nearest_places(axis: Axis, shift: float) -> Tensor:
    positions = ((axis.outputs() + shift) * axis.step()).float().floor()
    return positions.clamp(max=axis.length - 1).long().unsqueeze(0)


Taps = Callable[[Axis], tuple[Tensor, Tensor]]  # places and weights


def _interpolate(x: Tensor, axes: dict[int, Axis], taps: Taps, filler: float | None = None) -> Tensor:
    require(x.is_floating_point(), "it rounds to integers between the axes")
    x = widen(x)
    for dim, axis in axes.items():
        if not _is_kept(axis):
            gathered = gather_taps(x, dim, table(_places, taps, axis, like=x), filler)
            x = along(x, dim, sum_taps(gathered * table(_weights, taps, axis, like=x)))
    return x


def _places(taps: Taps, axis: Axis) -> Tensor:
    return taps(axis)[0].long()


def _weights(taps: Taps, axis: Axis) -> Tensor:
    return taps(axis)[1].unsqueeze(-1)


@rule(*_ops("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"))
def blend_two_taps(x: Tensor, _: Any, align_corners: bool, *scales: Any, result_shape: Sizes) -> Tensor:
    return _interpolate(x, _axes_of(x, result_shape, align_corners, scales), _linear_taps)


def _linear_taps(axis: Axis) -> tuple[Tensor, Tensor]:
    centres = axis.unless_same_size(axis.centres().clamp(min=0))
    left = centres.floor().clamp(max=axis.length - 1)
    share = (centres - left).clamp(max=1)
    return torch.stack([left, (left + 1).clamp(max=axis.length - 1)]), torch.stack([1 - share, share])


@rule(*_ops("upsample_bicubic2d"))
def blend_four_taps(x: Tensor, _: Any, align_corners: bool, *scales: Any, result_shape: Sizes) -> Tensor:
    return _interpolate(x, _axes_of(x, result_shape, align_corners, scales), _cubic_taps)


def _cubic_taps(axis: Axis) -> tuple[Tensor, Tensor]:
    centres = axis.centres()
    places = centres.floor() + torch.arange(-1, 3).to(axis.dtype).unsqueeze(1)
    return places.clamp(min=0).clamp(max=axis.length - 1), cubic(places - centres, -0.75)


def cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' kernel, which has this slope at a distance of 1."""
    d = distance.abs().clamp(max=2)
    return torch.where(d < 1, ((slope + 2) * d - (slope + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * slope)


@rule(*_ops("_upsample_bilinear2d_aa"))
def filter_by_triangle(x: Tensor, _: Any, align_corners: bool, *scales: Any, result_shape: Sizes) -> Tensor:
    return _filter(x, _axes_of(x, result_shape, align_corners, scales), _triangle_taps)


@rule(*_ops("_upsample_bicubic2d_aa"))
def filter_by_cubic(x: Tensor, _: Any, align_corners: bool, *scales: Any, result_shape: Sizes) -> Tensor:
    return _filter(x, _axes_of(x, result_shape, align_corners, scales), _wide_cubic_taps)


@rule(*_ops("_upsample_lanczos2d_aa"))
def filter_by_lanczos(x: Tensor, _: Any, align_corners: bool, *scales: Any, result_shape: Sizes) -> Tensor:
    return _filter(x, _axes_of(x, result_shape, align_corners, scales), _lanczos_taps)


def _filter(x: Tensor, axes: dict[int, Axis], taps: Taps) -> Tensor:
    is_column = is_certain(axes[3].size == 1) and not is_certain(axes[2].size == 1) and not _is_kept(axes[2])
    require(not is_column, "PyTorch's kernel does not filter a result of one column as it does others")
    return _interpolate(x, axes, taps, 0)


def _triangle_taps(axis: Axis) -> tuple[Tensor, Tensor]:
    return _antialiased_taps(axis, 1, lambda d: (1 - d.abs()).clamp(min=0))


def _wide_cubic_taps(axis: Axis) -> tuple[Tensor, Tensor]:
    return _antialiased_taps(axis, 2, lambda d: cubic(d, -0.5))


def _lanczos_taps(axis: Axis) -> tuple[Tensor, Tensor]:
    return _antialiased_taps(axis, 3, lambda d: torch.where(d.abs() < 3, d.sinc() * (d / 3).sinc(), 0))


def _antialiased_taps(axis: Axis, radius: int, kernel: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The kernel is stretched by the step, cut off at the edges, and scaled to a sum of 1."""
    step = torch.where(axis.number(axis.length) == axis.number(axis.size), axis.number(1), axis.step())
    centres, stretch = step * (axis.outputs() + 0.5), step.clamp(min=1)
    first = (centres - radius * stretch + 0.5).floor().clamp(min=0)
    end = (centres + radius * stretch + 0.5).floor().clamp(max=axis.length)
    places = first + torch.arange(_widest(axis, radius)).to(axis.dtype).unsqueeze(1)
    weights = kernel((places - centres + 0.5) / stretch) * (places < end).to(axis.dtype)
    total = weights.sum(0, keepdim=True)
    return torch.where(places < end, places, axis.number(axis.length)), weights / torch.where(total == 0, 1, total)


def _widest(axis: Axis, radius: int) -> int:
    if axis.factor and not axis.align_corners:
        return math.ceil(2 * radius * max(1 / axis.factor, 1)) + 1
    gaps = torch.sym_max(axis.size - 1, 1) if axis.align_corners else axis.size
    return torch.sym_max(2 * radius * axis.length // gaps, 2 * radius) + 2  # type: ignore[no-any-return]
