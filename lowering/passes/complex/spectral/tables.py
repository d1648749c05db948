"""The constants of a transform, computed in float64 from exponents that are first reduced exactly."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def roots(exponents: Tensor, n: int) -> Tensor:
    """exp(2πi · exponents / n). The zeros are exact, so that a bin which must be real is."""
    reduced = exponents % n
    angles = reduced.double() * (2 * math.pi / n)
    cos = torch.where((4 * reduced == n) | (4 * reduced == 3 * n), 0.0, angles.cos())
    return torch.complex(cos, torch.where(2 * reduced == n, 0.0, angles.sin()))


def _frequencies(radices: Sequence[int]) -> Tensor:
    """The frequency that each row holds after these stages. The first stage's digit varies slowest."""
    found, place = torch.zeros(1, dtype=torch.int64), 1
    for radix in radices:
        found, place = (found[:, None] + place * torch.arange(radix)).flatten(), place * radix
    return found


def stage(
    done: tuple[int, ...],
    radix: int,
    sign: int,
    scale: float,
    reads: tuple[int, int],
    writes: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    """A stage's matrices, one for each frequency so far, with that frequency's twiddle factors folded in.

    Columns are (part, sample) for `reads` = (parts, samples). Rows are (bin, part) for `writes` = (bins, parts).
    """
    (parts_in, samples), (bins, parts_out), place = reads, writes, math.prod(done)
    frequencies = _frequencies(done)[:, None] + place * torch.arange(bins)
    w = scale * roots(sign * frequencies[..., None] * torch.arange(samples), place * radix)
    blocks = torch.stack([torch.stack([w.real, -w.imag], 2), torch.stack([w.imag, w.real], 2)], 2)
    return (blocks[:, :, :parts_out, :parts_in] + 0.0).reshape(place, bins * parts_out, -1).to(dtype)


def matrix(
    n: int, sign: int, scale: float, reads: tuple[int, int], writes: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """A whole transform, for rows to be multiplied by."""
    return stage((), n, sign, scale, reads, writes, dtype)[0].t()


def twiddles(done: tuple[int, ...], radix: int, sign: int, part: int, dtype: torch.dtype) -> Tensor:
    w = roots(sign * _frequencies(done)[:, None] * torch.arange(radix), math.prod(done) * radix)
    return torch.view_as_real(w)[..., part].to(dtype)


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
