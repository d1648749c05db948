"""A rank's part of a weight, read from the source file as it is written, a block at a time."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from lowering.analysis.sharding.placements import Placements, Rank
from lowering.archive.blobs import CHUNK_BYTES, Blob, Bytes, MemoryBlob
from lowering.ir.elements import as_array
from lowering.ir.program import Data
from lowering.ir.types import TensorType

_BLOCK_BYTES = 4 * CHUNK_BYTES
Runs = Sequence[Sequence[range]]  # for each dim, the entries that are kept


class SliceBlob(Blob):
    def __init__(self, whole: Data, runs: Runs) -> None:
        self._whole, self._runs = whole, runs
        self.size = prod(sum(map(len, kept)) for kept in runs) * whole.type.dtype.itemsize

    def chunks(self) -> Iterator[Bytes]:
        import numpy

        if not self.size:
            return
        memory = self._whole.blob.map_unaligned()
        array = as_array(self._whole.type, memory)
        pages = memory.obj if isinstance(memory, memoryview) else None
        for block, runs in _blocks(array.reshape(array.shape or (1,)), self._runs or [[range(1)]]):
            for dim, kept in enumerate(runs, 1):
                pieces = [block[(slice(None),) * dim + (slice(run.start, run.stop),)] for run in kept]
                block = pieces[0] if len(pieces) == 1 else numpy.concatenate(pieces, dim)
            yield block.tobytes()
            if isinstance(pages, mmap.mmap):
                pages.madvise(mmap.MADV_DONTNEED)  # the pages were only read, so the file still has them


def _blocks(array: Any, runs: Runs) -> Iterator[tuple[Any, Runs]]:
    """Some kept entries of the first dim at a time, with what to keep of their other dims."""
    row = array[:1].nbytes
    count = max(1, _BLOCK_BYTES // row)
    for run in runs[0]:
        for start in run[::count]:
            if row > _BLOCK_BYTES:
                yield from _blocks(array[start], runs[1:])
            else:
                yield array[start : min(start + count, run.stop)], runs[1:]


def part_of(whole: Data, placements: Placements, rank: Rank) -> Data:
    runs = [rank.runs(size, dim, placements) for dim, size in enumerate(whole.type.sizes)]
    dense = TensorType.dense(whole.type.dtype, [sum(map(len, kept)) for kept in runs])
    has_data = whole.blob.size >= whole.type.extent  # a weight on the meta device has none
    local = replace(whole.type, shape=dense.shape, strides=dense.strides, offset=0)
    return Data(local, SliceBlob(whole, runs) if has_data else MemoryBlob(b""))
