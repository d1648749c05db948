"""The constants of a transform, computed in float64 from exponents that are first reduced exactly."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Stage(NamedTuple):
    """Of the `radix` bins that a stage could give, it gives the first `bins`, in one part or two."""

    radix: int
    bins: int
    parts: int = 2
    mirrors: bool = False  # whether its upper half is conjugated, to stand for the bins that mirror it


Stages = tuple[Stage, ...]


def roots(exponents: Tensor, n: int) -> Tensor:
    """exp(2πi · exponents / n). The zeros are exact, so that a bin which must be real is."""
    reduced = exponents % n
    angles = reduced.double() * (2 * math.pi / n)
    cos = torch.where((4 * reduced == n) | (4 * reduced == 3 * n), 0.0, angles.cos())
    return torch.complex(cos, torch.where(2 * reduced == n, 0.0, angles.sin()))


def _frequencies(done: Stages) -> tuple[Tensor, int]:
    """The frequency that each row holds after these stages, and their length. The first digit varies slowest."""
    found, place = torch.zeros(1, dtype=torch.int64), 1
    for stage in done:
        found, place = (found[:, None] + place * torch.arange(stage.bins)).flatten(), place * stage.radix
    return found, place


def matrices(done: Stages, stage: Stage, sign: int, scale: float, reads: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """A stage's matrices, one for each frequency so far, with that frequency's twiddle factors folded in.

    Columns are (part, sample) for `reads` = (parts, samples). Rows are (bin, part).
    """
    (parts, samples), (frequencies, length) = reads, _frequencies((*done, stage))
    w = scale * roots(sign * frequencies[:, None] * torch.arange(samples), length)
    blocks = torch.stack([torch.stack([w.real, -w.imag], 1), torch.stack([w.imag, w.real], 1)], 1)
    if stage.mirrors:
        blocks[2 * frequencies >= length, 1] *= -1
    return (blocks[:, : stage.parts, :parts] + 0.0).reshape(-1, stage.bins * stage.parts, parts * samples).to(dtype)


def matrix(stage: Stage, sign: int, scale: float, reads: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """A whole transform, for rows to be multiplied by."""
    return matrices((), stage, sign, scale, reads, dtype)[0].t()


def twiddles(done: Stages, radix: int, sign: int, part: int, dtype: torch.dtype) -> Tensor:
    frequencies, length = _frequencies(done)
    w = roots(sign * frequencies[:, None] * torch.arange(radix), length * radix)
    return torch.view_as_real(w)[..., part].to(dtype)


def order(stages: Stages, bins: int) -> Tensor:
    """For each bin, the row that holds it, or else its mirror image."""
    frequencies, length = _frequencies(stages)
    rows, wanted = torch.full((length,), -1), torch.arange(bins)
    rows[frequencies] = torch.arange(len(frequencies))
    return torch.where(rows[wanted] >= 0, rows[wanted], rows[-wanted])


def _chirp(n: int, sign: int, places: Tensor) -> Tensor:
    return roots(sign * places * places, 2 * n)


def chirp(n: int, sign: int, count: int, part: int, dtype: torch.dtype) -> Tensor:
    return torch.view_as_real(_chirp(n, sign, torch.arange(count)))[..., part].to(dtype)


def chirp_spectrum(n: int, sign: int, count: int, padded: int, part: int, dtype: torch.dtype) -> Tensor:
    """Of Bluestein's kernel, which holds the lags below `count` and then, wrapped around, the negative ones."""
    lags = torch.arange(padded)
    spectrum = torch.fft.fft(_chirp(n, -sign, torch.where(lags < count, lags, lags - padded)))
    return torch.view_as_real(spectrum)[..., part].to(dtype)


def multiplicities(n: int, count: int, dtype: torch.dtype) -> Tensor:
    """For how many bins of the whole spectrum each bin of its half stands."""
    return torch.where(2 * torch.arange(count) % n == 0, 1, 2).to(dtype)
