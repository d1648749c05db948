"""Random numbers of one kind from those of another. The distribution is kept; the draws are the back end's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

_MOST_WHOLE_NUMBERS = 2**16  # of which float32's 24 random bits give each its chance to within half a percent


@rule(aten("rand_like.default"))
def draw_uniform_of_that_shape(x: Tensor, *, dtype: Any, result_dtype: torch.dtype) -> Tensor:
    return torch.rand(x.shape, dtype=result_dtype, device=x.device)


@rule(aten("randn_like.default"))
def draw_normal_of_that_shape(x: Tensor, *, dtype: Any, result_dtype: torch.dtype) -> Tensor:
    return torch.randn(x.shape, dtype=result_dtype, device=x.device)


@rule("prims.normal")
def scale_standard_normal(shape: Sequence[int], *, mean: Any, std: Any, dtype: torch.dtype, **options: Any) -> Tensor:
    require(options.get("generator") is None, "it has a generator of its own")
    scaled: Tensor = torch.randn(shape, dtype=dtype, device=options["device"]) * std + mean
    return scaled


@rule(aten("randn.default"))
def transform_two_uniforms(shape: Sequence[int], *, dtype: Any, device: Any, result_dtype: torch.dtype) -> Tensor:
    """Box and Muller's method. Both come from one op, which no converter can take for the same work twice."""
    require(result_dtype.is_floating_point, "")
    first, second = torch.rand((2, *shape), device=device).unbind()
    return ((1 - first).log() * -2).sqrt() * (second * (2 * math.pi)).cos()


@rule(aten("randint.default randint.low"))
def round_uniform_down(*bounds_and_shape: Any, dtype: Any, device: Any) -> Tensor:
    *bounds, shape = bounds_and_shape
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    is_few = type(low) is type(high) is int and high - low <= _MOST_WHOLE_NUMBERS
    require(is_few, "its rule needs a small, static range")
    whole: Tensor = (torch.rand(shape, device=device) * (high - low)).long() + low
    return whole


@rule(aten("rrelu.default"))
def leak_by_the_mean_slope(x: Tensor, lower: float, upper: float, is_training: bool) -> Tensor:
    require(not is_training, "it is in training mode")
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
