"""Padding, by slices, gathers and `cat`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.axes import table
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

aten = torch.ops.aten
Sizes = Sequence[int]


def _margins(x: Tensor, amounts: Sizes) -> Iterator[tuple[int, int, int]]:
    """Each axis that changes, with the amounts before and after it."""
    for at, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if not (is_certain(before == 0) and is_certain(after == 0)):
            yield x.dim() - 1 - at, before, after


def _crop(x: Tensor, amounts: Sizes) -> tuple[Tensor, Sizes]:
    """Apply the negative amounts, and return what is left to add."""
    added = [amount if is_certain(amount >= 0) else torch.sym_max(amount, 0) for amount in amounts]
    for dim, before, after in _margins(x, [more - amount for more, amount in zip(added, amounts, strict=True)]):
        x = aten.slice(x, dim, before, x.shape[dim] - after)
    return x, added


@rule(aten.constant_pad_nd.default)
def crop_then_pad(x: Tensor, amounts: Sizes, value: float) -> Tensor:
    require(any(is_certain(amount < 0) for amount in amounts), "")
    x, added = _crop(x, amounts)
    return torch.constant_pad_nd(x, added, value) if any(_margins(x, added)) else x


@rule(aten.constant_pad_nd.default)
def join_filled_margins(x: Tensor, amounts: Sizes, value: float) -> Tensor:
    x, added = _crop(x, amounts)
    for dim, *widths in _margins(x, added):
        shapes = ((*x.shape[:dim], width, *x.shape[dim + 1 :]) for width in widths)
        before, after = (torch.full(shape, value, dtype=x.dtype, device=x.device) for shape in shapes)
        x = _join([before, x, after], dim)
    return x


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat([part for part in parts if not is_certain(part.shape[dim] == 0)], dim)


@rule(aten._pad_circular.default)
def join_opposite_edges(x: Tensor, amounts: Sizes) -> Tensor:
    x, added = _crop(x, amounts)
    for dim, before, after in _margins(x, added):
        length = x.shape[dim]
        require(not is_certain(before > length) and not is_certain(after > length), "it wraps more than once")
        x = _join([aten.slice(x, dim, length - before, length), x, aten.slice(x, dim, 0, after)], dim)
    return x


@rule(aten.pad.default)
def wrap_around(x: Tensor, amounts: Sizes, mode: str, value: float | None) -> Tensor:
    """PyTorch's own definition writes into an empty tensor."""
    require(mode == "circular", "")
    return join_opposite_edges(x, amounts)


@rule(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def gather_mirrored_edges(x: Tensor, amounts: Sizes) -> Tensor:
    return _gather_margins(x, amounts, _mirrored_places)


@rule(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def gather_repeated_edges(x: Tensor, amounts: Sizes) -> Tensor:
    return _gather_margins(x, amounts, _clamped_places)


def _gather_margins(x: Tensor, amounts: Sizes, places: Callable[[int, int, int], Tensor]) -> Tensor:
    for dim, before, after in _margins(x, amounts):
        length = x.shape[dim]
        if is_certain(before >= 0) and is_certain(after >= 0):  # the middle is copied whole, which is quicker
            spans = ((-before, 0), (length, length + after))
            first, last = (x.index_select(dim, table(places, length, *span, like=x)) for span in spans)
            x = _join([first, x, last], dim)
        else:
            x = x.index_select(dim, table(places, length, -before, length + after, like=x))
    return x


def _mirrored_places(length: int, start: int, end: int) -> Tensor:
    return (length - 1) - (torch.arange(start, end).abs() - (length - 1)).abs()


def _clamped_places(length: int, start: int, end: int) -> Tensor:
    return torch.arange(start, end).clamp(0, length - 1)
