"""Arithmetic on positions along an axis, which the rules for indexing, sorting and experts share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.rules import require

FEW_PAIRS = 2**20  # up to here, comparing each with each is as good as any other way
_MOST_PAIRS = 2**27


def require_affordable(pairs: Any) -> None:
    """For a rule that compares each element of one tensor with each of another."""
    require(not is_certain(pairs > _MOST_PAIRS), f"its rule would compare {pairs} pairs of elements")


def is_empty(x: Tensor) -> bool:
    return is_certain(x.numel() == 0)


def positions(length: Any, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)


def positions_along(x: Tensor, dim: int) -> Tensor:
    """Of a shape that broadcasts against `x`."""
    return along(positions(x.shape[dim], x), dim, x.dim())


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    later = rank - 1 - dim % rank
    return vector.reshape(vector.shape[0], *[1] * later) if later else vector


def count(mask: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    return mask.long().sum(dim, keepdim)


def wrap(index: Tensor, length: Any) -> Tensor:
    """Negative indices count from the end."""
    index = index.long()
    return torch.where(index < 0, index + length, index)


def at_least(index: Tensor, least: int) -> Tensor:
    """Not `clamp`, which some converters compute in floats and then refuse as an index."""
    return choose(index > least, index, least)


def group_of(places: Tensor, ends: Tensor) -> Tensor:
    """Which of the groups that lie end to end holds each place. One past the last end counts to the last group."""
    groups = count(places.unsqueeze(1) >= ends)
    return choose(groups < ends.shape[0], groups, groups - 1)


def flat(x: Tensor) -> Tensor:
    return x if x.dim() == 1 else x.reshape(x.numel())


def to_lanes(x: Tensor, dim: int) -> Tensor:
    """A matrix, with a row for each line of `x` along `dim`."""
    if not x.dim():
        return x.reshape(1, 1)
    x = move(x, dim, -1)
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def from_lanes(lanes: Tensor, like: Tensor, dim: int) -> Tensor:
    """Undo `to_lanes(like, dim)`. The lanes may have another length by now."""
    if not like.dim():
        return lanes.reshape(())
    others = [size for axis, size in enumerate(like.shape) if axis != dim % like.dim()]
    return move(lanes if like.dim() == 2 else lanes.reshape(*others, lanes.shape[-1]), -1, dim)


def move(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.dim()))
    order.insert(destination % x.dim(), order.pop(source))
    return permute(x, order)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(list(order))


def fill_like(x: Tensor, value: Any, shape: Sequence[Any] | None = None) -> Tensor:
    return torch.full(list(x.shape if shape is None else shape), value, dtype=x.dtype, device=x.device)


def choose(mask: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """`where`, with operands of one dtype. Many back ends have none for bool."""
    other = other if isinstance(other, Tensor) else fill_like(chosen, other, ())
    if chosen.dtype == torch.bool:
        return mask.logical_and(chosen).logical_or(mask.logical_not().logical_and(other))
    return torch.where(mask, chosen, other)
