"""Read and write `torch.save` data as inert records, with no unpickler.

A pickle is a program that builds objects. Here it builds only descriptions of them: a `Global` is a
name that is never imported and a `Call` is a call that is never made. So sample inputs can be read and
edited whatever classes or devices they name, and written back for stock PyTorch to open.
"""

from __future__ import annotations

import io
import pickletools
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowering.archive import limits
from lowering.archive.blobs import Blob, MemoryBlob
from lowering.archive.reader import below_root, read_members
from lowering.archive.source import Source
from lowering.archive.writer import write_zip
from lowering.errors import BadInput


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False)
class Call:
    """`function(*args)`, or `function.__new__(function, *args)`, and what was then put into the result."""

    function: Any
    args: tuple[Any, ...]
    new: bool = False
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)
    state: Any = None


@dataclass(eq=False)
class Storage:
    """A tensor's memory: `count` elements of the storage class `kind`."""

    kind: Global
    device: str
    count: int
    blob: Blob


class Saved(NamedTuple):
    root: Any
    globals: frozenset[Global]


_PUSHES_ITS_ARGUMENT = frozenset(
    [
        "BININT",
        "BININT1",
        "BININT2",
        "LONG1",
        "BINFLOAT",
        "BINUNICODE",
        "SHORT_BINUNICODE",
        "BINBYTES",
        "SHORT_BINBYTES",
    ]
)
_CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read_saved(blob: Blob, label: str) -> Saved:
    members = below_root(read_members(Source(label, memoryview(blob.map()))), "data.pkl", label)
    if not members or "constants.pkl" in members:  # PyTorch would open the latter as TorchScript
        raise BadInput(f"{label}: it is not what torch.save writes")
    if members["data.pkl"].size > limits.PICKLE_BYTES:
        raise BadInput(f"{label}: the pickle is over the limit of {limits.PICKLE_BYTES} bytes")
    for member in members.values():
        member.check_inflation()
    reader = _Reader(dict(members))
    try:
        for opcode, argument, _ in pickletools.genops(bytes(members["data.pkl"].read())):
            reader.step(opcode.name, argument)
        return Saved(reader.stack.pop(), frozenset(reader.globals))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInput(f"{label}: the pickle cannot be read as data: {error}") from error


class _Reader:
    def __init__(self, members: dict[str, Blob]) -> None:
        self.stack: list[Any] = []
        self.globals: set[Global] = set()
        self._members = members
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def _pop(self, count: int | None = None) -> list[Any]:
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its stack is empty")
        popped = self.stack[start:]
        del self.stack[start:]
        return popped

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _PUSHES_ITS_ARGUMENT:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name.startswith("TUPLE"):
            stack.append(tuple(self._pop(int(name[5:]) if name[5:] else None)))
        elif name in ("APPEND", "APPENDS"):
            elements = self._pop(1 if name == "APPEND" else None)
            (stack[-1].elements if isinstance(stack[-1], Call) else stack[-1]).extend(elements)
        elif name in ("SETITEM", "SETITEMS"):
            flat = self._pop(2 if name == "SETITEM" else None)
            pairs = zip(map(_key, flat[::2]), flat[1::2], strict=True)
            (stack[-1].items if isinstance(stack[-1], Call) else stack[-1]).update(pairs)
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            module, member = argument.split(" ") if name == "GLOBAL" else self._pop(2)
            if not all(isinstance(part, str) and part.isprintable() for part in (module, member)):
                raise ValueError("a global has no name")
            stack.append(Global(module, member))
            self.globals.add(stack[-1])
        elif name in ("REDUCE", "NEWOBJ"):
            function, args = self._pop(2)
            if type(args) is not tuple:
                raise ValueError("a call has no arguments")
            stack.append(Call(function, args, new=name == "NEWOBJ"))
        elif name == "BUILD":
            (state,) = self._pop(1)
            stack[-1].state = state
        elif name == "BINPERSID":
            _, kind, key, device, count = stack.pop()
            if (type(kind), type(key), type(device), type(count)) != (Global, str, str, int):
                raise ValueError("a storage is malformed")
            stack.append(Storage(kind, device, count, self._members[f"data/{key}"]))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the opcode {name}")


def _key(key: Any) -> Any:
    """Hashing a deeply nested tuple overflows the C stack, so keys are flat."""
    if type(key) is tuple and any(type(part) is tuple for part in key):
        raise ValueError("a dictionary key is a nested tuple")
    return key


def write_saved(root: Any) -> Blob:
    writer = _Writer()
    writer.write(root, 0)
    members: dict[str, Blob] = {"data.pkl": MemoryBlob(b"\x80\x02" + writer.out + b".")}
    members["byteorder"] = MemoryBlob(b"little")
    members |= {f"data/{key}": blob for blob, key in writer.keys.items()}
    members["version"] = MemoryBlob(b"3\n")
    buffer = io.BytesIO()
    write_zip(buffer, members)
    return MemoryBlob(buffer.getvalue())


class _Writer:
    """Emits protocol 2, and only opcodes that `torch.load(weights_only=True)` knows."""

    def __init__(self) -> None:
        self.out = bytearray()
        self.keys: dict[Blob, str] = {}
        self._memo: dict[int, tuple[int, Any]] = {}

    def _remember(self, item: Any) -> None:
        self.out += b"r" + struct.pack("<I", len(self._memo))
        self._memo[id(item)] = len(self._memo), item

    def _write_group(self, items: Any, closer: bytes, depth: int) -> None:
        self.out += b"("
        for item in items:
            self.write(item, depth + 1)
        self.out += closer

    def _fill(self, elements: list[Any], items: dict[Any, Any], depth: int) -> None:
        if elements:
            self._write_group(elements, b"e", depth)
        if items:
            self._write_group((part for pair in items.items() for part in pair), b"u", depth)

    def write(self, item: Any, depth: int) -> None:
        if depth > limits.NESTING:
            raise BadInput(f"the sample inputs are nested more than {limits.NESTING} deep")
        if id(item) in self._memo:
            self.out += b"j" + struct.pack("<I", self._memo[id(item)][0])
        elif isinstance(item, Global):
            self.out += f"c{item.module}\n{item.name}\n".encode()
        elif isinstance(item, tuple):
            self._write_group(item, b"t", depth)
            if id(item) not in self._memo:
                self._remember(item)
        elif isinstance(item, list | dict):
            self.out += b"]" if isinstance(item, list) else b"}"
            self._remember(item)
            self._fill(*((item, {}) if isinstance(item, list) else ([], item)), depth)
        elif isinstance(item, Call):
            self.write(item.function, depth + 1)
            self._write_group(item.args, b"t\x81" if item.new else b"tR", depth)
            self._remember(item)
            self._fill(item.elements, item.items, depth)
            if item.state is not None:
                self.write(item.state, depth + 1)
                self.out += b"b"
        elif isinstance(item, Storage):
            key = self.keys.setdefault(item.blob, str(len(self.keys)))
            self._write_group(("storage", item.kind, key, item.device, item.count), b"tQ", depth)
        else:
            self.out += _scalar(item)


def _scalar(item: bool | int | float | str | bytes | None) -> bytes:
    if item is None or isinstance(item, bool):
        return {None: b"N", True: b"\x88", False: b"\x89"}[item]
    if isinstance(item, int):
        data = item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True)
        return b"\x8a" + bytes([len(data)]) + data
    if isinstance(item, float):
        return b"G" + struct.pack(">d", item)
    data = item if isinstance(item, bytes) else item.encode("utf-8", "surrogatepass")
    return (b"B" if isinstance(item, bytes) else b"X") + struct.pack("<I", len(data)) + data
