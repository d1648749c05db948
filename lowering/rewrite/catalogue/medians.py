"""Medians, modes and quantiles, which are read from a sort."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.positions import at_least, choose, count, fill_like, flat, is_empty, positions, to_lanes
from lowering.rewrite.catalogue.sorting import Sorted, take_from_lanes

aten = torch.ops.aten


def _count_numbers(lanes: Tensor) -> Tensor:
    """The elements that are not NaN, which sort first."""
    return count(lanes == lanes, keepdim=True)


def _find_order(lanes: Tensor) -> Tensor:
    """Not every back end's `sort` puts NaN last. So it is sorted as infinity, and that as the largest finite number."""
    if not lanes.is_floating_point():
        return lanes.sort(1).indices
    return choose(lanes == lanes, lanes.clamp(max=torch.finfo(lanes.dtype).max), math.inf).sort(1).indices


def _take_at_rank(lanes: Tensor, ranks: Tensor, shape: Any) -> Sorted:
    return take_from_lanes(lanes, _find_order(lanes).gather(1, ranks), shape)


@rule(aten.kthvalue.default)
def take_kth_of_sort(x: Tensor, k: Any, dim: int, keepdim: bool, *, result_shape: Any) -> Sorted:
    lanes = to_lanes(x, dim)
    return _take_at_rank(lanes, fill_like(lanes.long(), k - 1, [lanes.shape[0], 1]), result_shape)


@rule(aten.median.dim)
def take_middle_or_first_nan(x: Tensor, dim: int, keepdim: bool, *, result_shape: Any) -> Sorted:
    numbers = _count_numbers(lanes := to_lanes(x, dim))
    return _take_at_rank(lanes, choose(numbers < lanes.shape[1], numbers, (lanes.shape[1] - 1) // 2), result_shape)


@rule(aten.nanmedian.dim)
def take_middle_number(x: Tensor, dim: int, keepdim: bool, *, result_shape: Any) -> Sorted:
    numbers = _count_numbers(lanes := to_lanes(x, dim))
    return _take_at_rank(lanes, (choose(numbers > 0, numbers, lanes.shape[1]) - 1) // 2, result_shape)


@rule(aten.median.default)
def as_median_of_all(x: Tensor) -> Tensor:
    return fill_like(x.float(), math.nan, ()) if is_empty(x) else flat(x).median(0).values


@rule(aten.nanmedian.default)
def as_nanmedian_of_all(x: Tensor) -> Tensor:
    return fill_like(x.float(), math.nan, ()) if is_empty(x) else flat(x).nanmedian(0).values


@rule(aten.mode.default)
def take_end_of_longest_run(x: Tensor, dim: int, keepdim: bool, *, result_shape: Any) -> Sorted:
    ordered, order = (lanes := to_lanes(x, dim)).sort(1)
    places = positions(lanes.shape[1], x)
    starts = choose(ordered != ordered.index_select(1, at_least(places - 1, 0)), places, 0).cummax(1).values
    return take_from_lanes(lanes, order.gather(1, (places - starts).argmax(1, keepdim=True)), result_shape)


def _read_quantiles(x: Tensor, q: Any, dim: int | None, interpolation: str, skips_nan: bool) -> Tensor:
    lanes = to_lanes(flat(x), 0) if dim is None else to_lanes(x, dim)
    ordered, numbers = lanes.gather(1, _find_order(lanes)), _count_numbers(lanes)
    ranks = at_least(numbers - 1, 0).to(x.dtype) * (flat(q) if isinstance(q, Tensor) else fill_like(x, q, [1]))
    roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    found = ordered.gather(1, roundings.get(interpolation, torch.floor)(ranks).long())
    if interpolation not in roundings:
        share = fill_like(ranks, 0.5) if interpolation == "midpoint" else ranks - ranks.floor()
        found = torch.lerp(found, ordered.gather(1, ranks.ceil().long()), share)
    return (found if skips_nan else choose(numbers == lanes.shape[1], found, math.nan)).permute(1, 0)


@rule(aten.quantile.default, aten.quantile.scalar)
def read_quantiles(x: Tensor, q: Any, dim: Any, keepdim: bool, *, interpolation: str, result_shape: Any) -> Tensor:
    return _read_quantiles(x, q, dim, interpolation, skips_nan=False).reshape(result_shape)


@rule(aten.nanquantile.default, aten.nanquantile.scalar)
def read_nanquantiles(x: Tensor, q: Any, dim: Any, keepdim: bool, *, interpolation: str, result_shape: Any) -> Tensor:
    return _read_quantiles(x, q, dim, interpolation, skips_nan=True).reshape(result_shape)
