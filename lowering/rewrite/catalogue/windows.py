"""Sliding windows, strided views and shuffles, as gathers and transposes of few axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowering.bridge.recorder import constant, is_certain
from lowering.rewrite.axes import Window, add_patches, around, frames_of, patches_of, windows_of
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

aten = torch.ops.aten
Sizes = Sequence[int]
Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset

_MOST_PLACES = 2**22  # in a table that has one for each element


@rule(aten.unfold.default, aten.unfold_copy.default)
def gather_frames(x: Tensor, dim: int, size: int, step: int, *, result_shape: Sizes) -> Tensor:
    if size == 0:
        return torch.zeros(result_shape, dtype=x.dtype, device=x.device)
    if x.dim() == 0:
        return x.reshape(1)
    dim %= x.dim()
    rows, count = around(x, dim), result_shape[dim]
    if size == step:
        rows = rows if is_certain(count * size == rows.shape[1]) else rows[:, : count * size]
        return rows.reshape(rows.shape[0], count, size, rows.shape[2]).transpose(2, 3).reshape(result_shape)
    if dim == x.dim() - 1:
        return frames_of(x.reshape(rows.shape[:2]), size, step).reshape(result_shape)
    return frames_of(rows.transpose(1, 2), size, step).transpose(1, 2).reshape(result_shape)


@rule(aten.unfold_backward.default)
def add_frames(frames: Tensor, shape: Sizes, dim: int, size: int, step: int) -> Tensor:
    require(shape and size, "it has no frames to add")
    dim %= len(shape)
    before, count, after = math.prod(shape[:dim]), frames.shape[dim], math.prod(shape[dim + 1 :])
    taps = frames.reshape(before, count, after * size).transpose(1, 2).reshape(before * after * size, count)
    summed = add_patches(taps, [Window(size, step)], [count], [shape[dim]])
    return summed.reshape(before, after, shape[dim]).transpose(1, 2).reshape(shape)


@rule(aten.im2col.default)
def gather_patches(
    x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, result_shape: Sizes
) -> Tensor:
    planes = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return patches_of(planes, windows_of(2, kernel, stride, padding, dilation)).reshape(result_shape)


@rule(aten.col2im.default)
def add_columns(
    x: Tensor, lengths: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, result_shape: Sizes
) -> Tensor:
    windows = windows_of(2, kernel, stride, padding, dilation)
    counts = [window.count_in(length) for window, length in zip(windows, lengths, strict=True)]
    return add_patches(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), windows, counts, lengths).reshape(result_shape)


@rule(aten.pixel_shuffle.default)
def spread_channels(x: Tensor, factor: int, *, result_shape: Sizes) -> Tensor:
    taps = x.reshape(math.prod(x.shape[:-2]), x.shape[-2] * x.shape[-1])
    return add_patches(taps, [Window(factor, factor)] * 2, x.shape[-2:], result_shape[-2:]).reshape(result_shape)


@rule(aten.pixel_unshuffle.default)
def stack_pixels(x: Tensor, factor: int, *, result_shape: Sizes) -> Tensor:
    return gather_patches(x, [factor], [1], [0], [factor], result_shape=result_shape)


@rule(aten.channel_shuffle.default, aten.native_channel_shuffle.default)
def interleave_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])).transpose(1, 2).reshape(x.shape)


@rule(aten.as_strided.default, aten.as_strided_copy.default)
def gather_by_strides(x: Tensor, shape: Sizes, strides: Sizes, offset: int | None) -> Tensor:
    """For a dense operand. Neighbours in memory are gathered as one run."""
    stored = x.permute(sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])) if not x.is_contiguous() else x
    require(stored.is_contiguous(), "its operand has gaps in memory")
    start = 0 if offset is None else offset - x.storage_offset()
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if not is_certain(size == 1)]
    last = start + sum((size - 1) * stride for size, stride in axes)
    require(is_certain(start >= 0) and is_certain(last < x.numel()), "it may read memory outside its operand")
    run = 1
    while axes and is_certain(axes[-1][1] == run):
        longer = run * axes[-1][0]
        steps = (start, x.numel(), *(stride for _, stride in axes[:-1]))
        if not is_certain(longer > 0) or not all(is_certain(step % longer == 0) for step in steps):
            break
        run, axes = longer, axes[:-1]
    places = torch.full((1,), start // run, device=x.device)
    for size, stride in axes:
        places = (places.unsqueeze(1) + torch.arange(size, device=x.device) * (stride // run)).reshape(-1)
    return stored.reshape(x.numel() // run, run).index_select(0, places).reshape(shape)


@rule(aten.as_strided.default, aten.as_strided_copy.default)
def gather_by_addresses(x: Tensor, shape: Sizes, strides: Sizes, offset: int | None) -> Tensor:
    places = constant("places", _places_read, *_layouts(x, shape, strides, offset), device=x.device)
    return x.reshape(-1).index_select(0, places).reshape(shape)


@rule(aten.as_strided_scatter.default)
def choose_by_addresses(x: Tensor, source: Tensor, shape: Sizes, strides: Sizes, offset: int | None) -> Tensor:
    places = constant("places", _places_kept, *_layouts(x, shape, strides, offset), device=x.device)
    return torch.cat([x.reshape(-1), source.to(x.dtype).reshape(-1)]).index_select(0, places).reshape(x.shape)


def _layouts(x: Tensor, shape: Sizes, strides: Sizes, offset: int | None) -> tuple[Layout, Layout]:
    own = (tuple(x.shape), x.stride(), x.storage_offset())
    view = (tuple(shape), tuple(strides), own[2] if offset is None else offset)
    numbers = (*own[0], *own[1], own[2], *shape, *strides, view[2])
    require(all(isinstance(number, int) for number in numbers), "its layout is dynamic")
    require(max(x.numel(), math.prod(shape)) <= _MOST_PLACES, "a table of its places would be too large")
    return (own[0], own[1], int(own[2])), (view[0], view[1], int(view[2]))


def _addresses(layout: Layout) -> Tensor:
    addresses = torch.tensor([layout[2]])
    for size, stride in zip(layout[0], layout[1], strict=True):
        addresses = (addresses.unsqueeze(1) + torch.arange(size) * stride).reshape(-1)
    return addresses


def _find_elements(layout: Layout, within: Layout) -> Tensor:
    """For each element of a layout, the number of one in `within` that has its address, or -1."""
    wanted, (addresses, order) = _addresses(layout), _addresses(within).sort(stable=True)
    if not len(addresses):
        return torch.full_like(wanted, -1)
    found = torch.searchsorted(addresses, wanted).clamp(max=len(addresses) - 1)
    return torch.where(addresses[found] == wanted, order[found], -1)


def _places_read(own: Layout, view: Layout) -> Tensor:
    places = _find_elements(view, own)
    require((places >= 0).all(), "it reads memory outside its operand")
    return places


def _places_kept(own: Layout, view: Layout) -> Tensor:
    """In the operand's elements followed by the source's."""
    for layout in (own, view):
        require(len(_addresses(layout).unique()) == math.prod(layout[0]), "some of its elements share an address")
    written = _find_elements(own, view)
    return torch.where(written >= 0, written + len(written), torch.arange(len(written)))
