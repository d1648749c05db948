"""Writing by index. A back end has `index_put` or `scatter`; for one with neither, each place looks for its writers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.indexing import Indices, Places, flat_places
from lowering.rewrite.catalogue.positions import (
    FEW_PAIRS,
    along,
    at_least,
    choose,
    count,
    fill_like,
    flat,
    from_lanes,
    is_empty,
    move,
    permute,
    positions,
    positions_along,
    require_affordable,
    to_lanes,
    wrap,
)
from lowering.rewrite.rules import require

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_COMBINATIONS: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def broadcast_values(values: Tensor, shape: list[Any]) -> Tensor:
    """As an assignment does, which drops leading axes of size 1."""
    if values.dim() > len(shape):
        values = values.reshape(values.shape[values.dim() - len(shape) :])
    return values.expand(shape)


def _put_as_rows(put: Any, x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    """`put` takes a matrix, the numbers of some of its rows, and a row of values for each."""
    places = Places.of(x, indices)
    if is_empty(x) or is_empty(places.numbers):
        return x
    dim, index = len(places.before), flat(places.numbers)
    values = broadcast_values(values.to(x.dtype), places.selected_shape)
    values = values.reshape(math.prod(places.before), index.shape[0], math.prod(places.after))
    rows = move(places.merge(x), dim, 0)
    width = math.prod(rows.shape[1:])
    written = put(rows.reshape(-1, width), index, move(values, 1, 0).reshape(-1, width), accumulate)
    written = move(written.reshape(rows.shape), 0, dim).reshape([x.shape[axis] for axis in places.order])
    return permute(written, [places.order.index(axis) for axis in range(x.dim())])


def _put_rows(rows: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return rows.index_put([index], values, accumulate)


def _scatter_rows(rows: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    spread = index.unsqueeze(1).expand(values.shape)
    return rows.scatter_add(0, spread, values) if accumulate else rows.scatter(0, spread, values)


def _find_last_writer(hits: Tensor) -> Tensor:
    """Along the last axis; -1 where there is none."""
    return choose(hits, positions(hits.shape[-1], hits), -1).amax(-1, keepdim=True).squeeze(-1)


def _look_up_rows(rows: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    require(not accumulate, "it accumulates")
    require_affordable(rows.shape[0] * index.shape[0])
    writers = _find_last_writer(positions(rows.shape[0], rows).unsqueeze(1) == index)
    return choose((writers >= 0).unsqueeze(1), values.index_select(0, at_least(writers, 0)), rows)


@rule(*_PUTS)
def put_whole_rows(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    is_plain = x.dim() == values.dim() == 2 and [index is not None and index.dim() for index in indices] == [1]
    require(not is_plain, "it is in its plainest form")
    return _put_as_rows(_put_rows, x, indices, values, accumulate)


@rule(*_PUTS)
def look_up_few_rows(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    places = Places.of(x, indices)
    require(is_certain(places.length * places.numbers.numel() <= FEW_PAIRS), "it has many rows")
    return _put_as_rows(_look_up_rows, x, indices, values, accumulate)


@rule(*_PUTS)
def scatter_whole_rows(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return _put_as_rows(_scatter_rows, x, indices, values, accumulate)


@rule(*_PUTS)
def look_up_each_row(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return _put_as_rows(_look_up_rows, x, indices, values, accumulate)


@rule(aten.put.default)
def put_among_all(x: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return flat(x).index_put([flat(index)], flat(values), accumulate).reshape(x.shape)


def _put_along(x: Tensor, dim: int, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    if not x.dim():
        return put_among_all(x, index, values.expand(index.shape), accumulate)
    result: Tensor = aten.index_put(x, [*[None] * (dim % x.dim()), flat(index)], values, accumulate)
    return result


@rule(aten.index_add.default)
def add_along(x: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any) -> Tensor:
    return _put_along(x, dim, index, values if alpha == 1 else (values * alpha).to(x.dtype), True)


@rule(aten.index_copy.default)
def copy_along(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _put_along(x, dim, index, values, False)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def fill_along(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return _put_along(x, dim, index, value.to(x.dtype) if isinstance(value, Tensor) else fill_like(x, value, ()), False)


@rule(aten.index_reduce.default)
def reduce_along(x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    spread = along(flat(index).long(), dim, x.dim()).expand(values.shape) if values.dim() else index.long().reshape(())
    return x.scatter_reduce(dim, spread, values, reduce, include_self=include_self)


@rule(aten.scatter.value)
def scatter_a_tensor(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return x.scatter(dim, index, fill_like(x, value, index.shape))


@rule(aten.scatter.reduce, aten.scatter.value_reduce)
def as_scatter_reduce(x: Tensor, dim: int, index: Tensor, values: Any, *, reduce: str) -> Tensor:
    values = values if isinstance(values, Tensor) else fill_like(x, values, index.shape)
    return x.scatter_reduce(dim, index, values, "sum" if reduce == "add" else "prod")


def _identity_of(reduce: str, dtype: torch.dtype) -> Any:
    if reduce not in ("amax", "amin"):
        return 1 if reduce == "prod" else 0
    if dtype.is_floating_point:
        return -math.inf if reduce == "amax" else math.inf
    if dtype == torch.bool:
        return reduce == "amin"
    return torch.iinfo(dtype).min if reduce == "amax" else torch.iinfo(dtype).max


@rule(aten.scatter_reduce.two)
def scatter_sums(x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    require(reduce in ("sum", "mean"), "it is no sum")
    if reduce == "sum" and include_self:
        return x.scatter_add(dim, index, values)
    counter = x.float() if x.is_floating_point() else x.long()
    terms = fill_like(counter, int(include_self)).scatter_add(dim, index, fill_like(counter, 1, index.shape))
    total = (x if include_self else fill_like(x, 0)).scatter_add(dim, index, values)
    if reduce == "mean":
        divisor = at_least(terms, 1).to(x.dtype)
        total = total / divisor if x.is_floating_point() else total // divisor
    return choose(terms > 0, total, x)


def _crop(x: Tensor, shape: Any, but: int | None = None) -> Tensor:
    for axis, size in enumerate(shape):
        if axis != but and not is_certain(x.shape[axis] == size):
            x = aten.slice(x, axis, 0, size)
    return x


def _ranked(*tensors: Tensor) -> list[Tensor]:
    return [x if x.dim() else x.reshape(1) for x in tensors]


def _reduce_hits(lanes: Tensor, hits: Tensor, values: Tensor, reduce: str, include_self: bool) -> Tensor:
    """`hits` tells, for each place of each lane, which of the lane's values go there."""
    if reduce == "last":
        writers = _find_last_writer(hits)
        return choose(writers >= 0, values.gather(1, at_least(writers, 0)), lanes)
    if reduce in ("amax", "amin") and not lanes.is_floating_point():  # the extremes of int64 fit no narrower dtype
        identity = (values.amin if reduce == "amax" else values.amax)(1, keepdim=True).unsqueeze(1)
    else:
        identity = fill_like(values, _identity_of(reduce, values.dtype), ())
    terms = choose(hits, values.unsqueeze(1), identity)
    total = getattr(torch, reduce)(terms, 2, keepdim=True).squeeze(2).to(lanes.dtype)
    if include_self:
        total = _COMBINATIONS[reduce](lanes, total)
    return choose(count(hits) > 0, total, lanes)


