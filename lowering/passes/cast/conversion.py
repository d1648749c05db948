"""Convert one stored tensor, a slab at a time: once to measure it, and again when the file is written."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowering.archive.blobs import Blob, Bytes, ComputedBlob, MemoryBlob
from lowering.ir import elements
from lowering.ir.program import Data
from lowering.ir.types import DType
from lowering.passes.cast import formats
from lowering.passes.cast.formats import FORMATS, Floats

_SLAB = 1 << 16  # elements: a slab and its temporaries stay in the processor's cache


class OutOfRange(Exception):
    """The tensor holds a number that the storage dtype would turn into another altogether."""


class Converted(NamedTuple):
    """Both blobs are dense, with their axes in the order that the source has in memory."""

    blob: Blob
    scales: Blob | None
    error: float  # the norm of the change, over the norm of the tensor


def convert(source: Data, storage: DType, channels: tuple[int, ...] | None) -> Converted:
    """`source` has its axes in memory order. `channels` are the axes along which the scale varies, if it has one."""
    with np.errstate(all="ignore"):
        return _Conversion(source, storage, channels).run()


class _Conversion:
    def __init__(self, source: Data, storage: DType, channels: tuple[int, ...] | None) -> None:
        self._source, self._storage, self._compute = source, storage, source.type.dtype
        sizes = source.type.sizes
        # Neighbouring axes that the scale treats alike are merged, so that a slab can be small.
        merged: list[tuple[int, bool]] = []
        for axis, size in enumerate(sizes):
            varies = axis in (channels or ())
            if merged and merged[-1][1] == varies:
                merged[-1] = merged[-1][0] * size, varies
            elif size > 1:
                merged.append((size, varies))
        self._shape = [size for size, _ in merged] or [1]
        self._shared = tuple(axis for axis, (_, varies) in enumerate(merged or [(1, False)]) if not varies)
        shape = [1 if axis in self._shared else size for axis, size in enumerate(self._shape)]
        self._scales: Floats | None = None if channels is None else np.zeros(shape, np.float32)

    def run(self) -> Converted:
        if self._scales is not None and 0 in self._shared:  # each scale depends on every slab
            peaks = self._scales
            for _, slab in self._slabs():
                np.maximum(peaks, self._peaks(slab), out=peaks)
            self._scales = formats.scales_for(peaks, self._storage, self._compute)
        change = total = 0.0
        for rows, slab in self._slabs():
            peaks = self._peaks(slab)
            if self._scales is not None and 0 not in self._shared:
                self._scales[rows] = formats.scales_for(peaks, self._storage, self._compute)
            restored = formats.decode(self._encode(rows, slab), self._storage).reshape(slab.shape)
            if self._scales is not None:
                restored *= self._scales[rows]
            restored -= slab
            unit = float(peaks.max())
            change, total = change + _square_sum(restored, unit), total + _square_sum(slab, unit)
        scales = None if self._scales is None else formats.encode(self._scales.ravel(), self._compute).tobytes()
        blob = ComputedBlob(self._source.type.numel * self._storage.itemsize, self._produce)
        return Converted(blob, None if scales is None else MemoryBlob(scales), sqrt(change / total) if total else 0.0)

    def _produce(self) -> Iterator[Bytes]:
        for rows, slab in self._slabs():
            with np.errstate(all="ignore"):
                codes = self._encode(rows, slab)
            yield codes.view(np.uint8).data

    def _slabs(self) -> Iterator[tuple[slice, Floats]]:
        """Each slab, after the rows of the scales that belong to it."""
        row = prod(self._shape[1:])
        step = max(1, _SLAB // row)
        for at, piece in enumerate(elements.pieces(self._source, step * row * self._compute.itemsize)):
            rows = slice(None) if 0 in self._shared else slice(at * step, (at + 1) * step)
            yield rows, formats.decode(piece, self._compute).reshape(-1, *self._shape[1:])

    def _peaks(self, slab: Floats) -> Floats:
        peaks: Floats = np.abs(slab).max(axis=self._shared, keepdims=True)
        peak, limit = float(peaks.max()), FORMATS[self._storage].largest
        if not np.isfinite(peak):
            raise OutOfRange("it holds a NaN, an infinity, or a number too large for float32")
        if self._scales is None and peak > limit:
            raise OutOfRange(f"it holds {peak:.6g}, and {self._storage} ends at {limit:.6g}")
        return peaks

    def _encode(self, rows: slice, slab: Floats) -> NDArray[Any]:
        if self._scales is not None:
            slab = slab / self._scales[rows]
            if self._storage is not DType.float8_e4m3fn:  # the others have room above the top
                np.clip(slab, -formats.top(self._storage), formats.top(self._storage), out=slab)
        return formats.encode(slab.ravel(), self._storage)


def _square_sum(slab: Floats, peak: float) -> float:
    """Float32 is quicker, and enough unless the squares would overflow or vanish."""
    flat = slab.ravel() if 1e-9 < peak < 1e9 else slab.ravel().astype(np.float64)
    return float(np.einsum("i,i", flat, flat))
