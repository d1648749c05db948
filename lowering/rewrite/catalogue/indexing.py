"""Reading by index. Every form comes down to `index_select`, with indices that are not negative."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowering.analysis.memory import Memory
from lowering.bridge.recorder import is_certain
from lowering.ir.graph import Node
from lowering.rewrite.catalogue import general, rule
from lowering.rewrite.catalogue.positions import (
    along,
    choose,
    count,
    fill_like,
    flat,
    group_of,
    is_empty,
    permute,
    positions,
    positions_along,
    wrap,
)
from lowering.rewrite.rules import Match, match_of, require

aten = torch.ops.aten
Indices = Sequence[Tensor | None]
_BAGS = ("aten.embedding_bag", "aten._embedding_bag", "aten._embedding_bag_forward_only")
_BAG_REDUCTIONS = ("sum", "mean", "amax")


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class Places(NamedTuple):
    """Several indices as one, into the axes that they index when those are brought together and merged."""

    order: list[int]  # the permutation that brings them together
    before: list[Any]  # the sizes of the other axes
    after: list[Any]
    length: Any  # of the merged axis
    numbers: Tensor  # of the indices' common shape

    @classmethod
    def of(cls, x: Tensor, indices: Indices) -> Places:
        require(not any(map(is_mask, indices)), "the number of elements that its mask selects depends on the data")
        given = {dim: wrap(index, x.shape[dim]) for dim, index in enumerate(indices) if index is not None}
        dims, others = list(given), [dim for dim in range(x.dim()) if dim not in given]
        first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # NumPy's rule
        index = given[dims[0]]
        for dim in dims[1:]:
            index = index * x.shape[dim] + given[dim]
        sizes, length = [x.shape[dim] for dim in others], math.prod(x.shape[dim] for dim in dims)
        return cls([*others[:first], *dims, *others[first:]], sizes[:first], sizes[first:], length, index)

    @property
    def selected_shape(self) -> list[Any]:
        return [*self.before, *self.numbers.shape, *self.after]

    def merge(self, x: Tensor) -> Tensor:
        x, shape = permute(x, self.order), [*self.before, self.length, *self.after]
        return x if x.dim() == len(shape) else x.reshape(shape)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def select_by_one_index(x: Tensor, indices: Indices) -> Tensor:
    places = Places.of(x, indices)
    return _select(places.merge(x), len(places.before), places.numbers)


def _select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]]
    if is_empty(x) or is_empty(index):
        return fill_like(x, 0, shape)
    selected = x.index_select(dim, flat(index))
    return selected if index.dim() == 1 else selected.reshape(shape)


@rule(aten.take.default)
def select_from_all(x: Tensor, index: Tensor) -> Tensor:
    return _select(flat(x), 0, wrap(index, x.numel()))


@rule(aten.embedding.default)
def select_rows(weight: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _select(weight, 0, index)


@rule(aten.index_select.default)
def as_plain_selection(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.dim():
        return x
    require(dim < 0 or not index.dim() or is_empty(x) or is_empty(index), "it is in its plainest form")
    return _select(x, dim % x.dim(), flat(index))


@rule(aten.index_select.default)
def select_by_int32(x: Tensor, dim: int, index: Tensor) -> Tensor:
    fits = x.dim() and not is_certain(x.shape[dim] > 2**31)
    require(fits and index.dtype == torch.int64, "its index is as narrow as can be")
    return x.index_select(dim, index.int())


@rule(aten.index_select.default)
def select_by_gathering(x: Tensor, dim: int, index: Tensor, *, result_shape: Any) -> Tensor:
    require(x.dim(), "it has no axis")
    return x.gather(dim, along(flat(index).long(), dim, x.dim()).expand(result_shape))


def flat_places(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where in `x`, flattened, each element of the index of a `gather` or `scatter` points."""
    places = index.long() * math.prod(x.shape[dim % x.dim() + 1 :])
    for axis in range(x.dim()):
        if axis != dim % x.dim() and not is_certain(index.shape[axis] == 1):
            places = places + positions_along(index, axis) * math.prod(x.shape[axis + 1 :])
    return places


