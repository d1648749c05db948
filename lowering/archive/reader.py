"""Open a zip and hand out its members as blobs that check their own CRC."""

from __future__ import annotations

import io
import mmap
import os
import stat
import struct
import weakref
import zipfile
from collections.abc import Iterator

from zlib_ng import zlib_ng

from lowering.archive.blobs import CHUNK_BYTES, Blob, Bytes
from lowering.errors import BadInput

_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Source:
    """Random access to a zip's bytes: an open file, or a buffer.

    The descriptor stays open for as long as any member is in use, so the output may replace the input.
    """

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
            count = os.preadv(self._origin, [buffer], start)
            if not count:
                raise BadInput(f"{self.label}: the file was cut short while it was being read")
            buffer, start = buffer[count:], start + count

    def map(self, start: int, size: int) -> memoryview | None:
        if not isinstance(self._origin, int):
            return None
        skip = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._origin, size + skip, access=mmap.ACCESS_COPY, offset=start - skip)
        return memoryview(pages)[skip:]

    def stream(self) -> io.BufferedIOBase:
        if isinstance(self._origin, int):
            return open(self._origin, "rb", closefd=False)
        return io.BytesIO(self._origin)


class Member(Blob):
    """One file of a zip."""

    # Each mapping holds a descriptor, and a small member is cheaper to read than to map.
    _MAP_FROM = 1 << 20

    def __init__(self, source: Source, info: zipfile.ZipInfo) -> None:
        self._source, self._info = source, info
        self._checked = False
        self.size, self.crc = info.file_size, info.CRC

    def _damaged(self, cause: str) -> BadInput:
        return BadInput(f"{self._source.label}: member {self._info.filename} is damaged: {cause}")

    def _start(self) -> int:
        offset = self._info.header_offset
        magic, name, extra = _LOCAL_HEADER.unpack(self._source.read(offset, _LOCAL_HEADER.size))
        if magic != b"PK\x03\x04":
            raise self._damaged("its header is missing")
        return int(offset + _LOCAL_HEADER.size + name + extra)

    def _stored(self) -> Iterator[Bytes]:
        start, size = self._start(), self._info.compress_size
        buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
        for done in range(0, size, CHUNK_BYTES):
            part = buffer[: size - done]
            self._source.read_into(part, start + done)
            yield part

    def _inflated(self) -> Iterator[Bytes]:
        inflater = zlib_ng.decompressobj(-15)
        try:
            for part in self._stored():
                pending = bytes(part)
                while not inflater.eof and (chunk := inflater.decompress(pending, CHUNK_BYTES)):
                    yield chunk
                    pending = inflater.unconsumed_tail
        except zlib_ng.error as error:  # type: ignore[misc]
            raise self._damaged("it cannot be inflated") from error

    def chunks(self) -> Iterator[Bytes]:
        crc = total = 0
        for chunk in self._inflated() if self._info.compress_type else self._stored():
            total += len(chunk)
            if total > self.size:
                raise self._damaged("it is longer than its header says")
            crc = zlib_ng.crc32(chunk, crc)
            yield chunk
        if total != self.size or crc != self.crc:
            raise self._damaged("its bytes do not match their CRC")
        self._checked = True

    def check(self) -> None:
        if not self._checked:
            for _ in self.chunks():
                pass

    def map(self) -> bytearray | memoryview:
        if self._info.compress_type or self.size < self._MAP_FROM or self._start() % 16:
            return self.read()
        self.check()
        return self._source.map(self._start(), self.size) or self.read()


def read_members(source: Source) -> dict[str, Member]:
    """List a zip's files by their full names."""
    try:
        with source.stream() as stream, zipfile.ZipFile(stream) as container:
            infos = container.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OSError) as error:
        raise BadInput(f"{source.label}: not a .pt2 file: it is not a whole zip archive") from error
    members: dict[str, Member] = {}
    for info in infos:
        name = info.filename
        if name.endswith("/") or name.startswith("__MACOSX/"):
            continue
        if name in members:
            raise BadInput(f"{source.label}: duplicate member {name}")
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadInput(f"{source.label}: member {name} is encrypted, or compressed with other than deflate")
        if info.header_offset + info.compress_size > source.size:
            raise BadInput(f"{source.label}: the file is truncated at member {name}")
        members[name] = Member(source, info)
    return members


def below_root(members: dict[str, Member], landmark: str) -> dict[str, Member] | None:
    """Rename members relative to the folder that holds `landmark`; None if no folder does."""
    roots = [name[: -len(landmark)] for name in members if name == landmark or name.endswith("/" + landmark)]
    if not roots:
        return None
    root = min(roots, key=len)
    return {name[len(root) :]: member for name, member in members.items() if name.startswith(root)}
