"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.positions import (
    along,
    at_least,
    choose,
    fill_like,
    is_empty,
    positions,
    positions_along,
)
from lowering.rewrite.doubling import scan_by_doubling
from lowering.rewrite.rules import require

aten = torch.ops.aten
Parts = list[Tensor]
_LONGEST = 2**31  # of an axis whose size has no bound


def _span(parts: Parts, dim: int, start: int | None, stop: int | None) -> Parts:
    return [aten.slice(part, dim, start, stop) for part in parts]


def _join(spans: list[Parts], dim: int) -> Parts:
    return [torch.cat(pieces, dim) for pieces in zip(*spans, strict=True)]


def _scan(parts: Parts, dim: int, combine: Callable[[Parts, Parts], Parts]) -> Parts:
    """A dynamic length takes as many steps as its bound does."""
    x = parts[0]
    if not x.dim() or is_empty(x):
        return parts
    if type(length := x.shape[dim]) is int:
        return scan_by_doubling(parts, dim, length, combine, _span, _join)
    reach, places = 1, positions(length, x)
    while reach < _LONGEST and not is_certain(length <= reach):
        earlier = [part.index_select(dim, at_least(places - reach, 0)) for part in parts]
        has_earlier = along(places >= reach, dim, x.dim())
        parts = [choose(has_earlier, new, old) for new, old in zip(combine(earlier, parts), parts, strict=True)]
        reach *= 2
    return parts


def _accumulate(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """As PyTorch does, it accumulates narrow floats in float32."""
    x = x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x
    return _scan([x], dim, lambda earlier, later: [combine(earlier[0], later[0])])[0]


@rule(aten.cumsum.default)
def cast_before_summing(x: Tensor, dim: int, *, dtype: Any, result_dtype: Any) -> Tensor:
    require(dtype is not None or x.dtype != result_dtype or dim < 0, "it is in its plainest form")
    x = x.to(result_dtype)
    return (x if x.is_floating_point() else x.long()).cumsum(dim % x.dim()) if x.dim() else x


@rule(aten.cumsum.default)
def add_by_doubling(x: Tensor, dim: int, *, dtype: Any, result_dtype: Any) -> Tensor:
    return _accumulate(x.to(result_dtype), dim, torch.add)


@rule(aten.cumprod.default)
def multiply_by_doubling(x: Tensor, dim: int, *, dtype: Any, result_dtype: Any) -> Tensor:
    """It groups the factors in another way, which shows only if the product of some run of them overflows."""
    return _accumulate(x.to(result_dtype), dim, torch.mul)


def _add_exponentials(a: Tensor, b: Tensor) -> Tensor:
    gap = choose(a != b, (a - b).abs(), 0)  # two equal infinities are no distance apart
    return torch.maximum(a, b) + (gap * -1.0).exp().log1p()


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def add_exponentials_by_doubling(x: Tensor, dim: int) -> Tensor:
    return _accumulate(x, dim, _add_exponentials)


def _keep_better(is_as_good: Callable[[Tensor, Tensor], Tensor], earlier: Parts, later: Parts) -> Parts:
    """The later of two equals wins, and so does NaN."""
    wins = is_as_good(later[0], earlier[0])
    if later[0].is_floating_point():
        wins = wins.logical_or(later[0] != later[0])
    return [choose(wins, new, old) for new, old in zip(later, earlier, strict=True)]


def _run_extreme(x: Tensor, dim: int, is_as_good: Callable[[Tensor, Tensor], Tensor]) -> Parts:
    places = positions_along(x, dim).expand(x.shape) if x.dim() else fill_like(x.long(), 0)
    return _scan([x.int() if x.dtype == torch.bool else x, places], dim, partial(_keep_better, is_as_good))


@rule(aten.cummax.default)
def keep_maximum_by_doubling(x: Tensor, dim: int) -> Parts:
    return _run_extreme(x, dim, torch.ge)


@rule(aten.cummin.default)
def keep_minimum_by_doubling(x: Tensor, dim: int) -> Parts:
    return _run_extreme(x, dim, torch.le)
