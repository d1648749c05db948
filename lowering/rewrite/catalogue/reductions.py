"""Reductions: other spellings of their axes, and each by `sum` or `amax`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.makers import follows_reduction
from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import constant, is_certain
from lowering.ir.graph import Node
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import general, rule
from lowering.rewrite.catalogue.logic import truth_of
from lowering.rewrite.catalogue.numerics import choose, scalar, widen
from lowering.rewrite.rules import Match, adjustment, require

Dims = int | list[int] | tuple[int, ...] | None
Shape = list[int] | tuple[int, ...]
_EXACT_IN_FLOAT32 = 2**24
_MOST_DIFFERENCES = 2**26  # elements in the tensor of all pairs that a distance is summed from


def _name_axes(x: Tensor, dims: Dims) -> tuple[Tensor, list[int]]:
    """No dims means all. A 0-d tensor is given an axis."""
    x = x if x.dim() else x.reshape(1)
    named = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return x, sorted(dim % x.dim() for dim in named)


def _as_rows(x: Tensor, dims: Dims) -> Tensor:
    """A matrix with a row for each element of the result."""
    x, axes = _name_axes(x, dims)
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    sizes = [math.prod(x.shape[axis] for axis in group) for group in (kept, axes)]
    return (x if kept + axes == list(range(x.dim())) else x.permute(kept + axes)).reshape(sizes)


def _declare_spellings(names: str, reduce: Callable[..., Tensor]) -> None:
    @rule(aten(names))
    def keep_the_axes(
        x: Tensor, dims: Dims = None, keepdim: bool = False, *, result_shape: Shape, result_dtype: Any, **_: Any
    ) -> Tensor:
        x, axes = _name_axes(x.to(result_dtype), dims)
        return reduce(x, axes, keepdim=True).reshape(result_shape)

    @rule(aten(names))
    def reduce_rows(
        x: Tensor, dims: Dims = None, keepdim: bool = False, *, result_shape: Shape, result_dtype: Any, **_: Any
    ) -> Tensor:
        return reduce(_as_rows(x.to(result_dtype), dims), [1], keepdim=True).reshape(result_shape)


_declare_spellings("sum.default sum.dim_IntList", torch.sum)
_declare_spellings("mean.default mean.dim", torch.mean)
_declare_spellings("amax.default max.default", torch.amax)
_declare_spellings("amin.default min.default", torch.amin)


def _count(x: Tensor, dims: Dims) -> int:
    x, axes = _name_axes(x, dims)
    return math.prod(x.shape[axis] for axis in axes)


@rule(aten("mean.default mean.dim"))
def divide_the_sum(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None) -> Tensor:
    return widen(x.to(dtype or x.dtype)).sum(dims, keepdim) / _count(x, dims)


def on_flat_operands(op: str, given: dict[str, Any], shape: Shape) -> Any:
    """A 0-d tensor stays one, since with an axis it would have another say in the result's dtype."""
    divisor = given["other"] if op in aten("div.Tensor div.Scalar") else None
    if type(divisor) in (int, float) or (isinstance(divisor, Tensor) and not divisor.dim()):
        x = widen(given["self"])  # a quotient by a scalar would be moved back through the reshape
        x = x if x.is_floating_point() or x.is_complex() else x.float()
        return x * scalar(divisor, x).to(x.dtype).reciprocal()
    flat = {name: x.expand(shape).reshape(-1) for name, x in given.items() if isinstance(x, Tensor) and x.dim()}
    return operators.call(op, (), given | flat).reshape(shape)


@general(order=-10)
def _part_from_reductions(node: Node, memory: Memory) -> Match | None:
    """A back end that fuses an op into the reduction before it may take the wrong axis for the channels."""
    return adjustment(on_flat_operands, node, node.result.tensor.shape) if follows_reduction(node) else None