@rule(aten.gather.default)
def gather_from_all(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    return _select(flat(x), 0, flat_places(x, dim, index) if x.dim() > 1 and not is_empty(index) else index)


@rule(aten.one_hot.default)
def compare_with_classes(index: Tensor, classes: Any) -> Tensor:
    require(not is_certain(classes < 0), "its number of classes depends on the data")
    return index.unsqueeze(-1) == positions(classes, index)


@rule(aten.repeat_interleave.Tensor)
def find_source_of_each_repeat(repeats: Tensor, *, output_size: Any) -> Tensor:
    require(output_size is not None, "without output_size its length depends on the data")
    return group_of(positions(output_size, repeats), repeats.cumsum(0))


def reduce_each_bag(weight: Tensor, given: dict[str, Any], shapes: Sequence[Any]) -> list[Tensor]:
    index, bags, reduction = given["indices"], shapes[0][0], _BAG_REDUCTIONS[given["mode"]]
    unread = [fill_like(index, 0, shape) for shape in shapes[1:]]
    if is_empty(index) or is_certain(bags == 0):
        return [fill_like(weight, 0, shapes[0]), *unread]
    rows = weight.index_select(0, index)
    if given["per_sample_weights"] is not None:
        rows = rows * given["per_sample_weights"].unsqueeze(1)
    owners = count(positions(index.shape[0], index).unsqueeze(1) >= given["offsets"].long()) - 1
    if given.get("padding_idx") is not None:  # padding goes to a spare bag, as what follows a last offset does
        owners = choose(index != given["padding_idx"], owners, bags)
    spread, totals = owners.unsqueeze(1).expand(rows.shape), fill_like(weight, 0, [bags + 1, weight.shape[1]])
    return [totals.scatter_reduce(0, spread, rows, reduction, include_self=reduction == "sum")[:bags], *unread]


@general(order=-1)
def match_embedding_bag(node: Node, memory: Memory) -> Match | None:
    """Its other results serve the backward pass."""
    if node.packet not in _BAGS:
        return None
    require(not any(value.is_used for value in node.results[1:]), "the program reads how it filled the bags")
    given = node.all_arguments()
    if node.packet == "aten.embedding_bag" and given.get("padding_idx") is not None:
        require(type(rows := given["weight"].tensor.shape[0]) is int, "its table has a dynamic size")
        given["padding_idx"] %= rows
    return match_of(reduce_each_bag, node, (given["weight"], given, [value.tensor.shape for value in node.results]), {})


@rule(aten.flip.default)
def select_in_reverse(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = _select(x, dim % x.dim(), positions(x.shape[dim], x) * -1 + (x.shape[dim] - 1))
    return x


@rule(aten.roll.default)
def swap_the_two_ends(x: Tensor, shifts: list[Any], dims: list[int]) -> Tensor:
    if is_empty(x) or not x.dim():
        return x
    if not dims:
        return swap_the_two_ends(flat(x), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        if type(cut) is not int:
            places = positions(x.shape[dim], x) + (cut - x.shape[dim])
            x = x.index_select(dim, wrap(places, x.shape[dim]))
        elif cut:
            x = torch.cat([aten.slice(x, dim, cut, None), aten.slice(x, dim, 0, cut)], dim)
    return x


@rule(aten.repeat.default)
def expand_each_axis(x: Tensor, repeats: list[Any], *, result_shape: Any) -> Tensor:
    if any(is_certain(size == 0) for size in result_shape):
        return fill_like(x, 0, result_shape)
    shape = [*[1] * (len(repeats) - x.dim()), *x.shape]
    for dim, times in enumerate(repeats):
        if not is_certain(times == 1):
            before, after = math.prod(result_shape[:dim]), math.prod(shape[dim:])
            x = x.reshape(before, 1, after).expand(before, times, after)
    return x.reshape(result_shape)


@rule(aten.diagonal.default, aten.diagonal_copy.default)
def select_the_diagonal(x: Tensor, offset: int, dim1: int, dim2: int, *, result_shape: Any) -> Tensor:
    dim1, dim2 = dim1 % x.dim(), dim2 % x.dim()
    others, width = [dim for dim in range(x.dim()) if dim not in (dim1, dim2)], x.shape[dim2]
    merged = permute(x, [*others, dim1, dim2]).reshape(*result_shape[:-1], x.shape[dim1] * width)
    places = positions(result_shape[-1], x) * (width + 1) + (offset if offset >= 0 else -offset * width)
    return _select(merged, len(others), places)


def _is_on_or_above(x: Tensor, diagonal: Any) -> Tensor:
    return positions_along(x, -1).ge(positions_along(x, -2) + diagonal)


@rule(aten.triu.default)
def keep_upper_triangle(x: Tensor, diagonal: Any) -> Tensor:
    return x if is_empty(x) else choose(_is_on_or_above(x, diagonal), x, 0)


@rule(aten.tril.default)
def keep_lower_triangle(x: Tensor, diagonal: Any) -> Tensor:
    return x if is_empty(x) else choose(_is_on_or_above(x, diagonal + 1).logical_not(), x, 0)
