"""Open a zip and hand out its members as blobs that check their own CRC."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Iterator

from zlib_ng import zlib_ng

from lowering.archive import limits, lookalikes
from lowering.archive.blobs import CHUNK_BYTES, Blob, Bytes
from lowering.archive.source import Source as Source
from lowering.errors import BadInput

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAGIC = b"PK\x03\x04"
_END_BYTES = 22 + 0xFFFF  # the closing record, with the longest comment
_ENCRYPTED, _UTF8 = 0x1, 0x800
_DESKTOP_LITTER = frozenset(["__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"])


class Member(Blob):
    """One file of a zip."""

    _MAP_FROM = 1 << 20  # a smaller member is cheaper to read than to map

    def __init__(self, source: Source, info: zipfile.ZipInfo) -> None:
        self._source, self._info = source, info
        self._checked = False
        self.size, self.crc = info.file_size, info.CRC

    def _report_damage(self, cause: str) -> BadInput:
        return BadInput(f"{self._source.label}: member {self._info.filename} is damaged: {cause}")

    def _find_start(self) -> int:
        offset, name = self._info.header_offset, _encode_name(self._info)
        header = self._source.read(offset, _LOCAL_HEADER.size + len(name))
        magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if (magic, name_length, header[_LOCAL_HEADER.size :]) != (_MAGIC, len(name), name):
            raise self._report_damage("its header does not match the zip directory")
        return int(offset + len(header) + extra_length)

    def _read_stored(self) -> Iterator[Bytes]:
        start, size = self._find_start(), self._info.compress_size
        buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
        for done in range(0, size, CHUNK_BYTES):
            part = buffer[: size - done]
            self._source.read_into(part, start + done)
            yield part

    def _inflate(self) -> Iterator[Bytes]:
        inflater = zlib_ng.decompressobj(-15)
        try:
            for part in self._read_stored():
                pending = bytes(part)
                while not inflater.eof and (chunk := inflater.decompress(pending, CHUNK_BYTES)):
                    yield chunk
                    pending = inflater.unconsumed_tail
        except zlib_ng.error as error:  # type: ignore[misc]
            raise self._report_damage("it cannot be inflated") from error

    def chunks(self) -> Iterator[Bytes]:
        crc = total = 0
        for chunk in self._inflate() if self._info.compress_type else self._read_stored():
            total += len(chunk)
            if total > self.size:
                raise self._report_damage("it is longer than its header says")
            crc = zlib_ng.crc32(chunk, crc)
            yield chunk
        if total != self.size or crc != self.crc:
            raise self._report_damage("its bytes do not match their CRC")
        self._checked = True

    def read(self) -> bytearray:
        if self._info.compress_type:
            return super().read()
        data = bytearray(self.size)
        self._source.read_into(memoryview(data), self._find_start())
        if zlib_ng.crc32(data) != self.crc:
            raise self._report_damage("its bytes do not match their CRC")
        self._checked = True
        return data

    def check(self) -> None:
        if not self._checked:
            super().check()

    def check_name(self) -> None:
        """For a member that is left out for its name, which might be a needed one's with a flipped byte."""
        self._find_start()

    def check_inflation(self, needed: int = 0) -> None:
        """`needed` is what the shapes of its tensors account for: zeros deflate a thousandfold, and are no bomb."""
        if self.size > max(self._info.compress_size * limits.INFLATION, needed + limits.INFLATION_ALLOWANCE):
            raise BadInput(
                f"{self._source.label}: member {self._info.filename} inflates to {self.size} bytes, "
                f"over the limit of {limits.INFLATION} times its stored size"
            )

    def map(self) -> bytearray | memoryview:
        if self._info.compress_type or self.size < self._MAP_FROM or self._find_start() % 16:
            return self.read()
        self.check()
        return self._source.map(self._find_start(), self.size) or self.read()


def _encode_name(info: zipfile.ZipInfo) -> bytes:
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8 else "cp437")


def _decode_name(info: zipfile.ZipInfo) -> str:
    """Some tools write UTF-8 without saying so, and some on Windows write backslashes."""
    try:
        name = _encode_name(info).decode()
    except UnicodeDecodeError:
        name = info.orig_filename
    return name if "/" in name else name.replace("\\", "/")


def _find_fault(info: zipfile.ZipInfo, name: str, source: Source) -> str | None:
    if len(name.encode()) > limits.NAME_BYTES or "\0" in name or ".." in name.split("/"):
        return "has a name that is too long, or leads out of the archive"
    if info.flag_bits & _ENCRYPTED:
        return "is encrypted"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed with a method other than deflate"
    if not 0 <= info.header_offset <= source.size - info.compress_size:
        return "lies outside the file, which is truncated or damaged"
    if not info.compress_type and info.compress_size != info.file_size:
        return "is damaged: the zip directory gives it two sizes"
    return None


def _declared_count(source: Source) -> int:
    tail = source.read(max(source.size - _END_BYTES, 0), min(source.size, _END_BYTES))
    return int(struct.unpack_from("<H", tail, tail.rindex(b"PK\x05\x06") + 10)[0])


def _directory(source: Source) -> list[zipfile.ZipInfo]:
    head = source.read(0, min(source.size, lookalikes.HEAD_BYTES))
    try:
        with zipfile.ZipFile(source.stream()) as container:
            infos = container.infolist()
        # A file that was cut short can end in the directory of a zip that is one of its members.
        if infos and (min(info.header_offset for info in infos) != 0 or not head.startswith(_MAGIC)):
            raise zipfile.BadZipFile("the first member is not at the start")
        if _declared_count(source) not in (len(infos) & 0xFFFF, 0xFFFF):
            raise zipfile.BadZipFile("a damaged entry has swallowed those after it")
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OSError) as error:
        raise BadInput(f"{source.label}: {lookalikes.of_head(head)}") from error
    return infos


def read_members(source: Source) -> dict[str, Member]:
    """List a zip's files by their full names."""
    infos = _directory(source)
    members: dict[str, Member] = {}
    for info in infos:
        name = _decode_name(info)
        if name.endswith("/") or not _DESKTOP_LITTER.isdisjoint(name.split("/")):
            Member(source, info).check_name()
            continue
        if name in members:
            raise BadInput(f"{source.label}: duplicate member {name}")
        if fault := _find_fault(info, name, source):
            raise BadInput(f"{source.label}: member {name[:200]} {fault}")
        members[name] = Member(source, info)
    if sum(info.compress_size for info in infos) > source.size:
        raise BadInput(f"{source.label}: the file is damaged: its members overlap")
    return members


def below_root(members: dict[str, Member], landmark: str, label: str) -> dict[str, Member]:
    """Rename members relative to the folder that holds `landmark`; empty if no folder does."""
    roots = [name[: -len(landmark)] for name in members if name == landmark or name.endswith("/" + landmark)]
    if not roots:
        return {}
    root = min(roots, key=len)
    if other := next((name for name in roots if not name.startswith(root)), None):
        raise BadInput(f"{label}: the zip holds two archives, in {root} and {other}")
    below = {name[len(root) :]: member for name, member in members.items() if name.startswith(root)}
    for stray in (member for name, member in members.items() if not name.startswith(root)):
        stray.check_name()
    seen: set[str] = set()
    for name in below:  # PyTorch ignores case, and so might read a member other than the one checked here
        if name.lower() in seen and not name.startswith("extra/"):
            raise BadInput(f"{label}: duplicate member {name}, but for its case")
        seen.add(name.lower())
    return below
