"""Sorting and searching. As in PyTorch, NaN is the greatest number, and equal elements keep their order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.positions import (
    FEW_PAIRS,
    at_least,
    choose,
    count,
    fill_like,
    flat,
    from_lanes,
    is_empty,
    positions,
    require_affordable,
    to_lanes,
)
from lowering.rewrite.rules import require

aten = torch.ops.aten
Sorted = tuple[Tensor, Tensor]
Order = Callable[[Tensor, Any, bool], Tensor]
_MOST_KEYED = 46_340  # the longest lane whose square fits in int32, to which back ends narrow
_MOST_ROUNDS = 32


def _as_number(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.dtype == torch.int64 else x.int()


def _as_keys(x: Tensor, descending: bool) -> tuple[Tensor, Tensor | None]:
    """Keys with no NaN, greatest for what comes first. NaN ties with infinity, and the second key settles that."""
    if not x.is_floating_point():
        return _as_number(x) if descending else fill_like(_as_number(x), -1, ()) - _as_number(x), None
    is_nan = x != x
    keys = choose(is_nan.logical_not(), x, math.inf)
    return (keys, is_nan.long()) if descending else (keys * -1.0, is_nan.logical_not().long())


def _order_by_topk(lanes: Tensor, length: Any, descending: bool) -> Tensor:
    """`topk` leaves ties in any order, so a second one sorts by the run of equal keys, and then by position."""
    keys, second = _as_keys(lanes, descending)
    ordered, order = keys.topk(length)
    before = ordered.index_select(1, at_least(positions(length, lanes) - 1, 0))
    runs = (ordered != before).long().cumsum(1)
    if second is not None:
        runs = runs - second.gather(1, order)
    return order.gather(1, ((runs * length + order) * -1).topk(length).indices)


def _order_by_ranks(lanes: Tensor, length: Any, descending: bool) -> Tensor:
    """An element's rank is the number of those that come before it."""
    require_affordable(lanes.numel() * lanes.shape[1])
    (keys, second), places = _as_keys(lanes, descending), positions(lanes.shape[1], lanes)
    ties = places if second is None else places - second * lanes.shape[1]
    is_earlier = (keys.unsqueeze(1) == keys.unsqueeze(2)).logical_and(ties.unsqueeze(-2) < ties.unsqueeze(-1))
    ranks = count((keys.unsqueeze(1) > keys.unsqueeze(2)).logical_or(is_earlier))
    return choose(ranks.unsqueeze(1) == positions(length, lanes).unsqueeze(1), places, 0).sum(2)


def _order_by_rounds(lanes: Tensor, length: Any, descending: bool) -> Tensor:
    """Take the best of those that are left, a few times."""
    require(type(length) is int and length <= _MOST_ROUNDS, "it takes too many elements to take them one by one")
    (keys, second), size = _as_keys(lanes, descending), lanes.shape[1]
    places, least = positions(size, lanes), keys.amin(1, keepdim=True)
    ties, taken = places + size if second is None else places + (1 - second) * size, []
    for _ in range(length):
        best = choose(keys == keys.amax(1, keepdim=True), ties, ties + 4 * size).amin(1, keepdim=True)
        taken.append(choose(best < size, best, best - size))
        is_left = places != taken[-1]
        keys, ties = choose(is_left, keys, least), choose(is_left, ties, ties + 2 * size)
    return torch.cat(taken, 1)


def _take_in_order(find_order: Order, x: Tensor, dim: int, descending: bool, length: Any = None) -> Sorted:
    if is_empty(x) or is_certain(length == 0):
        x = x if length is None else x.narrow(dim, 0, length)
        return x, fill_like(x.long(), 0)
    lanes = to_lanes(x, dim)
    if is_certain(lanes.shape[1] == 1):
        return x, fill_like(x.long(), 0)
    order = find_order(lanes, lanes.shape[1] if length is None else length, descending)
    return from_lanes(lanes.gather(1, order), x, dim), from_lanes(order, x, dim)


@rule(aten.sort.stable)
def sort_by_topk(x: Tensor, *, stable: Any, dim: int, descending: bool) -> Sorted:
    require(not x.dim() or not is_certain(x.shape[dim] > _MOST_KEYED), "its axis is too long to keep ties in order")
    return _take_in_order(_order_by_topk, x, dim, descending)


@rule(aten.sort.stable)
def sort_by_ranks(x: Tensor, *, stable: Any, dim: int, descending: bool) -> Sorted:
    return _take_in_order(_order_by_ranks, x, dim, descending)


@rule(aten.sort.stable)
def sort_with_ties_in_any_order(x: Tensor, *, stable: Any, dim: int, descending: bool) -> Sorted:
    require(not stable, "it is stable")
    return _take_in_order(lambda lanes, k, down: lanes.topk(k, 1, down).indices, x, dim, descending)


@rule(aten.sort.default)
def as_general_sort(x: Tensor, dim: int, descending: bool) -> Any:
    return aten.sort.stable(x, stable=False, dim=dim, descending=descending)


@rule(aten.argsort.default)
def as_order_of_sort(x: Tensor, dim: int, descending: bool) -> Tensor:
    return x.sort(dim, descending).indices


