"""`grid_sample` as one gather of whole pixels, and `affine_grid`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowering.rewrite.axes import counting_dtype, sum_taps, table, widen
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.resizing import cubic

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, aten._grid_sampler_2d_cpu_fallback.default)
def gather_pixels(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    batch, channels, *lengths = x.shape
    area, points = math.prod(lengths), math.prod(grid.shape[1:-1])
    pixels = widen(x).reshape(batch, channels, area).transpose(1, 2).reshape(batch * area, channels)
    coordinates = widen(grid).reshape(batch, points, len(lengths)).transpose(1, 2)
    dtype = counting_dtype(batch * area)

    # Each has the shape (batch, taps, points), and takes in one axis after another.
    rows = torch.arange(batch, device=x.device).to(dtype).reshape(batch, 1, 1)
    weights = insides = None
    for axis, length in enumerate(lengths):
        at = len(lengths) - 1 - axis
        size = length if isinstance(length, int) else torch.full((1,), length, dtype=pixels.dtype, device=x.device)
        places, weight = _taps(coordinates[:, at : at + 1], size, mode, padding, align_corners)
        inside = (places >= 0).logical_and(places < size)  # not so for a NaN
        rows = _pair_taps(torch.add, rows * length, torch.where(inside, places, 0).to(dtype))
        weights, insides = _pair_taps(torch.mul, weights, weight), _pair_taps(torch.logical_and, insides, inside)

    assert weights is not None and insides is not None
    if padding == _ZEROS:
        pixels, rows = pad(pixels, (0, 0, 0, 1)), torch.where(insides, rows, batch * area)
    taps = pixels.index_select(0, rows.long().reshape(-1)).reshape(*rows.shape, channels)
    sampled = taps if mode == _NEAREST else sum_taps(taps * weights.unsqueeze(-1))
    return sampled.reshape(batch, points, channels).transpose(1, 2).reshape(batch, channels, *grid.shape[1:-1])


def _pair_taps(combine: Any, outer: Tensor | None, inner: Tensor) -> Tensor:
    if outer is None:
        return inner
    pairs: Tensor = combine(outer.unsqueeze(2), inner.unsqueeze(1))
    return pairs.flatten(1, 2)


def _taps(coordinate: Tensor, size: Any, mode: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Places and weights along one axis, from coordinates between -1 and 1."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode == _CUBIC:
        places = position.floor() + torch.arange(-1, 3, device=position.device).to(position.dtype).unsqueeze(1)
        return _bring_inside(places, size, padding, align_corners), cubic(places - position, -0.75)
    position = _bring_inside(position, size, padding, align_corners)
    if mode == _NEAREST:
        return position.round(), torch.ones_like(position)
    left = position.floor()
    right = left + 1 if padding == _ZEROS else (left + 1).clamp(max=size - 1)
    return torch.cat([left, right], 1), torch.cat([1 - (position - left), position - left], 1)


def _bring_inside(position: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION and (isinstance(size, Tensor) or size > 1):
        margin, period = (0.0, 2 * (size - 1)) if align_corners else (0.5, 2 * size)
        period = period.clamp(min=1) if isinstance(period, Tensor) else period
        distance = (position + margin).abs()
        phase = distance - (distance / period).floor() * period
        position = torch.minimum(phase, period - phase) - margin
    return position.clamp(min=0).clamp(max=size - 1)


@rule(aten.affine_grid_generator.default)
def add_scaled_axes(theta: Tensor, shape: Sequence[int], align_corners: bool) -> Tensor:
    theta, rank = widen(theta), len(shape) - 2
    columns = [theta[..., at].reshape(shape[0], *[1] * rank, rank) for at in range(rank + 1)]
    grid = columns[-1]
    for at, length in enumerate(reversed(shape[2:])):
        steps = table(_coordinates, length, align_corners, theta.dtype, like=theta)
        grid = grid + steps.reshape(length, *[1] * (at + 1)) * columns[at]
    return grid


def _coordinates(length: int, align_corners: bool, dtype: torch.dtype) -> Tensor:
    span = torch.full((1,), length - 1 if align_corners else length, dtype=dtype).clamp(min=1)
    return (2 * torch.arange(length) + (1 - length)).to(dtype) / span
