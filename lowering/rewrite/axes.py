"""Work along one axis of a tensor, within four axes: what the rules for windows, pooling and resizing are made of.

A table of *places* has the shape (taps, outputs), and says which elements of the axis each output reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowering.bridge.recorder import constant, is_certain

_FEW_TAPS = 4  # up to here, elementwise ops on slices: delegates take those, and often no reduction


class Window(NamedTuple):
    """How a kernel slides along one axis."""

    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def count_in(self, length: int) -> int:
        return (length + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.stride + 1


def windows_of(rank: int, *settings: Sequence[int]) -> list[Window]:
    """From an op's lists, in the order of `Window`'s fields. A list of one stands for every axis."""
    return [Window(*(setting[axis % len(setting)] for setting in settings)) for axis in range(rank)]


def table(make: Callable[..., Tensor], *args: Any, like: Tensor) -> Tensor:
    """`make(*args)`: a weight if the arguments are static, and else computed by the program."""
    numbers = (number for arg in args for number in (arg if isinstance(arg, tuple) else (arg,)))
    if any(isinstance(number, torch.SymInt) for number in numbers):
        return make(*args).to(like.device)
    return constant(make.__name__.lstrip("_"), make, *args, device=like.device)


def widen(x: Tensor) -> Tensor:
    """PyTorch's kernels compute in float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def counting_dtype(most: int) -> torch.dtype:
    """A dtype that holds whole numbers up to `most`. Back ends have more kernels for floats."""
    return torch.float32 if is_certain(most <= 2**24) else torch.int64


def frames_of(x: Tensor, size: int, hop: int) -> Tensor:
    """From (..., time) to (..., count, size). Where the length is static, runs of samples are gathered at once."""
    count = 1 + (x.shape[-1] - size) // hop
    run = math.gcd(size, hop) if isinstance(count, int) else 1
    starts = torch.arange(count, device=x.device).unsqueeze(1) * (hop // run)
    places = (starts + torch.arange(size // run, device=x.device)).reshape(-1)
    if run > 1:
        used = (count - 1) * hop + size
        runs = (x if is_certain(x.shape[-1] == used) else x[..., :used]).unflatten(-1, (-1, run))
    return (runs if run > 1 else x).index_select(x.dim() - 1, places).reshape(*x.shape[:-1], count, size)


def around(x: Tensor, dim: int) -> Tensor:
    """As (the axes before, this axis, the axes after)."""
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


def along(x: Tensor, dim: int, outputs: Tensor) -> Tensor:
    """Undo `around`, for a result whose last two axes are the new axis and those after."""
    return outputs.reshape(*x.shape[:dim], outputs.shape[-2], *x.shape[dim + 1 :])


def gather_taps(x: Tensor, dim: int, places: Tensor, filler: float | None = None) -> Tensor:
    """As (before, taps, outputs, after). With a filler, the place just past the axis holds it."""
    rows = around(x, dim) if filler is None else pad(around(x, dim), (0, 0, 0, 1), value=filler)
    return rows.index_select(1, places.reshape(-1)).reshape(rows.shape[0], *places.shape, rows.shape[2])


def sum_taps(taps: Tensor) -> Tensor:
    """Over the second axis, which stays."""
    if is_certain(taps.shape[1] == 1):
        return taps
    if isinstance(taps.shape[1], int) and taps.shape[1] <= _FEW_TAPS:
        return reduce(torch.add, (taps[:, tap : tap + 1] for tap in range(taps.shape[1])))
    return taps.sum(1, keepdim=True)


def sliding_places(length: int, count: int, window: Window) -> Tensor:
    """A tap in the padding has the place `length`."""
    starts = torch.arange(count) * window.stride - window.padding
    places = torch.arange(window.size).unsqueeze(1) * window.dilation + starts
    return torch.where((places >= 0).logical_and(places < length), places, length)


def _covering_places(length: int, count: int, window: Window) -> Tensor:
    """For each element, the taps that `sliding_places` puts on it, numbered as in that table; else one past them."""
    size, stride, padding, dilation = window
    position = torch.arange(length) + padding
    if dilation == 1:
        tap = torch.arange(0, size, stride).unsqueeze(1) + position % stride
    else:
        tap = torch.arange(size).unsqueeze(1)
    start = position - tap * dilation
    is_inside = (start >= 0).logical_and(start < count * stride).logical_and(tap < size)
    return torch.where(is_inside.logical_and(start % stride == 0), tap * count + start // stride, size * count)


def _is_tiling(window: Window) -> bool:
    return is_certain(window.size == window.stride) and is_certain(window.padding == 0) and window.dilation == 1


def patches_of(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """From (planes, *lengths) to (planes * taps, positions), with both in row-major order. The padding is zeros."""
    planes, *lengths = x.shape
    done = 1
    for axis, (length, window) in enumerate(zip(lengths, windows, strict=True)):
        count, rest = window.count_in(length), math.prod(lengths[axis + 1 :])
        x = x.reshape(planes * done, length, rest)
        if _is_tiling(window):
            x = x if is_certain(count * window.size == length) else x[:, : count * window.size]
            x = x.reshape(planes, done * count, window.size, rest)
        else:
            places = table(sliding_places, length, count, window, like=x)
            x = gather_taps(x, 1, places, None if is_certain(window.padding == 0) else 0)
            x = x.reshape(planes, done, window.size, count * rest)
        x, planes, done = x.transpose(1, 2), planes * window.size, done * count
    return x.reshape(planes, done)


def add_patches(x: Tensor, windows: Sequence[Window], counts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """The transpose of `patches_of`: from (planes * taps, positions) to (planes, elements), adding what overlaps."""
    planes, done = x.shape[0], 1
    for axis, window in reversed(list(enumerate(windows))):
        count, length, rest = counts[axis], lengths[axis], math.prod(counts[:axis])
        planes //= window.size
        if _is_tiling(window) and is_certain(count * window.size == length):
            x = x.reshape(planes, window.size, rest * count, done).transpose(1, 2)
        else:
            x = x.reshape(planes, window.size, rest, count * done).transpose(1, 2)
            x = x.reshape(planes * rest, window.size * count, done)
            x = sum_taps(gather_taps(x, 1, table(_covering_places, length, count, window, like=x), 0))
        done = done * length
    return x.reshape(planes, done)
