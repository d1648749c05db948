"""Read a stored tensor piece by piece, whatever its strides, so that memory does not grow with its size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from lowering.archive.blobs import CHUNK_BYTES, Bytes, ComputedBlob
from lowering.ir.program import Data
from lowering.ir.types import TensorType


def as_array(tensor_type: TensorType, memory: Any) -> Any:
    """A NumPy view of a tensor's mapped blob, with each element as raw bits. Only this imports NumPy."""
    import numpy as np

    size = tensor_type.dtype.itemsize
    layout: Any = (tensor_type.offset, *tensor_type.strides)
    offset, *strides = (number * size for number in layout)
    return np.ndarray(tensor_type.sizes, f"u{size}" if size <= 8 else f"V{size}", memory, offset, strides)


def row_major(data: Data) -> Iterator[Bytes]:
    """The elements in row-major order. A chunk is valid only until the next one is asked for."""
    tensor_type, blob = data
    if not tensor_type.numel:
        return
    if tensor_type.is_contiguous and tensor_type.nbytes == blob.size:
        yield from blob.chunks()
        return
    size, array = tensor_type.dtype.itemsize, as_array(tensor_type, blob.map())
    array = array.reshape(-1) if tensor_type.is_contiguous else array.squeeze()
    step = max(1, CHUNK_BYTES // (size * prod(array.shape[1:])))
    for start in range(0, len(array), step):
        yield array[start : start + step].tobytes()


def pieces(data: Data, size: int) -> Iterator[Bytes]:
    """The elements in row-major order, `size` bytes at a time; the last piece may be shorter."""
    piece, filled = memoryview(bytearray(min(size, data.type.nbytes))), 0
    for part in row_major(data):
        chunk = memoryview(part)
        while len(chunk):
            count = min(len(chunk), len(piece) - filled)
            piece[filled : filled + count] = chunk[:count]
            chunk, filled = chunk[count:], filled + count
            if filled == len(piece):
                yield piece
                filled = 0
    if filled:
        yield piece[:filled]


def trimmed(data: Data) -> Data:
    """The same tensor on a blob of its own, which holds only the bytes from its first element to its last."""
    tensor_type, blob = data
    end = tensor_type.extent
    size = replace(tensor_type, offset=0).extent
    if size == blob.size or end > blob.size:
        return data

    def produce() -> Iterator[Bytes]:
        memory = memoryview(blob.map())[end - size : end]
        yield from (memory[start : start + CHUNK_BYTES] for start in range(0, size, CHUNK_BYTES))

    return Data(replace(tensor_type, offset=0), ComputedBlob(size, produce))