@rule(aten("amin.default"))
def mirror_amax(x: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    return _mirror(_mirror(x).amax(dims, keepdim))


def _mirror(x: Tensor) -> Tensor:
    """Reverse the order of the values. Negation would overflow for the lowest integer."""
    return -x if x.is_floating_point() else x.bitwise_not()


@rule(aten("any.default any.dim any.dims"))
def count_the_true(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if isinstance(dims, Sequence) and not dims:  # for `any` and `all` alone, this means no axis
        return truth_of(x).clone()
    return truth_of(x).float().sum(dims, keepdim) > 0


@rule(aten("all.default all.dim all.dims"))
def count_the_false(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return count_the_true(truth_of(x).logical_not(), dims, keepdim).logical_not()


@rule(aten("count_nonzero"))
def sum_the_truth(x: Tensor, dims: Dims) -> Tensor:
    is_exact = is_certain(_count(x, dims) <= _EXACT_IN_FLOAT32)
    return truth_of(x).to(torch.float32 if is_exact else torch.int64).sum(dims)


@rule(aten("prod.default prod.dim_int"))
def multiply_halves(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, result_shape: Shape, result_dtype: Any, **_: Any
) -> Tensor:
    rows = widen(_as_rows(x.to(result_dtype), dim))
    require(isinstance(rows.shape[1], int), "its rule needs a static length")
    while (length := rows.shape[1]) != 1:
        if length % 2 or not length:
            rows = torch.cat([rows, rows.new_ones(rows.shape[0], 1)], 1)
        else:
            rows = rows[:, : length // 2] * rows[:, length // 2 :]
    return rows.reshape(result_shape)


@rule(aten("var.correction"))
def average_squared_deviations(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    require(x.is_floating_point(), "")
    deviations = widen(x) - widen(x).mean(dims, keepdim=True)
    correction = 1 if correction is None else correction
    freedom = torch.full((), _count(x, dims), dtype=deviations.dtype, device=x.device) - correction
    return (deviations * deviations).sum(dims, keepdim) / freedom.clamp(min=0)


@rule(aten("std.correction"))
def root_of_variance(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return widen(x).var(dims, correction=correction, keepdim=keepdim).sqrt()


@rule(aten("var_mean.correction"))
def variance_and_mean(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.var(dims, correction=correction, keepdim=keepdim), x.mean(dims, keepdim)


@rule(aten("std_mean.correction"))
def deviation_and_mean(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.std(dims, correction=correction, keepdim=keepdim), x.mean(dims, keepdim)


@rule(aten("max.dim"))
def amax_and_argmax(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), (x.float() if x.dtype == torch.bool else x).argmax(dim, keepdim)


@rule(aten("min.dim"))
def amin_and_argmin(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), (x.float() if x.dtype == torch.bool else x).argmin(dim, keepdim)


@rule(aten("argmax.default"))
def argmax_of_rows(x: Tensor, dim: int | None, keepdim: bool, *, result_shape: Shape) -> Tensor:
    return _as_rows(x, dim).argmax(1, keepdim=True).reshape(result_shape)


@rule(aten("argmax.default"))
def first_place_of_the_largest(x: Tensor, dim: int | None, keepdim: bool, *, result_shape: Shape) -> Tensor:
    rows = _as_rows(x, dim)
    length, is_largest = rows.shape[1], rows == rows.amax(1, keepdim=True)
    dtype = torch.float32 if is_certain(length <= _EXACT_IN_FLOAT32) else torch.int64
    places = torch.arange(length, dtype=dtype, device=x.device)
    is_largest = is_largest.logical_or(rows.isnan()) if x.is_floating_point() else is_largest
    return choose(is_largest, places, length).amin(1, keepdim=True).reshape(result_shape)


@rule(aten("argmin.default"))
def mirror_argmax(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _mirror(x).argmax(dim, keepdim)


def _measure(differences: Tensor, p: float) -> Tensor:
    require(not is_certain(differences.numel() > _MOST_DIFFERENCES), "the differences of all its pairs are too many")
    norm: Tensor = differences.sum(-1) if is_certain(differences.shape[-1] == 0) else differences.norm(p, dim=-1)
    return norm


@rule(aten("_cdist_forward"))
def norm_of_differences(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _measure(a.unsqueeze(-2) - b.unsqueeze(-3), p)


def _list_pairs(count: int, side: int) -> Tensor:
    return torch.triu_indices(count, count, 1)[side].clone()


@rule(aten("_pdist_forward"))
def norm_of_pairs(x: Tensor, p: float) -> Tensor:
    count = x.shape[0]
    require(
        isinstance(count, int) and count * count <= _MOST_DIFFERENCES, "its rule needs a small, static number of rows"
    )
    first, second = (x.index_select(0, constant("pairs", _list_pairs, count, side, device=x.device)) for side in (0, 1))
    return _measure(first - second, p)
