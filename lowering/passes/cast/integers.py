"""Round a matrix to integers with a scale for each group of a row, a slab of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowering.archive.blobs import Bytes, ComputedBlob, MemoryBlob
from lowering.ir import elements
from lowering.ir.program import Data
from lowering.ir.types import DType
from lowering.passes.cast import formats
from lowering.passes.cast.conversion import Converted, OutOfRange
from lowering.passes.cast.formats import FORMATS, Floats

_SLAB = 1 << 16  # elements
# A scale a little below the one that clips nothing makes all other steps finer. The best of these is taken.
_SHRINKS = {4: (1.0, 0.95, 0.9, 0.85, 0.8), 8: (1.0, 0.99, 0.98)}


class Grid(NamedTuple):
    """A weight as a matrix with a row for each output channel."""

    bits: int
    rows: int
    columns: int
    group: int  # the columns that share a scale

    @property
    def low(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def high(self) -> int:
        return -self.low - 1

    @property
    def is_packed(self) -> bool:
        """Then a byte holds column i in its low half and column i + columns / 2 in its high one, each plus 8."""
        return self.bits == 4 and self.columns % 2 == 0

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.rows, self.columns // 2 if self.is_packed else self.columns

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return (self.rows,) if self.group == self.columns else (self.rows, self.columns // self.group)


def convert(source: Data, grid: Grid) -> Converted:
    """`source` has its channel axes first."""
    scales = np.empty((grid.rows, grid.columns // grid.group, 1), np.float32)
    change = total = 0.0
    with np.errstate(all="ignore"):
        for rows, slab in _slabs(source, grid):
            scales[rows], errors = _choose_scales(slab, grid, source.type.dtype)
            change += float((errors * np.square(scales[rows], dtype=np.float64)).sum())
            total += float(np.einsum("ijk,ijk", slab, slab, dtype=np.float64))

    def produce() -> Iterator[Bytes]:
        for rows, slab in _slabs(source, grid):
            yield _encode(_round(slab / scales[rows], grid).reshape(len(slab), -1), grid).data

    blob = ComputedBlob(grid.rows * grid.stored_shape[1], produce)
    stored = formats.encode(scales.ravel(), source.type.dtype)
    return Converted(blob, MemoryBlob(stored.view(np.uint8).data), sqrt(change / total) if total else 0.0)


def _slabs(source: Data, grid: Grid) -> Iterator[tuple[slice, Floats]]:
    step, dtype = max(1, _SLAB // grid.columns), source.type.dtype
    for at, piece in enumerate(elements.pieces(source, step * grid.columns * dtype.itemsize)):
        groups = formats.decode(piece, dtype).reshape(-1, grid.columns // grid.group, grid.group)
        yield slice(at * step, (at + 1) * step), groups


def _round(steps: Floats, grid: Grid) -> Floats:
    rounded: Floats = np.rint(steps).clip(grid.low, grid.high)
    return rounded


def _choose_scales(slab: Floats, grid: Grid, compute: DType) -> tuple[Floats, Floats]:
    """For each group, its scale, and its squared error in steps."""
    widest = np.maximum(slab.max(-1, keepdims=True) / grid.high, slab.min(-1, keepdims=True) / grid.low)
    if not np.isfinite(widest).all():
        raise OutOfRange("it holds a NaN, an infinity, or a number too large for float32")
    scales, errors = [], []
    for shrink in _SHRINKS[grid.bits]:
        scale = np.maximum(widest * np.float32(shrink), FORMATS[compute].smallest)
        # XNNPACK keeps the scales of groups in bfloat16.
        for dtype in (compute,) if grid.group == grid.columns else (DType.bfloat16, compute):
            scale = formats.decode(formats.encode(scale.ravel(), dtype), dtype).reshape(scale.shape)
        steps = slab / scale
        steps -= _round(steps, grid)
        scales.append(scale)
        errors.append(np.einsum("ijk,ijk->ij", steps, steps)[..., None])
    best = np.argmin([error * np.square(scale / scales[0]) for error, scale in zip(errors, scales, strict=True)], 0)
    return np.choose(best, scales), np.choose(best, errors)


def _encode(codes: Floats, grid: Grid) -> NDArray[Any]:
    if not grid.is_packed:
        return codes.astype(np.int8).view(np.uint8).ravel()
    low, high = np.split((codes + 8).astype(np.uint8), 2, -1)
    packed: NDArray[Any] = (low | high << 4).ravel()
    return packed
