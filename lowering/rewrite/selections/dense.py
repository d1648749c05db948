"""The tensor maths of twins. `keep` is the flat mask, and `axis` is the twin's axis that runs over it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.rewrite.catalogue.experts import add_up_bins
from lowering.rewrite.catalogue.masks import unravel
from lowering.rewrite.catalogue.positions import along, choose, count, fill_like, flat, positions, wrap

aten = torch.ops.aten


def flatten_mask(mask: Tensor) -> Tensor:
    return flat(mask.bool())


def list_coordinates(mask: Tensor, as_tuple: bool) -> Any:
    coordinates = unravel(positions(mask.numel(), mask), mask.shape)
    return [coordinates[:, axis] for axis in range(mask.dim())] if as_tuple else coordinates


def reshape_rows(twin: Tensor, shape: list[Any]) -> Tensor:
    return twin.reshape(shape)


def clear_other_rows(twin: Tensor, axis: int, keep: Tensor) -> Tensor:
    return choose(along(keep, axis, twin.dim()), twin, 0)


def add_up_rows(twin: Tensor, axis: int, keep: Tensor, dims: list[int], is_mean: bool, shape: Any, dtype: Any) -> Any:
    total = clear_other_rows(twin.to(dtype), axis, keep).sum(dims)
    if is_mean:
        others = [twin.shape[dim] for dim in dims if dim != axis]
        total = total / (count(keep) * math.prod(others)).to(dtype)
    return total.reshape(shape).to(dtype)


def count_first_values(x: Tensor, weights: Tensor | None, length: int, dtype: Any) -> Tensor:
    is_counted = x < length
    weights = is_counted.to(dtype) if weights is None else choose(is_counted, weights.to(dtype), 0)
    return add_up_bins(choose(is_counted, x.long(), 0), weights, length)


def put_kept_rows(x: Tensor, indices: list[Any], keep: Tensor, values: Tensor, accumulate: bool, alpha: Any) -> Tensor:
    """The indices are vectors. The rows that are not selected go to a spare place, which is cut off."""
    dim = next(dim for dim, index in enumerate(indices) if index is not None)
    length, first = x.shape[dim], indices[dim]
    spare = fill_like(x, 0, [1 if axis == dim else size for axis, size in enumerate(x.shape)])
    indices = [None if index is None else choose(keep, index, 0) for index in indices]
    indices[dim] = choose(keep, wrap(first, length), length)
    values = values if alpha == 1 else (values * alpha).to(x.dtype)
    result: Tensor = aten.slice(aten.index_put(torch.cat([x, spare], dim), indices, values, accumulate), dim, 0, length)
    return result
