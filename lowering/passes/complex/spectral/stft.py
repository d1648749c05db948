"""Rules for `stft` and `istft`. Frames are gathered and summed with ops that every back end has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowering.passes.complex.number import Complex
from lowering.passes.complex.spectral.fft import from_half, to_half, whole
from lowering.passes.complex.spectral.transform import FORWARD, INVERSE, fit
from lowering.passes.complex.table import current, rule
from lowering.rewrite.axes import frames_of

aten = torch.ops.aten


def _window(window: Complex | None, length: int, n_fft: int, like: Complex) -> Complex:
    """Centred among `n_fft` samples."""
    window = window or Complex(torch.ones(length, dtype=like.dtype, device=like.device))
    left = (n_fft - length) // 2
    return window if length == n_fft else window.map(lambda plane: pad(plane, (left, n_fft - length - left)))


def _overlap_add(frames: Tensor, hop: int, margins: tuple[int, int]) -> Tensor:
    """From (..., count, n_fft) to (..., time), less a margin at each end.

    Each frame is cut into hops, and piece i must move i hops on. A round moves the later half of the pieces
    onto the earlier half. No size is a product of dynamic ones, which back ends and tracers are slow to reason about.
    """
    n_fft = frames.shape[-1]
    pieces = -(-n_fft // hop)
    rows, length = fit(frames, pieces * hop), hop
    while pieces > 1:
        pieces = -(-pieces // 2)
        early, late = rows[..., : pieces * hop], fit(rows[..., pieces * hop :], pieces * hop)
        rows, length = pad(early, (0, 0, 0, pieces)) + pad(late, (0, 0, pieces, 0)), length + pieces * hop
    return rows.flatten(-2)[..., margins[0] : n_fft - length - margins[1] or None]


def _pad(x: Tensor, left: int, right: int, mode: str) -> Tensor:
    return pad(x.unsqueeze(0), (left, right), mode).squeeze(0)


@rule(aten.stft.center, always=True)
def stft(
    signal: Any,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Any,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Complex | Tensor:
    if onesided is None:
        onesided = not isinstance(signal, Complex) and not isinstance(window, Complex)
    hop, win_length, z = hop or n_fft // 4, win_length or n_fft, Complex.of(signal)
    margin = n_fft // 2 * 2 if center else n_fft - win_length if align_to_window else 0
    if margin:
        z = z.map(lambda plane: _pad(plane, margin // 2, margin - margin // 2, pad_mode))
    frames = z.map(lambda plane: frames_of(plane, n_fft, hop))
    if window is not None or win_length < n_fft:
        frames *= _window(None if window is None else Complex.of(window), win_length, n_fft, z)
    spectrum = (to_half if onesided else whole)(frames, [(-1, n_fft)], FORWARD, normalized / 2)
    pairs, (wanted,) = spectrum.pairs.transpose(-2, -3), current().wanted
    return Complex.of_pairs(pairs) if wanted and wanted.dtype.is_complex else pairs


@rule(aten.stft.default, always=True)
def stft_as_it_is(signal: Any, n_fft: int, hop: int | None, win_length: int | None, window: Any, *rest: Any) -> Any:
    return stft(signal, n_fft, hop, win_length, window, False, "constant", *rest)


@rule(aten.istft, always=True)
def istft(
    spectrum: Complex,
    n_fft: int,
    hop: int | None,
    win_length: int | None,
    window: Complex | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Any,
    return_complex: bool,
) -> Complex:
    """PyTorch raises an error where the windows' overlap sums to zero; here those samples are not finite."""
    hop, count, power = hop or n_fft // 4, spectrum.shape[-1], 0.5 if normalized else 1
    rows = spectrum.map(lambda plane: plane.transpose(-1, -2))
    frames = (whole if return_complex else from_half)(rows, [(-1, n_fft)], INVERSE, power)
    window = _window(window, win_length or n_fft, n_fft, spectrum)
    margin = n_fft // 2 if center else 0

    def summed(plane: Tensor) -> Tensor:
        return _overlap_add(plane, hop, (margin, margin if length is None else 0))

    def repeated(plane: Tensor) -> Tensor:
        """Core ML cannot expand to a size that comes from a division."""
        if type(count) is int:
            return plane.expand(count, n_fft)
        return torch.ones_like(frames.re.sum(0) if frames.re.dim() > 2 else frames.re) * plane

    envelope = (window * window).map(lambda plane: summed(repeated(plane)))
    signal = (frames * window).map(summed) / envelope
    return signal if length is None else signal.map(lambda plane: fit(plane, length))
