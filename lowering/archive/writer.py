"""Write a zip as PyTorch reads it: stored members, aligned to 64 bytes, with zip64 where needed.

`zipfile` cannot align members, and would compute again each CRC that the reader has just checked.
Nothing written depends on the time or on the file's name, so equal members give equal bytes.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Mapping
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from lowering.archive import limits
from lowering.archive.blobs import Blob

ALIGNMENT = 64
ZIP64_FROM = 0xFFFFFFFF
_OVERFLOW = 0xFFFFFFFF
_FLUSH_BYTES = 16 << 20
_UTF8, _JANUARY_1980, _VERSION = 0x800, 0x21, 45
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CRC_AT = 14


def write_zip(file: BinaryIO, members: Mapping[str, Blob], root: str = "archive") -> None:
    """Write `members` under one folder into an empty, seekable file."""
    directory = bytearray()
    flusher = _Flusher(file)
    for name, blob in members.items():
        path, offset = f"{root}/{name}".encode(), file.tell()
        file.write(_local_header(path, offset, blob))
        crc = blob.crc or 0
        for chunk in blob.chunks():
            if blob.crc is None:
                crc = crc32(chunk, crc)
            for done in range(0, len(chunk), limits.TRANSFER_BYTES):
                file.write(memoryview(chunk)[done : done + limits.TRANSFER_BYTES])
            flusher.wrote(len(chunk))
        if blob.crc is None:
            end = file.tell()
            file.seek(offset + _CRC_AT)
            file.write(struct.pack("<I", crc))
            file.seek(end)
        directory += _central_header(path, offset, blob.size, crc)
    start = file.tell()
    file.write(directory)
    file.write(_pack_trailer(len(members), start, len(directory)))


def _zip64_field(*numbers: int) -> bytes:
    return struct.pack(f"<2H{len(numbers)}Q", 1, 8 * len(numbers), *numbers) if numbers else b""


def _local_header(path: bytes, offset: int, blob: Blob) -> bytes:
    large = blob.size >= ZIP64_FROM
    extra = _zip64_field(blob.size, blob.size) if large else b""
    padding = -(offset + _LOCAL.size + len(path) + len(extra) + 4) % ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    size = _OVERFLOW if large else blob.size
    fields = (_VERSION, _UTF8, 0, 0, _JANUARY_1980, blob.crc or 0, size, size, len(path), len(extra))
    return _LOCAL.pack(b"PK\x03\x04", *fields) + path + extra


def _central_header(path: bytes, offset: int, size: int, crc: int) -> bytes:
    extra = _zip64_field(*(number for number in (size, size, offset) if number >= ZIP64_FROM))
    size, offset = (_OVERFLOW if number >= ZIP64_FROM else number for number in (size, offset))
    fields = (_VERSION, _VERSION, _UTF8, 0, 0, _JANUARY_1980, crc, size, size, len(path), len(extra), 0, 0, 0, 0)
    return _CENTRAL.pack(b"PK\x01\x02", *fields, offset) + path + extra


def _pack_trailer(count: int, start: int, size: int) -> bytes:
    record = struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
    few = min(count, 0xFFFF)
    end = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, few, few, min(size, _OVERFLOW), min(start, _OVERFLOW), 0)
    return record + locator + end


class _Flusher:
    """Starts the disk on finished bytes, so that the closing sync overlaps the copy."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._pending = file, 0

    def wrote(self, count: int) -> None:
        self._pending += count
        if self._pending >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):  # only advice, and a buffer has no descriptor
                start = self._file.tell() - self._pending
                os.posix_fadvise(self._file.fileno(), start, self._pending, os.POSIX_FADV_DONTNEED)
            self._pending = 0
