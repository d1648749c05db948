"""Comparisons, logic, and the bits of integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import constant
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import are_alike, choose, float_rule, is_integer, scalar
from lowering.rewrite.rules import require

Binary = Callable[[Tensor, Tensor], Tensor]


def truth_of(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else x != 0


def _declare_connective(name: str, synonyms: str, of_bits: Binary) -> None:
    """`of_bits` is the connective as arithmetic on zeros and ones. On bool, the `synonyms` mean the same."""
    logical, bitwise = getattr(torch, f"logical_{name}"), getattr(torch, f"bitwise_{name}")

    @rule(aten(f"__{name}__ bitwise_{name} {synonyms}"))
    def as_logical(a: Any, b: Any, *, result_dtype: torch.dtype) -> Any:
        like = a if isinstance(a, Tensor) else b
        require(result_dtype == like.dtype == torch.bool and are_alike(scalar(a, like), scalar(b, like)), "")
        return logical(scalar(a, like), scalar(b, like))

    @rule(aten(f"logical_{name}"))
    def compare_with_zero(a: Tensor, b: Tensor) -> Any:
        return logical(truth_of(a), truth_of(b))

    @rule(aten(f"logical_{name}"))
    def as_bitwise(a: Tensor, b: Tensor) -> Any:
        return bitwise(truth_of(a), truth_of(b))

    @rule(aten(f"logical_{name}"))
    def as_arithmetic(a: Tensor, b: Tensor) -> Tensor:
        return of_bits(truth_of(a).float(), truth_of(b).float()) > 0

    @rule(aten(f"bitwise_{name}.Tensor"))
    def bit_by_bit(a: Tensor, b: Tensor) -> Tensor:
        require(are_alike(a, b) and is_integer(a), "")
        weights = constant("bit_weights", _weigh_bits, a.dtype, device=a.device)
        return (of_bits(_split_bits(a, weights), _split_bits(b, weights)) * weights).sum(-1)


def _weigh_bits(dtype: torch.dtype) -> Tensor:
    """In two's complement, the last weight is negative."""
    return (1 << torch.arange(torch.iinfo(dtype).bits)).to(dtype)


def _split_bits(x: Tensor, weights: Tensor) -> Tensor:
    x = x.unsqueeze(-1)
    top = x < 0 if x.dtype.is_signed else x > torch.iinfo(x.dtype).max // 2
    return torch.cat([torch.div(x, weights[:-1], rounding_mode="floor") % 2, top.to(x.dtype)], -1)


@rule(aten("__and__.Scalar bitwise_and.Scalar"))
def keep_low_bits(x: Tensor, mask: Any) -> Tensor:
    require(is_integer(x) and type(mask) is int and 0 < mask < torch.iinfo(x.dtype).max and not mask & (mask + 1), "")
    result: Tensor = x % (mask + 1)
    return result


_declare_connective("and", "mul.Tensor minimum", lambda a, b: a * b)
_declare_connective("or", "add.Tensor maximum", lambda a, b: a + b - a * b)
_declare_connective("xor", "ne.Tensor", lambda a, b: a + b - a * b * 2)


@rule(aten("bitwise_not"))
def complement(x: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return x.logical_not()
    return scalar(-1 if x.dtype.is_signed else torch.iinfo(x.dtype).max, x) - x


@rule(aten("logical_not"))
def equals_zero(x: Tensor) -> Tensor:
    return (x.float() if x.dtype == torch.bool else x) == 0


def _power_of_two(x: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """2 ** count in the dtype of `x`, and whether the count lies within its bits."""
    count = scalar(count, x) if isinstance(x, Tensor) else count
    require(are_alike(x, count) and is_integer(x), "")
    weights, last = constant("bit_weights", _weigh_bits, x.dtype, device=x.device), torch.iinfo(x.dtype).bits - 1
    place = count.clamp(0, last)
    return weights.index_select(0, place.reshape(-1).long()).reshape(count.shape), place == count


@rule(aten("__lshift__ bitwise_left_shift"))
def multiply_by_power_of_two(x: Tensor, count: Any) -> Tensor:
    if type(count) is int and is_integer(x) and 0 <= count < torch.iinfo(x.dtype).bits - 1:
        return x * (1 << count)
    power, is_inside = _power_of_two(x, count)
    return choose(is_inside, x * power, 0)


@rule(aten("__rshift__ bitwise_right_shift"))
def divide_by_power_of_two(x: Tensor, count: Any) -> Tensor:
    if type(count) is int and is_integer(x) and 0 <= count < torch.iinfo(x.dtype).bits - 1:
        return torch.div(x, 1 << count, rounding_mode="floor")
    power, is_inside = _power_of_two(x, count)
    quotient = torch.div(x, power, rounding_mode="floor")
    return torch.where(is_inside.logical_and(power > 0), quotient, -(x < 0).to(x.dtype))


@rule(aten("where.self"))
def choose_by_logic(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    require(are_alike(condition, a, b), "")
    return condition.logical_and(a).logical_or(condition.logical_not().logical_and(b))


def _declare_comparison(name: str, equivalent: Binary) -> None:
    @rule(aten(f"{name}.Tensor"))
    def by_other_comparisons(a: Tensor, b: Tensor) -> Tensor:
        require(are_alike(a, b) and a.dtype != torch.bool, "")
        return equivalent(a, b)


# Each holds for NaN too.
_declare_comparison("ne", lambda a, b: (a == b).logical_not())
_declare_comparison("eq", lambda a, b: (a <= b).logical_and(a >= b))
_declare_comparison("lt", lambda a, b: b > a)
_declare_comparison("gt", lambda a, b: b < a)
_declare_comparison("le", lambda a, b: (a < b).logical_or(a == b))
_declare_comparison("ge", lambda a, b: (a > b).logical_or(a == b))


@rule(aten("isnan"))
def differs_from_itself(x: Tensor) -> Tensor:
    return x != x


@float_rule(aten("isinf"))
def has_infinite_magnitude(x: Tensor) -> Tensor:
    return x.abs() == math.inf


@float_rule(aten("isfinite"))
def has_finite_magnitude(x: Tensor) -> Tensor:
    return x.abs() < math.inf


@rule(aten("signbit"))
def is_below_zero(x: Tensor) -> Tensor:
    """The reciprocal tells -0 from 0. Arithmetic cannot read the sign of a NaN, which counts as positive."""
    return (x < 0).logical_or(x.reciprocal() < 0) if x.is_floating_point() else x < 0
