"""Gaussian elimination, unrolled for a static size and vectorised over the batch. It needs no solver op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowering.passes.complex.number import Complex, broadcast, where


def part(z: Complex, rows: slice = slice(None), columns: slice = slice(None)) -> Complex:
    return z.map(lambda plane: plane[..., rows, columns])


def joined(blocks: Sequence[Complex], dim: int) -> Complex:
    blocks = [z for z in blocks if not (isinstance(z.shape[dim], int) and z.shape[dim] == 0)] or blocks[:1]
    if len(blocks) == 1:
        return blocks[0]
    return Complex(torch.cat([z.re for z in blocks], dim), torch.cat([z.im for z in blocks], dim))


def with_batch(z: Complex, batch: Sequence[Any]) -> Complex:
    return z.map(lambda plane: broadcast(plane, (*batch, *z.shape[-2:])))


class Eliminated(NamedTuple):
    rows: Complex  # L and U packed as LAPACK does, then what has become of the right-hand sides
    swaps: Tensor  # for each step, how far below the diagonal its pivot was found
    pivots: Complex


def eliminate(system: Complex) -> Eliminated:
    """`system` is a square matrix with any right-hand sides beside it. Pivots are chosen as LAPACK chooses them."""
    n, rest = system.shape[-2], system
    rows, swaps = [], []
    for step in range(n - 1):
        here, after = slice(step, step + 1), slice(step + 1, None)
        column = part(rest, columns=here)
        swaps.append(best := (column.re.abs() + column.im.abs()).argmax(-2, keepdim=True))
        rows.append(row := _row_at(rest, best))
        is_best = torch.arange(1, n - step, device=system.device).unsqueeze(1) == best
        rest = where(is_best, part(rest, slice(1)), part(rest, slice(1, None)))
        pivot = part(row, columns=here)
        factors = part(rest, columns=here) / where(_is_zero(pivot), 1.0, pivot)  # the column is all zeros then
        reduced = part(rest, columns=after) - factors * part(row, columns=after)
        rest = joined([part(rest, columns=slice(step)), factors, reduced], -1)
    rows.append(rest)
    swaps.append(torch.zeros((*system.shape[:-2], 1, 1), dtype=torch.int64, device=system.device))
    pivots = joined([part(row, columns=slice(step, step + 1)) for step, row in enumerate(rows)], -1)
    return Eliminated(joined(rows, -2), torch.cat(swaps, -1).squeeze(-2), pivots.map(lambda plane: plane.squeeze(-2)))


def _row_at(z: Complex, index: Tensor) -> Complex:
    return z.map(lambda plane: plane.gather(-2, index.expand(*index.shape[:-1], z.shape[-1])))


def _is_zero(z: Complex) -> Tensor:
    result: Tensor = (z.re == 0) & (z.im == 0)
    return result


def first_zero(pivots: Complex) -> Tensor:
    """LAPACK's `info`: the place of the first zero pivot, counted from 1, or 0 if there is none."""
    n = pivots.shape[-1]
    from_the_end = _is_zero(pivots) * torch.arange(n, 0, -1, dtype=torch.int32, device=pivots.device)
    info: Tensor = (n + 1 - from_the_end.amax(-1)) % (n + 1)
    return info


def substitute(triangle: Complex, sides: Complex, *, upper: bool, unit: bool = False) -> Complex:
    """Solve a triangular system. The other triangle is not read, nor the diagonal if it is `unit`."""
    n, solved = triangle.shape[-1], []
    for step in reversed(range(n)) if upper else range(n):
        here = slice(step, step + 1)
        unknown = part(sides, slice(-1, None) if upper else slice(1))
        solved.append(unknown if unit else unknown / part(triangle, here, here))
        if len(solved) < n:
            column = part(triangle, slice(step) if upper else slice(step + 1, None), here)
            sides = part(sides, slice(-1) if upper else slice(1, None)) - column * solved[-1]
    return joined(solved[::-1] if upper else solved, -2)


def factor_hermitian(a: Complex) -> tuple[Complex, Tensor]:
    """The lower Cholesky factor, from the lower triangle, and `info`."""
    columns, pivots = [], []
    for step in range(a.shape[-1]):
        pivots.append(pivot := a.re[..., :1, :1])
        root = pivot.sqrt()
        below = part(a, slice(1, None), slice(1)) / Complex(root)
        column = joined([Complex(root), below], -2)
        columns.append(column.map(partial(torch.constant_pad_nd, pad=(0, 0, step, 0))) if step else column)
        a = part(a, slice(1, None), slice(1, None)) - below * below.map(lambda plane: plane.transpose(-1, -2)).conj()
    is_positive = torch.cat(pivots, -1).squeeze(-2) > 0
    return joined(columns, -1), first_zero(Complex(is_positive.to(root.dtype)))