def _scatter_by_comparing(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if is_empty(index):
        return x
    whole, index, values = _ranked(x, index, values)
    dim %= whole.dim()
    require_affordable(whole.shape[dim] * index.numel())
    part = _crop(whole, index.shape, but=dim)
    hits = to_lanes(index.long(), dim).unsqueeze(1) == positions(whole.shape[dim], x).unsqueeze(1)
    lanes = _reduce_hits(to_lanes(part, dim), hits, to_lanes(_crop(values, index.shape), dim), reduce, include_self)
    part = from_lanes(lanes, part, dim)
    for axis in range(whole.dim()):  # an index may be smaller than `x`, and what it does not reach stays
        if not is_certain(part.shape[axis] == whole.shape[axis]):
            rest = aten.slice(_crop(whole, part.shape, but=axis), axis, part.shape[axis], None)
            part = torch.cat([part, rest], axis)
    return part.reshape(x.shape)


def _scatter_by_putting(x: Tensor, dim: int, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    whole, index, values = _ranked(x, index, values)
    require(not is_certain(whole.shape[dim] * index.numel() <= FEW_PAIRS), "comparing is quicker")
    rows, values = flat(whole).unsqueeze(1), flat(_crop(values, index.shape)).unsqueeze(1)
    return _put_rows(rows, flat(flat_places(whole, dim, index)), values, accumulate).reshape(x.shape)


@rule(aten.scatter.src)
def put_each_element(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _scatter_by_putting(x, dim, index, values, False)


@rule(aten.scatter_add.default)
def add_each_element(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _scatter_by_putting(x, dim, index, values, True)


@rule(aten.scatter.src)
def take_the_last_writer(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _scatter_by_comparing(x, dim, index, values, "last", False)


@rule(aten.scatter_add.default)
def add_up_the_writers(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _scatter_by_comparing(x, dim, index, values, "sum", True)


@rule(aten.scatter_reduce.two)
def reduce_the_writers(x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool) -> Any:
    require(reduce != "mean", "a mean is made of sums")
    return _scatter_by_comparing(x, dim, index, values, reduce, include_self)


@rule(aten.select_scatter.default)
def choose_at_one_place(x: Tensor, values: Tensor, dim: int, index: Any) -> Tensor:
    is_chosen = positions_along(x, dim) == index % x.shape[dim]
    return choose(is_chosen, values.to(x.dtype).unsqueeze(dim), x)


@rule(aten.slice_scatter.default)
def join_around_the_slice(x: Tensor, values: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    if is_empty(values):
        return x
    before = aten.slice(x, dim, 0, start or 0)
    after = aten.slice(x, dim, before.shape[dim] + values.shape[dim], None)
    pieces = [piece for piece in (before, values.to(x.dtype), after) if not is_empty(piece)]
    is_sure = all(is_certain(piece.shape[dim] > 0) for piece in pieces)
    require(step == 1 and is_sure, "its slice has gaps, or ends that may be empty")
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]


@rule(aten.slice_scatter.default)
def choose_inside_the_slice(x: Tensor, values: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    length = x.shape[dim]
    first = at_least(wrap(fill_like(positions(1, x), start or 0), length), 0)
    distances = positions(length, x) - first
    sources = distances if is_certain(step == 1) else distances // step
    is_inside = (distances >= 0).logical_and(sources < values.shape[dim]).logical_and(sources * step == distances)
    spread = values.to(x.dtype).index_select(dim, choose(is_inside, sources, 0))
    return choose(along(is_inside, dim, x.dim()), spread, x)
