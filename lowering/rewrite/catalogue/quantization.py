"""Quantization as arithmetic, for targets with no kernel for it. Integer weights stay integers in the file.

The ops differ in whether they add the zero point before rounding or after, and each rule follows its own op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import choose, is_integer, scalar, widen
from lowering.rewrite.rules import require

Shape = Sequence[int]


def _decomposed(names: str) -> list[str]:
    return [f"quantized_decomposed.{name}" for name in names.split()]


def _like(parameter: Any, x: Tensor) -> Any:
    """A number, or a tensor of one element, as an operand beside `x`."""
    return parameter.reshape(()).to(x.dtype) if isinstance(parameter, Tensor) else parameter


def _along(parameter: Tensor, axis: int, x: Tensor) -> Tensor:
    return parameter.reshape([-1 if dim == axis % x.dim() else 1 for dim in range(x.dim())])


def _scale(x: Tensor, factor: Tensor) -> Tensor:
    dtype = torch.result_type(x, factor)
    return x.to(dtype) * factor.to(dtype)


def _shift(x: Tensor, zero: Tensor) -> Tensor:
    dtype = torch.result_type(x, zero)
    return x.to(dtype) + zero.to(dtype)


def _fake_quantize(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The values, and whether each lay within the range. A NaN takes the lowest code."""
    x = widen(x)
    scaled, offset = x * scale.float().reciprocal().to(x.dtype), zero.to(x.dtype)
    codes = (scaled + offset).round() if zero.is_floating_point() else scaled.round() + offset
    bounded = choose(codes >= low, codes, low).clamp(max=high)
    return (bounded - offset) * scale.float().to(x.dtype), bounded == codes


