"""Quicker forms of whole idioms, in complex ops that the rules then lower."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, linear, pad

from lowering.bridge.recorder import constant
from lowering.ir.graph import Node
from lowering.ir.ops import families
from lowering.ir.types import DType
from lowering.passes.complex.spectral import tables
from lowering.rewrite.axes import frames_of
from lowering.rewrite.editor import Editor

_MAGNITUDES = families.aten("abs absolute")
_LONGEST_DENSE = 512  # samples of a frame; beyond, the factored transform is quicker on every runtime


def apply(editor: Editor, chosen: Callable[[Node], bool], stft: str) -> None:
    for node in list(editor.program.graph.walk()):
        if (root := _find_squared_magnitude(node)) and chosen(root):
            if not any(map(editor.memory.is_pinned, (*root.operands, root.result, node.result))):
                editor.expand(node, _sum_squares, root.operands[0], inner=() if len(root.result.uses) > 1 else (root,))
        elif stft != "factored" and _can_be_dense(node) and chosen(node) and not editor.memory.is_pinned(node.result):
            names = "self", "n_fft", "hop_length", "win_length", "window", "normalized"
            mode = node.arg("pad_mode") if node.arg("center", False) else None
            editor.expand(node, _transform_densely, *map(node.arg, names), mode, stft, node.result.is_complex)


def _find_squared_magnitude(node: Node) -> Node | None:
    if node.op == "aten.mul.Tensor":
        is_square = node.arg("self") is node.arg("other")
    else:
        is_square = node.op == "aten.square.default" or (
            node.op == "aten.pow.Tensor_Scalar" and node.arg("exponent") == 2
        )
    root = node.operands[0].producer if is_square else None
    if root is None or root.packet not in _MAGNITUDES or root.annotations or root.result.mentions:
        return None
    return root if root.operands[0].is_complex and root.result.tensor.dtype is node.result.tensor.dtype else None


def _sum_squares(z: Tensor) -> Tensor:
    """A magnitude guards against overflow, which is needless if it is squared at once."""
    return z.real * z.real + z.imag * z.imag


def _can_be_dense(node: Node) -> bool:
    if node.packet != "aten.stft" or node.arg("onesided") is False or node.arg("align_to_window", None):
        return False
    tensors = [value.tensor for value in node.operands if value.is_tensor]
    is_plain = len(tensors) == len(node.operands) and all(tensor.dtype is DType.float32 for tensor in tensors)
    return is_plain and node.arg("n_fft") <= _LONGEST_DENSE and 0 not in node.result.tensor.shape


def _basis(n: int, part: int, scale: float) -> Tensor:
    roots = tables.roots(-torch.arange(n // 2 + 1)[:, None] * torch.arange(n), n)
    return (torch.view_as_real(roots)[..., part] * scale + 0.0).float()


def _transform_densely(
    signal: Tensor, n: int, hop: Any, width: Any, window: Any, normalized: bool, mode: Any, form: str, is_complex: bool
) -> Tensor:
    """The window goes into the two kernels, which are then constants that fold."""
    hop, width = hop or n // 4, width or n
    x = signal.reshape(-1, 1, signal.shape[-1])
    x = pad(x, (n // 2, n // 2), mode) if mode else x
    kernels = [
        constant("stft_basis", _basis, n, part, n**-0.5 if normalized else 1.0, device=x.device) for part in (0, 1)
    ]
    if window is not None or width < n:
        window = torch.ones(width, device=x.device) if window is None else window
        window = window if width == n else pad(window, ((n - width) // 2, n - width - (n - width) // 2))
        kernels = [kernel * window for kernel in kernels]
    is_one_signal = type(x.shape[0]) is int and x.shape[0] == 1
    if form == "product" and is_one_signal and type(x.shape[-1]) is int:
        frames = frames_of(x.reshape(-1), n, hop)
        parts = [linear(kernel, frames) for kernel in kernels]
    else:
        parts = _convolve(x, kernels, hop)
    parts = [part.reshape(*signal.shape[:-1], *part.shape[-2:]) for part in parts]
    return torch.complex(*parts) if is_complex else torch.stack(parts, -1)


def _convolve(x: Tensor, kernels: list[Tensor], hop: int) -> list[Tensor]:
    """Runs of samples become channels, since kernels for one input channel are slow."""
    (bins, n), length = kernels[0].shape, x.shape[-1]
    run = math.gcd(n, hop) if type(length) is int else 1
    if run > 1:
        x = (
            (x[..., : length // run * run] if length % run else x)
            .reshape(x.shape[0], length // run, run)
            .transpose(1, 2)
        )
    kernels = [kernel.reshape(bins, n // run, run).transpose(1, 2).contiguous() for kernel in kernels]
    return [conv1d(x, kernel, stride=hop // run) for kernel in kernels]