@rule(aten.topk.default)
def as_greatest_of_rows(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> Sorted:
    is_plain = x.dim() == 2 and dim == 1 and largest and is_sorted
    require(not is_plain and (largest or not x.is_floating_point()), "it is in its plainest form")

    def find_order(lanes: Tensor, k: Any, largest: bool) -> Tensor:
        return (lanes if largest else _as_keys(lanes, largest)[0]).topk(k, 1).indices

    return _take_in_order(find_order, x, dim, largest, k)


@rule(aten.topk.default)
def take_the_best_by_ranks(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> Sorted:
    is_few = is_certain(k <= _MOST_ROUNDS) and x.dim() and not is_certain(x.numel() * x.shape[dim] <= FEW_PAIRS)
    return _take_in_order(_order_by_rounds if is_few else _order_by_ranks, x, dim, largest, k)


@rule(aten.topk.default)
def as_start_of_sort(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> Sorted:
    return _take_in_order(lambda lanes, k, down: lanes.sort(1, down).indices[:, :k], x, dim, largest, k)


def _find_first_extreme(x: Tensor, dim: int | None, reduce: Callable[..., Tensor], shape: Any) -> Tensor:
    lanes = _as_number(to_lanes(flat(x), 0) if dim is None else to_lanes(x, dim))
    places = positions(length := lanes.shape[1], x)
    candidates = choose(lanes == reduce(lanes, 1, keepdim=True), places, places + length)
    if not x.is_floating_point():
        return candidates.amin(1, keepdim=True).reshape(shape)
    first = choose(lanes == lanes, candidates, places - length).amin(1, keepdim=True)
    first = choose(first < length, first, 0)  # some kernels' extreme of infinities alone is finite, and equals none
    return choose(first < 0, first + length, first).reshape(shape)


@rule(aten.argmax.default)
def find_first_maximum(x: Tensor, dim: int | None, keepdim: bool, *, result_shape: Any) -> Tensor:
    return _find_first_extreme(x, dim, torch.amax, result_shape)


@rule(aten.argmin.default)
def find_first_minimum(x: Tensor, dim: int | None, keepdim: bool, *, result_shape: Any) -> Tensor:
    return _find_first_extreme(x, dim, torch.amin, result_shape)


def take_from_lanes(lanes: Tensor, places: Tensor, shape: Any) -> Sorted:
    """The two results of a reduction that picks one element of each lane."""
    return lanes.gather(1, places).reshape(shape), places.reshape(shape)


@rule(aten.max.dim)
def take_at_argmax(x: Tensor, dim: int, keepdim: bool, *, result_shape: Any) -> Sorted:
    lanes = _as_number(to_lanes(x, dim))
    return take_from_lanes(lanes, lanes.argmax(1, keepdim=True), result_shape)


@rule(aten.min.dim)
def take_at_argmin(x: Tensor, dim: int, keepdim: bool, *, result_shape: Any) -> Sorted:
    lanes = _as_number(to_lanes(x, dim))
    return take_from_lanes(lanes, lanes.argmin(1, keepdim=True), result_shape)


def _count_edges_below(edges: Tensor, values: Tensor, right: bool) -> Tensor:
    """For a matrix of values, and one of sorted edges. NaN is past every edge."""
    length, is_past = edges.shape[1], torch.gt if right else torch.ge
    if type(length) is not int or length <= 16:
        return count(is_past(edges.unsqueeze(1), values.unsqueeze(2)).logical_not())
    low, high = fill_like(values.long(), 0), fill_like(values.long(), length)
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        is_left = is_past(edges.gather(1, choose(middle < length, middle, 0)), values).logical_or(low == high)
        low, high = choose(is_left, low, middle + 1), choose(is_left, middle, high)
    return low


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def count_the_edges_below(edges: Tensor, values: Any, *, right: bool, side: str | None, sorter: Any) -> Tensor:
    dtype = torch.result_type(edges, values)
    if not isinstance(values, Tensor):
        values = torch.full((), values, dtype=dtype, device=edges.device)
    if is_empty(edges) or is_empty(values):
        return fill_like(values.long(), 0)
    edges = edges if sorter is None else edges.gather(-1, sorter)
    lanes = to_lanes(flat(values) if edges.dim() == 1 else values, -1).to(dtype)
    return _count_edges_below(to_lanes(edges, -1).to(dtype), lanes, right or side == "right").reshape(values.shape)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def as_search(values: Any, edges: Tensor, *, right: bool) -> Tensor:
    return count_the_edges_below(edges, values, right=right, side=None, sorter=None)


@rule(aten.isin.Tensor_Tensor)
def compare_with_each(x: Tensor, members: Tensor, *, assume_unique: bool, invert: bool) -> Tensor:
    if is_empty(x) or is_empty(members):
        return torch.full(x.shape, invert, device=x.device)
    require_affordable(x.numel() * members.numel())
    dtype = torch.result_type(x, members)
    matches = count(flat(x).to(dtype).unsqueeze(1) == flat(members).to(dtype)).reshape(x.shape)
    return matches == 0 if invert else matches > 0
