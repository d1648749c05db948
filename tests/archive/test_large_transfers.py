"""macOS refuses a read or a write of 2 GiB. Here a small limit stands in for it."""

import errno
import io
import os
import zipfile

from lowering.archive import limits
from lowering.archive.blobs import MemoryBlob
from lowering.archive.reader import read_members
from lowering.archive.source import Source
from lowering.archive.writer import write_zip


def test_no_read_or_write_passes_the_limit(monkeypatch, tmp_path):
    assert limits.TRANSFER_BYTES < 2**31
    monkeypatch.setattr(limits, "TRANSFER_BYTES", 1000)

    def check(buffer):
        if len(buffer) > 1000:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return buffer

    class File(io.FileIO):
        def write(self, buffer):
            return super().write(check(buffer))

    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, start: read(file, list(map(check, buffers)), start))
    data = bytes(range(251)) * 20
    with File(tmp_path / "a.zip", "w") as file:
        write_zip(file, {"member": MemoryBlob(data)})
    assert zipfile.ZipFile(tmp_path / "a.zip").read("archive/member") == data
    assert read_members(Source.open(tmp_path / "a.zip"))["archive/member"].read() == data
