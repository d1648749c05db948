"""One discrete Fourier transform along the last axis, from real matrix products.

A long one is Cooley and Tukey's, with time as the outermost axis and the batch as the innermost. A stage is then
one `bmm`, whose result is already laid out for the next: data moves only at the two ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowering.bridge.recorder import constant, is_certain, note
from lowering.errors import CannotLower
from lowering.passes.complex.number import Complex, product, where
from lowering.passes.complex.spectral import tables
from lowering.passes.complex.spectral.radices import LARGEST_PRIME, radices, smooth_length
from lowering.passes.complex.spectral.tables import Stage, Stages

FORWARD, INVERSE = -1, 1
LONGEST = 1 << 24  # tables are computed while lowering, in memory in proportion to the length
_ONE_MATRIX = 128 * 128  # samples times bins, up to which factoring does not pay
_FOLDED_TABLE = 1 << 18  # entries, up to which a stage's twiddle factors are folded into its matrices


class Transform(NamedTuple):
    """Bin k, for k < `bins`, is the sum over j of x[j] · exp(sign · 2πi · jk / n) / n ** power."""

    n: Any
    sign: int
    power: float
    bins: Any
    real: bool = False  # whether only the real part is wanted

    @property
    def parts(self) -> int:
        return 1 if self.real else 2


def check_lengths(*lengths: Any) -> None:
    """Before any table is computed. A dynamic length costs nothing until the program runs."""
    for n in lengths:
        if isinstance(n, int) and n > LONGEST:
            raise CannotLower(f"its length of {n:,} is over the limit of {LONGEST:,}")


def fit(x: Tensor, size: Any) -> Tensor:
    """Cut the last axis to `size`, or fill it with zeros, where which of the two may differ from call to call."""
    if is_certain(x.shape[-1] == size):
        return x
    if is_certain(x.shape[-1] <= size):
        return pad(x, (0, size - x.shape[-1]))
    return (x if is_certain(x.shape[-1] >= size) else pad(x, (0, size)))[..., :size]


def at_most(z: Complex, size: Any) -> Complex:
    return z if is_certain(z.shape[-1] <= size) else z.map(lambda plane: fit(plane, size))


def transform(z: Complex, how: Transform) -> Complex:
    """An input shorter than `how.n` counts as filled with zeros, at no cost."""
    z = at_most(z, how.n).to(torch.promote_types(z.dtype, torch.float32))
    if not isinstance(how.n, int):
        return _with_tables_in_graph(z, how)
    if not isinstance(z.shape[-1], int):
        z = z.map(lambda plane: fit(plane, how.n))
    factors = radices(how.n)
    if z.shape[-1] * how.bins <= _ONE_MATRIX or (factors and len(factors) == 1):
        return _by_one_matrix(z, how)
    result = _by_stages(z, how, factors) if factors else _by_convolution(z, how)
    if z.is_real and not how.real and not factors:  # the sign of a rounding error there would flip the bin's phase
        is_paired = _table("fft_multiplicities", tables.multiplicities, z, how.n, how.bins) > 1
        return where(is_paired, result, Complex(result.re))
    return result


def _table(name: str, make: Callable[..., Tensor], like: Complex | Tensor, *args: Any) -> Tensor:
    return constant(name, make, *args, like.dtype, device=like.device)


def _complex_table(name: str, make: Callable[..., Tensor], like: Complex | Tensor, *args: Any) -> Complex:
    return Complex(*(_table(name, make, like, *args, part) for part in (0, 1)))


def _planes(z: Complex) -> list[Tensor]:
    return [z.re] if z.is_real else [z.re, z.im]


def _join(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _result(flat: Tensor, z: Complex, how: Transform) -> Complex:
    """From bins, or their pairs, in order."""
    shape = (*z.shape[:-1], how.bins)
    return Complex(flat.reshape(shape)) if how.real else Complex.of_pairs(flat.reshape(*shape, 2))


def _by_one_matrix(z: Complex, how: Transform) -> Complex:
    planes = _planes(z)
    stage, reads = Stage(how.n, how.bins, how.parts), (len(planes), z.shape[-1])
    matrix = _table("fft_matrix", tables.matrix, z, stage, how.sign, how.n**-how.power, reads)
    return _result(_join(planes, -1).reshape(-1, matrix.shape[0]) @ matrix, z, how)


def _plan(z: Complex, how: Transform, factors: tuple[int, ...]) -> Stages:
    """Half of a real signal's first stage mirrors the other half, so the later stages can do without it."""
    first, *middle, last = factors
    between = (Stage(radix, radix) for radix in middle)
    if z.is_real and how.bins == how.n // 2 + 1 and last % 2 == 0:
        return Stage(first, first // 2 + 1), *between, Stage(last, last, how.parts, mirrors=True)
    return Stage(first, first), *between, Stage(last, -(-how.bins // (how.n // last)), how.parts)


def _by_stages(z: Complex, how: Transform, factors: tuple[int, ...]) -> Complex:
    stages, step = _plan(z, how, factors), how.n // factors[0]
    samples, rows = -(-z.shape[-1] // step), 1
    planes = [fit(plane, samples * step).reshape(-1, samples * step) for plane in _planes(z)]
    state, batch_first = _join(planes, 1), True  # (batch, part, time), and later (frequency, part, time, batch)
    for index, stage in enumerate(stages):
        done = stages[:index]
        reads = (2, stage.radix) if done else (len(planes), samples)
        state, written = state.t() if batch_first else state, stage.bins * stage.parts
        if batch_first := bool(done) and rows * math.prod(reads) * written > _FOLDED_TABLE:
            state = _twiddled_stage(state, done, stage, how.sign)
        else:
            scale = 1.0 if done else how.n**-how.power
            matrices = _table("fft_stage", tables.matrices, z, done, stage, how.sign, scale, reads)
            state = torch.bmm(matrices, state.reshape(rows, math.prod(reads), -1)).reshape(rows * written, -1)
        rows *= stage.bins
    # A gather, since back ends fuse a permutation of the digits with the transpose into one slow op.
    order = constant("fft_order", tables.order, stages, how.bins, device=z.device)
    if batch_first:
        return _result(state.reshape(-1, rows, how.parts).index_select(1, order), z, how)
    ordered = state.reshape(rows, -1).index_select(0, order).reshape(how.bins * how.parts, -1)
    return _result(ordered.t().contiguous(), z, how)


def _twiddled_stage(state: Tensor, done: Stages, stage: Stage, sign: int) -> Tensor:
    """A stage whose frequencies share one matrix. It returns the transpose of what the others do."""
    count, radix = math.prod(earlier.bins for earlier in done), stage.radix
    rows = state.reshape(count * 2 * radix, -1).t().reshape(-1, count, 2 * radix)
    twiddles = _complex_table("fft_twiddles", tables.twiddles, state, done, radix, sign)
    turned = Complex(rows[..., :radix], rows[..., radix:]) * twiddles
    matrix = _table("fft_matrix", tables.matrix, state, stage, sign, 1.0, (2, radix))
    return (torch.cat(turned.parts, -1).reshape(-1, 2 * radix) @ matrix).reshape(-1, count * matrix.shape[1])


def _by_convolution(z: Complex, how: Transform) -> Complex:
    """Bluestein's: with jk = (j² + k² - (k - j)²) / 2, the sum is a convolution, which any longer length can do."""
    assert how.n > LARGEST_PRIME
    samples = z.shape[-1]
    padded = smooth_length(samples + how.bins - 1)
    before, after = (_complex_table("fft_chirp", tables.chirp, z, how.n, how.sign, n) for n in (samples, how.bins))
    kernel = _complex_table("fft_chirp_spectrum", tables.chirp_spectrum, z, how.n, how.sign, how.bins, padded)
    spectrum = transform(z * before, Transform(padded, FORWARD, 0, padded)) * kernel
    result = transform(spectrum, Transform(padded, INVERSE, 1, how.bins)) * (after * how.n**-how.power)
    return Complex(result.re) if how.real else result


def _with_tables_in_graph(z: Complex, how: Transform) -> Complex:
    note("the length of a Fourier transform is dynamic, so its tables are computed in the graph at a cost of n²")
    n = torch.full((1,), how.n, dtype=torch.int64, device=z.device)
    times, bins = (torch.arange(size, device=z.device) for size in (z.shape[-1], how.bins))
    turns, length = times.unsqueeze(1) * bins % n, n.to(z.dtype)
    angles = torch.where(2 * turns > n, turns - n, turns).to(z.dtype) / length * (how.sign * 2 * math.pi)
    result = product(torch.matmul, z, Complex(angles.cos(), torch.where(2 * turns == n, 0.0, angles.sin())))
    result = Complex(result.re) if how.real else result
    return result / Complex(length.sqrt() if how.power == 0.5 else length) if how.power else result


def from_half_spectrum(z: Complex, n: Any, sign: int, power: float) -> Tensor:
    """The real signal whose spectrum starts so: each bin stands for its mirror image too."""
    z = at_most(z, n // 2 + 1)
    if isinstance(n, int) and isinstance(z.shape[-1], int):
        weights = _table("fft_multiplicities", tables.multiplicities, z, n, z.shape[-1])
    else:
        bins = torch.arange(z.shape[-1], device=z.device)
        weights = 1 + ((bins > 0) & (2 * bins < n)).to(z.dtype)
    signal: Tensor = transform(z * weights, Transform(n, sign, power, n, real=True)).re
    return signal