@rule(aten("fake_quantize_per_tensor_affine_cachemask"))
def fake_quantize_with_mask(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    scale = scale if isinstance(scale, Tensor) else torch.full((), scale, dtype=torch.float32, device=x.device)
    zero = zero if isinstance(zero, Tensor) else torch.full((), zero, dtype=torch.int32, device=x.device)
    return _fake_quantize(x, scale.reshape(()), zero.reshape(()).int(), low, high)


@rule(aten("fake_quantize_per_tensor_affine"))
def fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    return fake_quantize_with_mask(x, scale, zero, low, high)[0]


@rule(aten("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams"))
def fake_quantize_if_enabled(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    values, is_inside = fake_quantize_with_mask(x, scale, zero, low, high)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, values.to(x.dtype)), is_inside.logical_or(is_off)


@rule(aten("fake_quantize_per_channel_affine_cachemask"))
def fake_quantize_channels_with_mask(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    return _fake_quantize(x, _along(scale, axis, x), _along(zero, axis, x), low, high)


@rule(aten("fake_quantize_per_channel_affine"))
def fake_quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    return fake_quantize_channels_with_mask(x, scale, zero, axis, low, high)[0]


@rule(_decomposed("fake_quant_per_channel"))
def quantize_channels_and_back(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Tensor:
    scale, zero = _along(scale.float(), axis, x), _along(zero.int().float(), axis, x)
    return (((x * scale.reciprocal()).round() + zero).clamp(low, high) - zero) * scale


@rule(aten("_fake_quantize_learnable_per_tensor_affine"))
def fake_quantize_learnt(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, grad_factor: float) -> Tensor:
    return fake_quantize(x, scale[:1], zero[:1].round().clamp(low, high), low, high)


@rule(aten("_fake_quantize_learnable_per_channel_affine"))
def fake_quantize_learnt_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, grad_factor: float
) -> Any:
    return fake_quantize_channels(x, scale, zero.round().clamp(low, high).int(), axis, low, high)


@rule(_decomposed("quantize_per_tensor"))
def quantize(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    x = widen(x)
    inverse = widen(scale).reciprocal() if isinstance(scale, Tensor) else 1 / scale
    return torch.clamp((x * _like(inverse, x)).round() + _like(zero, x), _like(low, x), _like(high, x))


@rule(_decomposed("dequantize_per_tensor"))
def dequantize(codes: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: Any, result_dtype: torch.dtype) -> Tensor:
    x = codes.to(result_dtype)
    x = widen(x if type(zero) is int and zero == 0 else x - _like(zero, x))
    result: Tensor = x * _like(scale, x)
    return result


@rule(_decomposed("quantize_per_channel"))
def quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, dtype: Any) -> Tensor:
    return _shift(_scale(widen(x), _along(scale, axis, x).reciprocal()).round(), _along(zero, axis, x)).clamp(low, high)


@rule(_decomposed("dequantize_per_token"))
def dequantize_rows(codes: Tensor, scale: Tensor, zero: Tensor | None, low: int, high: int, *_: Any) -> Tensor:
    if zero is None:
        return _scale(codes, scale)
    dtype = torch.result_type(codes, zero)
    wraps = not dtype.is_floating_point and (not dtype.is_signed or high - low > torch.iinfo(dtype).max)
    if is_integer(codes) and is_integer(zero) and codes.itemsize <= 2 and not wraps:
        dtype = torch.float32  # exact, and more widely supported
        return _scale((codes.to(dtype) - zero.to(dtype)).to(scale.dtype), scale)
    return _scale(codes.to(dtype) - zero.to(dtype), scale)


@rule(_decomposed("dequantize_per_channel"))
def dequantize_channels(
    codes: Tensor, scale: Tensor, zero: Tensor | None, axis: int, low: int, high: int, dtype: Any, *, out_dtype: Any
) -> Tensor:
    zero = None if zero is None else _along(zero, axis, codes)
    return dequantize_rows(codes, _along(scale, axis, codes), zero, low, high)


@rule(_decomposed("quantize_per_token"))
def quantize_rows(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: Any) -> Tensor:
    return _shift(_scale(x, scale.reciprocal()), zero).round().clamp(low, high)


@rule(_decomposed("quantize_per_channel_group"))
def quantize_groups(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: Any, size: int) -> Tensor:
    groups = x.reshape(-1, min(size, x.shape[-1]))
    return quantize_rows(groups, scale.reshape(-1, 1), zero.reshape(-1, 1), low, high, dtype).reshape(x.shape)


@rule(_decomposed("dequantize_per_channel_group"))
def dequantize_groups(
    codes: Tensor, scale: Tensor, zero: Tensor | None, low: int, high: int, dtype: Any, size: int, out_dtype: Any
) -> Tensor:
    groups, zero = codes.reshape(-1, min(size, codes.shape[-1])), None if zero is None else zero.reshape(-1, 1)
    return dequantize_rows(groups, scale.reshape(-1, 1), zero, low, high).reshape(codes.shape)


def _span_with_zero(x: Tensor, dims: Shape, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amin([*dims], keepdim).clamp(max=0), x.amax([*dims], keepdim).clamp(min=0)


@rule(_decomposed("choose_qparams.tensor"))
def choose_from_the_span(x: Tensor, low: int, high: int, eps: float, dtype: Any, *, result_shape: Shape) -> Any:
    least, most = _span_with_zero(x.reshape(-1), [0], True)
    scale = widen((most - least) / float(high - low)).clamp(min=eps)
    zero = (low - (widen(least) / scale).round()).clamp(low, high)
    return scale.reshape(result_shape), zero.reshape(result_shape)


@rule(_decomposed("choose_qparams_symmetric.tensor"))
def choose_from_the_peak(x: Tensor, low: int, high: int, eps: float, dtype: Any, *, result_shape: Shape) -> Any:
    scale = widen(x.abs().amax() / ((high - low) / 2)).clamp(min=eps).reshape(result_shape)
    return scale, torch.full_like(scale, 128 if dtype == torch.uint8 else 0)


@rule(_decomposed("choose_qparams_per_token"))
def choose_from_each_peak(x: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    peak = x.abs().amax(-1, keepdim=True)
    scale = (peak.float() if x.dtype == torch.float16 else peak).clamp(min=1e-5) / 127
    return scale, torch.zeros_like(scale)


@rule(_decomposed("choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl"))
def choose_from_each_span(x: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    least, most = _span_with_zero(x, [-1], True)
    scale = ((most - least) / 255).clamp(min=torch.finfo(torch.float32).eps)
    bottom, top = least / scale, most / scale
    return scale, torch.where((bottom - 128) + (top + 127) > 0, -128 - bottom, 127 - top).clamp(-128, 127).round()


@rule(_decomposed("convert_element_type"))
def as_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _split_blocks(x: Tensor, block: Shape) -> tuple[Tensor, list[int], list[int]]:
    """`x` with axes that run within a block or across blocks, the former's places, and the shape of a parameter.

    Neighbours of one kind are merged, so that weights in groups and rows of activations both become matrices.
    """
    runs: list[tuple[bool, int]] = []
    for size, length in zip(x.shape, block, strict=True):
        for is_within, extent in ((False, 1 if is_certain(size == length) else size // length), (True, length)):
            if not is_certain(extent == 1):
                runs.append((is_within, extent * runs.pop()[1] if runs and runs[-1][0] == is_within else extent))
    if not any(is_within for is_within, _ in runs):
        runs.append((True, 1))
    within = [axis for axis, (is_within, _) in enumerate(runs) if is_within]
    return x.reshape([extent for _, extent in runs]), within, [1 if is_within else extent for is_within, extent in runs]


def _bound_codes(dtype: torch.dtype, low: Any, high: Any) -> tuple[int, int]:
    if low is None or high is None:
        require(dtype in (torch.uint8, torch.int8, torch.int16, torch.int32), f"its rule needs the range of {dtype}")
    return torch.iinfo(dtype).min if low is None else low, torch.iinfo(dtype).max if high is None else high


@rule("torchao.quantize_affine")
def quantize_blocks(
    x: Tensor, block: Shape, scale: Tensor, zero: Tensor | None, dtype: Any, low: Any, high: Any
) -> Any:
    blocks, _, shape = _split_blocks(x, block)
    codes = _scale(blocks, scale.reshape(shape).reciprocal()).round()
    codes = codes if zero is None else _shift(codes, zero.reshape(shape))
    return codes.clamp(*_bound_codes(dtype, low, high)).reshape(x.shape)


@rule("torchao.dequantize_affine")
def dequantize_blocks(
    codes: Tensor, block: Shape, scale: Tensor, zero: Any, *_: Any, result_dtype: Any, **__: Any
) -> Any:
    blocks, _within, shape = _split_blocks(codes.to(result_dtype), block)
    blocks = blocks if zero is None else blocks - zero.reshape(shape).to(result_dtype)
    return _scale(blocks, scale.reshape(shape)).reshape(codes.shape)


@rule("torchao.choose_qparams_affine")
def choose_for_blocks(
    x: Tensor, mapping: str, block: Shape, dtype: Any, low: Any, high: Any, eps: Any, *_: Any, result_shape: Shape
) -> tuple[Tensor, Tensor]:
    blocks, within, _shape = _split_blocks(x, block)
    least, most = (end.reshape(result_shape) for end in _span_with_zero(blocks, within, True))
    (low, high), eps = _bound_codes(dtype, low, high), torch.finfo(x.dtype).smallest_normal if eps is None else eps
    if mapping == "ASYMMETRIC":
        scale = ((most - least) / float(high - low)).clamp(min=eps)
        return scale, (scalar(low, x) - (least / scale).round()).clamp(low, high)
    if mapping == "SYMMETRIC":
        scale = torch.maximum(-least, most) / ((high - low) / 2)
    else:
        require(mapping == "SYMMETRIC_NO_CLIPPING_ERR", f"its rule knows no mapping {mapping}")
        below, above = least / float(low), most / float(high)
        scale = torch.where(below > above, below, above)
    return scale.clamp(min=eps), torch.full_like(scale, math.trunc((high + low + 1) / 2))
