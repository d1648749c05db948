"""Random access to a zip's bytes: an open file, or a buffer."""

from __future__ import annotations

import io
import mmap
import os
import stat
import weakref
from functools import cache
from typing import Any

from lowering.archive import limits
from lowering.archive.blobs import Bytes
from lowering.errors import BadInput

_MAP_FIXED = 0x10


class Source:
    """The descriptor stays open for as long as any member is in use, so the output may replace the input."""

    def __init__(self, label: str, origin: int | Bytes) -> None:
        self.label = label
        self._origin = origin
        if isinstance(origin, int):
            self.size = os.fstat(origin).st_size
            weakref.finalize(self, os.close, origin)
        else:
            self.size = len(origin)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Source:
        label = os.fspath(path)
        try:
            source = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise BadInput(f"{label}: {error.strerror}") from error
        mode = os.fstat(source).st_mode
        if not stat.S_ISREG(mode):
            os.close(source)
            raise BadInput(f"{label}: is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}")
        return cls(label, source)

    def read(self, start: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer), start)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, start: int) -> None:
        if start < 0 or start + len(buffer) > self.size:
            raise BadInput(f"{self.label}: the file is truncated")
        if not isinstance(self._origin, int):
            buffer[:] = memoryview(self._origin)[start : start + len(buffer)]
            return
        while len(buffer):
            try:
                count = os.preadv(self._origin, [buffer[: limits.TRANSFER_BYTES]], start)
            except OSError as error:
                raise BadInput(f"cannot read {self.label}: {error.strerror}") from error
            if not count:
                raise BadInput(f"{self.label}: the file was cut short while it was being read")
            buffer, start = buffer[count:], start + count

    def map(self, start: int, size: int) -> memoryview | None:
        """A copy-on-write mapping, or None where there can be none.

        Python's own mapping of a file holds a descriptor, and a model can have more weights than a process may
        have descriptors. So the file is laid over an anonymous mapping, which Python still unmaps.
        """
        import ctypes

        if not isinstance(self._origin, int):
            return None
        skip = start % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(-1, size + skip, flags=mmap.MAP_PRIVATE)
        except OSError:
            return None
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if _system_mmap()(address, len(pages), access, flags, self._origin, start - skip) != address:
            return None
        return memoryview(pages)[skip:]

    def stream(self) -> io.RawIOBase:
        return _Stream(self)


@cache
def _system_mmap() -> Any:
    from ctypes import CDLL, CFUNCTYPE, c_int, c_long, c_size_t, c_void_p

    return CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)(("mmap", CDLL(None)))


class _Stream(io.RawIOBase):
    """A source as `zipfile` reads it."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._source.size - self._position, 0)
        data = self._source.read(self._position, left if size < 0 else min(size, left)) if left else b""
        self._position += len(data)
        return data
