"""Pooling: by the 2-D op where a target has it, and else one axis at a time, by gathering each window's taps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lowering.bridge.recorder import is_certain
from lowering.rewrite.axes import (
    Window,
    along,
    counting_dtype,
    gather_taps,
    sliding_places,
    sum_taps,
    table,
    widen,
    windows_of,
)
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import F, require

aten = torch.ops.aten
Sizes = Sequence[int]
Places = dict[int, Tensor]  # by axis, the last first


def _of_each_rank(name: str) -> Callable[[F], F]:
    """Declare a rule for the 1-D to 3-D ops of this name. After the operand, it takes the pooled sizes."""

    def declare(function: F) -> F:
        for rank in (1, 2, 3):

            def call(*args: Any, result_shape: Sizes, rank: int = rank) -> Any:
                return function(args[0], result_shape[-rank:], *args[1:])

            call.__name__ = function.__name__
            rule(f"aten.{name.format(rank)}.default")(call)
        return function

    return declare


def _pool_as_images(x: Tensor, counts: Sizes, windows: list[Window], pool: Callable[..., Tensor]) -> Tensor:
    """`pool` takes a batch of images and the lists of a 2-D op. A volume is pooled by planes, and then in depth."""
    lead, lengths, still = x.shape[: -len(counts)], x.shape[-len(counts) :], Window(1, 1)
    batch = lead if len(lead) == 2 else (1, *lead)
    if len(counts) == 3:
        x = pool(x.reshape(math.prod(lead), *lengths), *zip(*windows[1:], strict=True))
        lengths, windows = torch.Size([lengths[0], counts[1] * counts[2]]), [windows[0], still]
    elif len(counts) == 1:
        lengths, windows = torch.Size([1, *lengths]), [still, *windows]
    return pool(x.reshape(*batch, *lengths), *zip(*windows, strict=True)).reshape(*lead, *counts)


@_of_each_rank("avg_pool{}d")
def average_as_images(
    x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, ceil: bool, with_padding: bool, *rest: Any
) -> Tensor:
    require(not any(rest), "it has a divisor of its own")

    def pool(images: Tensor, size: Any, step: Any, margin: Any, _: Any) -> Tensor:
        return functional.avg_pool2d(images, size, step, margin, ceil, with_padding)

    require(x.is_floating_point(), "it averages integers")
    return _pool_as_images(x, counts, windows_of(len(counts), kernel, stride or kernel, padding), pool)


@_of_each_rank("avg_pool{}d")
def average_taps(
    x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, ceil: bool, with_padding: bool, *rest: Any
) -> Tensor:
    require(x.is_floating_point(), "it averages integers")
    x, divisor = widen(x), rest[0] if rest else None
    windows = windows_of(len(counts), kernel, stride or kernel, padding)
    for dim, count, window in zip(range(x.dim() - len(counts), x.dim()), counts, windows, strict=True):
        sums = sum_taps(gather_taps(x, dim, table(sliding_places, x.shape[dim], count, window, like=x), 0))
        if not divisor:
            sums = sums / table(_window_sizes, x.shape[dim], count, window, with_padding, x.dtype, like=x)
        x = along(x, dim, sums)
    return x / divisor if divisor else x


def _window_sizes(length: int, count: int, window: Window, with_padding: bool, dtype: torch.dtype) -> Tensor:
    starts = torch.arange(count).to(dtype).unsqueeze(1) * window.stride - window.padding
    margin = window.padding if with_padding else 0
    return (starts + window.size).clamp(max=length + margin) - starts.clamp(min=-margin)


@_of_each_rank("max_pool{}d")
def max_as_images(
    x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> Tensor:
    windows = windows_of(len(counts), kernel, stride or kernel, padding, dilation)
    return _pool_as_images(x, counts, windows, partial(torch.max_pool2d, ceil_mode=ceil))


@rule(aten.max_pool2d.default)
def max_without_its_indices(x: Tensor, *settings: Any) -> Any:
    return aten.max_pool2d_with_indices(x, *settings)[0]


@_of_each_rank("max_pool{}d")
def max_of_taps(x: Tensor, counts: Sizes, *settings: Any) -> Tensor:
    return _largest(x, _sliding(x, counts, *settings))


@_of_each_rank("max_pool{}d_with_indices")
def max_of_taps_with_indices(x: Tensor, counts: Sizes, *settings: Any) -> tuple[Tensor, Tensor]:
    return _largest_with_indices(x, _sliding(x, counts, *settings))


def _sliding(
    x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _: bool
) -> Places:
    windows = windows_of(len(counts), kernel, stride or kernel, padding, dilation)
    axes = range(-1, -len(counts) - 1, -1)
    return {x.dim() + axis: table(sliding_places, x.shape[axis], counts[axis], windows[axis], like=x) for axis in axes}


def _lowest(x: Tensor) -> float:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def _largest(x: Tensor, places: Places) -> Tensor:
    for dim, taps in places.items():
        x = along(x, dim, gather_taps(x, dim, taps, _lowest(x)).amax(1, keepdim=True))
    return x


def _largest_with_indices(x: Tensor, places: Places) -> tuple[Tensor, Tensor]:
    """As in PyTorch, a window's index is that of its last NaN, or else of the first of its largest elements."""
    lengths = x.shape[-len(places) :]
    end = math.prod(lengths)
    numbers = torch.arange(end, device=x.device).to(counting_dtype(end)).reshape(lengths)
    # The least key wins: NaNs have negative ones.
    keys = torch.where(x == x, numbers, -1 - numbers)
    beyond = torch.full((1,), end, dtype=keys.dtype, device=x.device)
    for dim, taps in places.items():
        values, tap_keys = gather_taps(x, dim, taps, _lowest(x)), gather_taps(keys, dim, taps, 0)
        largest = values.amax(1, keepdim=True)
        is_real = (taps < x.shape[dim]).unsqueeze(-1)
        may_win = (values == largest).logical_or(tap_keys < 0).logical_and(is_real)
        x, keys = along(x, dim, largest), along(x, dim, torch.where(may_win, tap_keys, beyond).amin(1, keepdim=True))
    return x, torch.where(keys < 0, -1 - keys, keys)


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
@rule(aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
def average_even_bins(x: Tensor, counts: Sizes) -> Tensor:
    rank = len(counts)
    if all(is_certain(count == 1) for count in counts):
        return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:])).mean(-1, True).reshape(*x.shape[:-rank], *counts)
    bins = list(zip(x.shape[-rank:], counts, strict=True))
    is_even = all(isinstance(length, int) and count and length % count == 0 for length, count in bins)
    require(is_even, "its bins differ in size")
    kernel = [length // count for length, count in bins]
    return average_as_images(x, counts, kernel, kernel, [0], False, True)


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def average_bins(x: Tensor, counts: Sizes) -> Tensor:
    x = widen(x)
    for dim, places in _adaptive(x, counts).items():
        sizes = table(_bin_sizes, x.shape[dim], places.shape[1], x.dtype, like=x)
        x = along(x, dim, sum_taps(gather_taps(x, dim, places, 0)) / sizes)
    return x


@_of_each_rank("adaptive_max_pool{}d")
def max_of_bins(x: Tensor, counts: Sizes, _: Sizes) -> tuple[Tensor, Tensor]:
    return _largest_with_indices(x, _adaptive(x, counts))


def _adaptive(x: Tensor, counts: Sizes) -> Places:
    require(not any(is_certain(count == 0) for count in counts), "it has no bins")
    axes = range(-1, -len(counts) - 1, -1)
    return {x.dim() + axis: table(_bin_places, x.shape[axis], counts[axis], like=x) for axis in axes}


def _bin_edges(length: int, count: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(count) * length
    return steps // count, (steps + (length + count - 1)) // count


def _bin_sizes(length: int, count: int, dtype: torch.dtype) -> Tensor:
    starts, ends = _bin_edges(length, count)
    return (ends - starts).to(dtype).unsqueeze(1)


def _bin_places(length: int, count: int) -> Tensor:
    starts, ends = _bin_edges(length, count)
    widest = length // count if is_certain(length % count == 0) else length // count + 2
    places = starts + torch.arange(widest).unsqueeze(1)
    return torch.where(places < ends, places, length)


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def scatter_into_zeros(x: Tensor, indices: Tensor, lengths: Sizes, *_: Sizes) -> Tensor:
    lead = x.shape[: -len(lengths)]
    rows = (math.prod(lead), math.prod(x.shape[-len(lengths) :]))
    zeros = torch.zeros(rows[0], math.prod(lengths), dtype=x.dtype, device=x.device)
    return zeros.scatter(1, indices.reshape(rows), x.reshape(rows)).reshape(*lead, *lengths)
