"""Reading and writing through a boolean mask, where the result's shape is known. See also `rewrite/selections/`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.indexing import Indices, is_mask
from lowering.rewrite.catalogue.positions import along, at_least, choose, fill_like, flat, is_empty, positions
from lowering.rewrite.catalogue.scattering import broadcast_values
from lowering.rewrite.rules import require

aten = torch.ops.aten


def _only_mask(indices: Indices) -> tuple[int, Tensor]:
    """The first axis that it indexes, and the mask."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    require(len(given) == 1 and is_mask(given[0][1]), "")
    return given[0][0], given[0][1].bool()


def _spread(values: Tensor, dim: int, mask: Tensor) -> Tensor:
    """Give the n-th value along `dim` to the n-th true element of a flat mask. The others get any."""
    if not is_certain(values.shape[dim] > 0):
        spare = [1 if axis == dim else size for axis, size in enumerate(values.shape)]
        values = torch.cat([values, fill_like(values, 0, spare)], dim)
    return values.index_select(dim, at_least(mask.long().cumsum(0) - 1, 0))


def merge_axes(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    """Those that the mask indexes."""
    end = dim + mask.dim()
    return x.reshape(*x.shape[:dim], math.prod(x.shape[dim:end]), *x.shape[end:])


def write_where(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """The values broadcast against the merged axes: they are for all elements of the mask, true or not."""
    merged = merge_axes(x, dim, mask)
    values = broadcast_values(values.to(x.dtype), list(merged.shape))
    keep = along(flat(mask).expand(merged.shape[dim]), dim, merged.dim())
    return choose(keep, merged + values if accumulate else values, merged).reshape(x.shape)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def choose_by_mask(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    dim, mask = _only_mask(indices)
    axis = values.dim() - (x.dim() - dim - mask.dim()) - 1  # of the values, the one that runs over what is selected
    if axis >= 0 and not is_certain(values.shape[axis] == 1):
        values = _spread(values, axis, flat(mask))
    return write_where(x, dim, mask, values, accumulate)


@rule(aten.masked_scatter.default)
def choose_by_running_count(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if is_empty(x):
        return x
    # A mask that was expanded over the last axis, as for the tokens of an image, takes whole rows.
    takes_rows = x.dim() and is_certain(mask.stride(-1) == 0) and is_certain(source.numel() % x.shape[-1] == 0)
    width = x.shape[-1] if takes_rows else 1
    mask = flat(mask[..., :1] if takes_rows else mask)
    spread = _spread(source.reshape(source.numel() // width, width), 0, mask)
    return choose(mask.unsqueeze(1), spread, x.reshape(-1, width)).reshape(x.shape)


def _find_true(mask: Tensor, length: Any) -> Tensor:
    """The flat positions of the first true elements; past the end where there are fewer."""
    return torch.searchsorted(flat(mask).long().cumsum(0), positions(length, mask), right=True)


def unravel(places: Tensor, shape: Any) -> Tensor:
    """A row of coordinates for each flat position."""
    columns = []
    for size in reversed(shape[1:]):
        columns.append(places - places // size * size)
        places = places // size
    return torch.stack([places, *reversed(columns)], 1)


@rule(aten.nonzero_static.default)
def search_running_count(x: Tensor, *, size: Any, fill_value: int) -> Tensor:
    if is_empty(x) or not x.dim() or is_certain(size == 0):
        return fill_like(x.long(), fill_value, [size, x.dim()])
    places = _find_true(x.bool(), size)
    return choose((places < x.numel()).unsqueeze(1), unravel(places, x.shape), fill_value)


@rule(aten.nonzero.default)
def as_nonzero_of_known_size(x: Tensor, *, result_shape: Any) -> Tensor:
    require(type(result_shape[0]) is int, "the number of elements that it finds depends on the data")
    return search_running_count(x, size=result_shape[0], fill_value=0)


@rule(aten.nonzero.default)
def unravel_flat_nonzero(x: Tensor) -> Tensor:
    """The coordinates are worked out first, since ExecuTorch joins columns wrongly where nothing was found."""
    require(x.dim() > 1, "")
    return unravel(positions(x.numel(), x), x.shape).index_select(0, flat(x).nonzero().reshape(-1))


@rule(aten.masked_select.default)
def select_at_nonzero(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return flat(x).index_select(0, flat(mask).nonzero().reshape(-1))


@rule(aten.index.Tensor)
def select_known_number(x: Tensor, indices: Indices, *, result_shape: Any) -> Tensor:
    dim, mask = _only_mask(indices)
    require(type(result_shape[dim]) is int, "the number of elements that its mask selects depends on the data")
    return merge_axes(x, dim, mask).index_select(dim, _find_true(mask, result_shape[dim]))
