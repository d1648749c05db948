"""Norms, by means over one axis. PyTorch's decompositions go through `var_mean`, or write in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.rewrite.axes import around, table, widen
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

aten = torch.ops.aten
Sizes = Sequence[int]


def _standardize(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last axis. Also returns the mean, and the reciprocal of the standard deviation."""
    x = widen(x)
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    scale = ((centred * centred).mean(-1, keepdim=True) + eps).rsqrt()
    return centred * scale, mean, scale


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sizes) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype).reshape(shape)
    return x if bias is None else x + bias.to(x.dtype).reshape(shape)


def _merge_last(x: Tensor, count: int) -> Tensor:
    return x.flatten(x.dim() - count)


@rule(aten.native_layer_norm.default)
def standardize_last_axes(x: Tensor, shape: Sizes, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    y, mean, scale = _standardize(_merge_last(x, len(shape)), eps)
    kept = (*x.shape[: -len(shape)], *[1] * len(shape))
    return _scale_and_shift(y, weight, bias, [-1]).reshape(x.shape), mean.reshape(kept), scale.reshape(kept)


@rule(aten.rms_norm.default)
def divide_by_root_mean_square(x: Tensor, shape: Sizes, weight: Tensor | None, eps: float | None) -> Tensor:
    require(x.is_floating_point(), "it is not of real numbers")
    rows = widen(_merge_last(x, len(shape)))
    scale = ((rows * rows).mean(-1, keepdim=True) + (torch.finfo(rows.dtype).eps if eps is None else eps)).rsqrt()
    return _scale_and_shift(rows * scale, weight, None, [-1]).reshape(x.shape)


@rule(aten.group_norm.default)
def normalize_a_flat_copy(x: Tensor, *options: Any) -> Any:
    """PyTorch would clone the input, and XNNPACK cannot return both a value and its clone."""
    require(not x.is_contiguous(), "")
    return aten.group_norm(x.flatten().view(x.shape), *options)


@rule(aten.native_group_norm.default)
def standardize_groups(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    y, mean, scale = _standardize(x.reshape(batch, groups, channels // groups * area), eps)
    y = _scale_and_shift(y.reshape(batch, channels, area), weight, bias, (channels, 1))
    return y.reshape(x.shape), mean.reshape(batch, groups), scale.reshape(batch, groups)


@rule(aten.instance_norm.default)
def normalize_each_channel(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, uses_input: bool, momentum: float, eps: float, _: bool
) -> Any:
    if not uses_input:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]
    require(mean is None and variance is None, "it updates its running statistics")
    return _scale_and_shift(_standardize(around(x, 1), eps)[0], weight, bias, (-1, 1)).reshape(x.shape)


@rule(aten._native_batch_norm_legit_no_training.default)
def apply_running_statistics(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    scale, shape = (widen(variance) + eps).rsqrt(), (-1, *[1] * (x.dim() - 2))
    centred = widen(x) - widen(mean).reshape(shape)
    y = _scale_and_shift(centred, scale if weight is None else scale * widen(weight), bias, shape)
    if x.device.type != "cpu":
        return y, mean.clone(), scale
    nothing = table(_no_statistics, like=x)
    return y, nothing, nothing


def _no_statistics() -> Tensor:
    return torch.zeros(0)


@rule(aten._native_batch_norm_legit.no_stats)
def standardize_channels(
    x: Tensor, weight: Any, bias: Any, is_training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    require(is_training, "it has no statistics")
    channels = around(x, 1).transpose(0, 1)
    y, mean, scale = _standardize(channels.flatten(1), eps)
    y = _scale_and_shift(y, weight, bias, (-1, 1)).reshape(channels.shape).transpose(0, 1)
    return y.reshape(x.shape), mean.reshape(-1), scale.reshape(-1)


@rule(aten._weight_norm.default)
def scale_to_length(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    """A `dim` of -1 stands for the whole tensor."""
    wide = widen(direction)
    rows = wide.reshape(1, 1, -1) if dim == -1 else around(wide, dim % wide.dim())
    require(length.numel() == rows.shape[1], "its lengths are broadcast")
    norms = (rows * rows).sum((0, 2), keepdim=True).sqrt()
    return (rows * (widen(length).reshape(norms.shape) / norms)).reshape(direction.shape)
