"""Convolutions. PyTorch turns every named form into `aten.convolution`, so the rules are for that."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from lowering.bridge.recorder import is_certain
from lowering.rewrite.axes import Window, add_patches, patches_of, windows_of
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

aten = torch.ops.aten
Sizes = Sequence[int]


class Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    windows: list[Window]
    is_transposed: bool
    output_padding: list[int]
    groups: int

    def apply(self, x: Tensor) -> Tensor:
        """By the op that has its name."""
        _, stride, padding, dilation = zip(*self.windows, strict=True)
        if self.is_transposed:
            op = getattr(torch, f"conv_transpose{len(stride)}d")
            settings: Any = (stride, padding, self.output_padding, self.groups, dilation)
        else:
            op, settings = getattr(torch, f"conv{len(stride)}d"), (stride, padding, dilation, self.groups)
        result: Tensor = op(x, self.weight, self.bias, *settings)
        return result

    def add_bias(self, y: Tensor, shape: Sizes) -> Tensor:
        y = y.reshape(*shape[:2], math.prod(shape[2:]))
        return (y if self.bias is None else y + self.bias.unsqueeze(1)).reshape(shape)


def _convolution_rule(function: Callable[[Tensor, Convolution, Sizes], Tensor]) -> Callable[..., Tensor]:
    """The function takes the input, the other arguments as one, and the result's shape."""

    def call(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, result_shape: Sizes) -> Tensor:
        stride, padding, dilation, is_transposed, extra, groups = settings
        rank = weight.dim() - 2
        windows = windows_of(rank, weight.shape[2:], stride, padding, dilation)
        extra = [extra[axis % len(extra)] if is_transposed else 0 for axis in range(rank)]
        return function(x, Convolution(weight, bias, windows, is_transposed, extra, groups), result_shape)

    call.__name__ = function.__name__
    return rule(aten.convolution.default)(call)


@rule(aten._convolution.default)
def without_kernel_hints(*args: Any) -> Any:
    return aten.convolution(*args[:9])


@rule(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding, aten._convolution_mode.default)
def pad_by_numbers(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: str, dilation: Sizes, groups: int
) -> Tensor:
    """Where "same" takes an odd amount, the extra element comes last."""
    windows = windows_of(weight.dim() - 2, weight.shape[2:], stride, [0], dilation)
    totals = [window.dilation * (window.size - 1) if padding == "same" else 0 for window in windows]
    if any(total % 2 for total in totals):
        x = pad(x, [amount for total in reversed(totals) for amount in (0, total % 2)])
    windows = [window._replace(padding=total // 2) for window, total in zip(windows, totals, strict=True)]
    return Convolution(weight, bias, windows, False, [], groups).apply(x)


@_convolution_rule
def named_convolution(x: Tensor, conv: Convolution, shape: Sizes) -> Tensor:
    return conv.apply(x)


@_convolution_rule
def one_product(x: Tensor, conv: Convolution, shape: Sizes) -> Tensor:
    """Each input is one patch, as in a vision tower."""
    axes = zip(x.shape[2:], conv.windows, strict=True)
    covers = all(is_certain(length == window.size) and is_certain(window.padding == 0) for length, window in axes)
    require(covers and conv.groups == 1 and not conv.is_transposed, "")
    return linear(x.flatten(1), conv.weight.flatten(1), conv.bias).reshape(shape)


@_convolution_rule
def convolve_one_row(x: Tensor, conv: Convolution, shape: Sizes) -> Tensor:
    require(x.dim() == 3, "")
    windows, extra = [Window(1, 1), *conv.windows], [0, *conv.output_padding]
    planar = conv._replace(weight=conv.weight.unsqueeze(2), windows=windows, output_padding=extra)
    return planar.apply(x.unsqueeze(2)).reshape(shape)


@_convolution_rule
def convolve_depth_as_channels(x: Tensor, conv: Convolution, shape: Sizes) -> Tensor:
    """One 2-D convolution, whose batch holds every depth of the result, and whose channels hold that depth's taps."""
    require(x.dim() == 5 and not conv.is_transposed, "")
    (batch, channels, depth, height, width), (deep, *windows) = x.shape, conv.windows
    taps = patches_of(x.reshape(batch * channels, depth, height * width), [deep, Window(1, 1)])
    taps = taps.reshape(batch, channels * deep.size, shape[2], height * width).transpose(1, 2)
    images = taps.reshape(batch * shape[2], channels * deep.size, height, width)
    y = conv._replace(weight=conv.weight.flatten(1, 2), windows=windows).apply(images)
    return y.reshape(batch, shape[2], shape[1], shape[3] * shape[4]).transpose(1, 2).reshape(shape)


@_convolution_rule
def multiply_patches(x: Tensor, conv: Convolution, shape: Sizes) -> Tensor:
    require(not conv.is_transposed, "")
    kernels = conv.weight.reshape(conv.groups, shape[1] // conv.groups, math.prod(conv.weight.shape[1:]))
    patches = patches_of(x.flatten(0, 1), conv.windows)
    return conv.add_bias(kernels @ patches.reshape(shape[0], conv.groups, kernels.shape[2], patches.shape[1]), shape)


@_convolution_rule
def add_products_as_patches(x: Tensor, conv: Convolution, shape: Sizes) -> Tensor:
    """Unlike a convolution of an input spread out with zeros, it takes no more products than the op does."""
    require(conv.is_transposed, "")
    inputs, taps, positions = x.shape[1] // conv.groups, math.prod(conv.weight.shape[1:]), math.prod(x.shape[2:])
    kernels = conv.weight.reshape(conv.groups, inputs, taps).transpose(1, 2)
    patches = kernels @ x.reshape(shape[0], conv.groups, inputs, positions)
    patches = patches.reshape(shape[0] * conv.groups * taps, positions)
    return conv.add_bias(add_patches(patches, conv.windows, x.shape[2:], shape[2:]), shape)
