"""Find the tensors in safetensors files. The library's reader gives no offsets, and so could not stream a slice."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from lowering.archive.blobs import CHUNK_BYTES, Blob, Bytes
from lowering.archive.source import Source
from lowering.errors import BadInput
from lowering.ir.codec.safetensors import DTYPE_NAMES, METADATA
from lowering.ir.program import Data
from lowering.ir.types import TensorType
from lowering.support import userfiles

_MOST_HEADER = 100_000_000  # bytes, as the format says
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _Span(Blob):
    def __init__(self, source: Source, start: int, size: int, alignment: int) -> None:
        self._source, self._start, self.size, self._alignment = source, start, size, alignment

    def chunks(self) -> Iterator[Bytes]:
        buffer = memoryview(bytearray(min(self.size, CHUNK_BYTES)))
        for done in range(0, self.size, CHUNK_BYTES):
            self._source.read_into(part := buffer[: self.size - done], self._start + done)
            yield part

    def map(self) -> bytearray | memoryview:
        return self.read() if self._start % self._alignment else self.map_unaligned()

    def map_unaligned(self) -> bytearray | memoryview:
        return (self._source.map(self._start, self.size) if self.size >= CHUNK_BYTES else None) or self.read()


def read(path: Path) -> dict[str, Data]:
    """Of a file, or of a folder or its index."""
    tensors: dict[str, Data] = {}
    for file in _list_files(path):
        found = _read_file(file)
        if twice := found.keys() & tensors.keys():
            raise BadInput(f"{path} holds {min(twice)} in several files", hint="name the files that are meant")
        tensors |= found
    return tensors


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return _read_index(path) if path.name.endswith(".index.json") else [path]
    indices = sorted(path.glob("*.safetensors.index.json"))
    if indices[1:]:
        raise BadInput(f"{path} has several indices", hint=f"name one, as {indices[0]}")
    if not (files := _read_index(indices[0]) if indices else sorted(path.glob("*.safetensors"))):
        raise BadInput(f"{path} has no .safetensors file", hint="a pickled checkpoint is never opened: convert it")
    return files


def _read_index(path: Path) -> list[Path]:
    table = userfiles.read_table(path).get("weight_map")
    if not isinstance(table, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in table.values()
    ):
        raise BadInput(f"{path}: its weight_map must give each tensor the name of a file beside it")
    return [path.parent / name for name in sorted(set(table.values()))]


def _read_file(path: Path) -> dict[str, Data]:
    source = Source.open(path)
    length = int.from_bytes(source.read(0, 8), "little") if source.size >= 8 else source.size
    if length > min(source.size - 8, _MOST_HEADER):
        is_pointer = source.read(0, min(source.size, 12)) == b"version http"
        raise BadInput(f"{path}: is not a safetensors file", hint="it is a Git LFS pointer" if is_pointer else "")
    try:
        header = json.loads(source.read(8, length))
        header.pop(METADATA, None)
        return {name: _read_entry(source, 8 + length, name, **entry) for name, entry in header.items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path}: its safetensors header is damaged") from error


def _read_entry(source: Source, base: int, name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> Data:
    if dtype not in _DTYPES:
        raise BadInput(f"{source.label}: {name} has the dtype {dtype!r:.20}, which is not known")
    start, end = data_offsets
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError(name)
    tensor_type = TensorType.dense(_DTYPES[dtype], shape)
    if end - start != tensor_type.nbytes:
        raise ValueError(name)
    if base + end > source.size:
        raise BadInput(f"{source.label}: the file is truncated: {name} lies beyond its end")
    return Data(tensor_type, _Span(source, base + start, end - start, tensor_type.dtype.itemsize))
