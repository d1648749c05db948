"""Runs of bytes that are read, or computed, only when someone asks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmap import mmap

Bytes = bytes | bytearray | memoryview
CHUNK_BYTES = 1 << 20


class Blob(ABC):
    """Immutable bytes. Weights that share storage share one Blob, by identity."""

    size: int
    crc: int | None = None  # when set, `chunks` raises unless the bytes have this CRC-32

    @abstractmethod
    def chunks(self) -> Iterator[Bytes]:
        """Yield the bytes in order. A chunk is valid only until the next one is asked for."""

    def read(self) -> bytearray:
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
        return data

    def check(self) -> None:
        """Raise if the bytes are damaged."""
        if self.crc is not None:
            for _ in self.chunks():
                pass

    def map(self) -> bytearray | mmap | memoryview:
        """Return a private, writable buffer; where possible, it is paged in on demand."""
        return self.read()

    def map_unaligned(self) -> bytearray | mmap | memoryview:
        """Like `map`, for a reader that does not need elements to be aligned."""
        return self.map()

    def checksum(self) -> int:
        from zlib_ng.zlib_ng import crc32

        if self.crc is not None:
            return self.crc
        crc = 0
        for chunk in self.chunks():
            crc = crc32(chunk, crc)
        return crc


class MemoryBlob(Blob):
    def __init__(self, data: Bytes) -> None:
        self._data = data
        self.size = len(data)

    def chunks(self) -> Iterator[Bytes]:
        yield self._data


class ComputedBlob(Blob):
    """Bytes made anew on each read, so that a converted weight is never held in memory."""

    def __init__(self, size: int, produce: Callable[[], Iterable[Bytes]]) -> None:
        self.size = size
        self._produce = produce

    def chunks(self) -> Iterator[Bytes]:
        total = 0
        for chunk in self._produce():
            total += len(chunk)
            yield chunk
        if total != self.size:
            raise AssertionError(f"a blob declared {self.size} bytes and produced {total}")
