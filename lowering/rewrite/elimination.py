"""Gaussian elimination, unrolled for a static size and vectorised over the batch. It needs no solver op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Matrix = Any  # a real tensor, or what a subclass of `Elimination` computes on


class Eliminated(NamedTuple):
    rows: Matrix  # L and U packed as LAPACK does, then what has become of the right-hand sides
    swaps: Tensor  # for each step, how far below the diagonal its pivot was found
    pivots: Matrix


class Elimination:
    """On real tensors. For other numbers, override the methods down to `conjugate`."""

    def map(self, linear: Callable[[Tensor], Tensor], a: Matrix) -> Matrix:
        return linear(a)

    def cat(self, blocks: Sequence[Matrix], dim: int) -> Matrix:
        return torch.cat(list(blocks), dim)

    def where(self, condition: Tensor, a: Matrix | float, b: Matrix) -> Matrix:
        return torch.where(condition, a, b)

    def magnitude(self, a: Matrix) -> Any:
        return a.abs()

    def is_zero(self, a: Matrix) -> Any:
        return a == 0

    def real_part(self, a: Matrix) -> Any:
        return a

    def of_real(self, x: Tensor) -> Matrix:
        return x

    def conjugate(self, a: Matrix) -> Matrix:
        return a

    def part(self, a: Matrix, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        return self.map(lambda plane: plane[..., rows, columns], a)

    def join(self, blocks: Sequence[Matrix], dim: int) -> Matrix:
        blocks = [a for a in blocks if not (isinstance(a.shape[dim], int) and a.shape[dim] == 0)] or blocks[:1]
        return blocks[0] if len(blocks) == 1 else self.cat(blocks, dim)

    def eliminate(self, system: Matrix) -> Eliminated:
        """`system` is a square matrix with any right-hand sides beside it. Pivots are chosen as LAPACK chooses them."""
        part, n, rest = self.part, system.shape[-2], system
        rows, swaps = [], []
        for step in range(n - 1):
            here, after = slice(step, step + 1), slice(step + 1, None)
            swaps.append(best := self.magnitude(part(rest, columns=here)).argmax(-2, keepdim=True))
            rows.append(row := self._take_row(rest, best))
            is_best = torch.arange(1, n - step, device=system.device).unsqueeze(1) == best
            rest = self.where(is_best, part(rest, slice(1)), part(rest, slice(1, None)))
            pivot = part(row, columns=here)
            factors = part(rest, columns=here) / self.where(self.is_zero(pivot), 1.0, pivot)  # a column of zeros stays
            reduced = part(rest, columns=after) - factors * part(row, columns=after)
            rest = self.join([part(rest, columns=slice(step)), factors, reduced], -1)
        rows.append(rest)
        swaps.append(torch.zeros((*system.shape[:-2], 1, 1), dtype=torch.int64, device=system.device))
        pivots = self.join([part(row, columns=slice(step, step + 1)) for step, row in enumerate(rows)], -1)
        return Eliminated(
            self.join(rows, -2), torch.cat(swaps, -1).squeeze(-2), self.map(lambda plane: plane.squeeze(-2), pivots)
        )

    def _take_row(self, a: Matrix, index: Tensor) -> Matrix:
        return self.map(lambda plane: plane.gather(-2, index.expand(*index.shape[:-1], a.shape[-1])), a)

    def find_first_zero(self, pivots: Matrix) -> Tensor:
        """LAPACK's `info`: the place of the first zero pivot, counted from 1, or 0 if there is none."""
        n = pivots.shape[-1]
        from_the_end = self.is_zero(pivots) * torch.arange(n, 0, -1, dtype=torch.int32, device=pivots.device)
        info: Tensor = (n + 1 - from_the_end.amax(-1)) % (n + 1)
        return info

    def substitute(self, triangle: Matrix, sides: Matrix, *, upper: bool, unit: bool = False) -> Matrix:
        """Solve a triangular system. The other triangle is not read, nor the diagonal if it is `unit`."""
        part, n, solved = self.part, triangle.shape[-1], []
        for step in reversed(range(n)) if upper else range(n):
            here = slice(step, step + 1)
            unknown = part(sides, slice(-1, None) if upper else slice(1))
            solved.append(unknown if unit else unknown / part(triangle, here, here))
            if len(solved) < n:
                column = part(triangle, slice(step) if upper else slice(step + 1, None), here)
                sides = part(sides, slice(-1) if upper else slice(1, None)) - column * solved[-1]
        return self.join(solved[::-1] if upper else solved, -2)

    def factor_hermitian(self, a: Matrix) -> tuple[Matrix, Tensor]:
        """The lower Cholesky factor, from the lower triangle, and `info`."""
        part, columns, pivots = self.part, [], []
        for step in range(a.shape[-1]):
            pivots.append(pivot := self.real_part(a)[..., :1, :1])
            root = pivot.sqrt()
            below = part(a, slice(1, None), slice(1)) / self.of_real(root)
            column = self.join([self.of_real(root), below], -2)
            columns.append(self.map(partial(torch.constant_pad_nd, pad=(0, 0, step, 0)), column) if step else column)
            rest = part(a, slice(1, None), slice(1, None))
            a = rest - below * self.conjugate(self.map(lambda plane: plane.transpose(-1, -2), below))
        is_positive = torch.cat(pivots, -1).squeeze(-2) > 0
        return self.join(columns, -1), self.find_first_zero(self.of_real(is_positive.to(root.dtype)))


def narrow_to_batch(info: Tensor, batch: Sequence[Any]) -> Tensor:
    """One entry for each matrix of a batch, from one for each system that it was broadcast to."""
    kept = [slice(1) if isinstance(size, int) and size == 1 else slice(None) for size in batch]
    return info[(*[0] * (info.dim() - len(kept)), *kept)]
