"""The types of values, and the literals that are not plain Python numbers. All are immutable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from math import prod
from typing import Literal, NamedTuple
from zlib import crc32

from lowering.ir.expressions import Dim, Number, Sym, multiply


class _Code(Enum):
    """An enumeration of the file format. A code from a newer schema passes through."""

    @classmethod
    def _missing_(cls, value: object) -> _Code | None:
        if type(value) is not int:
            return None
        member = object.__new__(cls)
        member._name_, member._value_ = f"code{value}", value
        return cls._value2member_map_.setdefault(value, member)  # type: ignore[return-value]

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__
    __hash__ = object.__hash__


class DType(_Code):
    """Members have the names of torch's dtypes."""

    uint8, int8, int16, int32, int64, float16, float32, float64 = range(1, 9)
    complex32, complex64, complex128, bool, bfloat16 = range(9, 14)
    uint16, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, float8_e5m2fnuz, float8_e8m0fnu = range(28, 34)
    uint32, uint64 = 34, 35

    @property
    def itemsize(self) -> int:
        """Bytes per element; 1, the least possible, for a dtype that this version does not know."""
        return _ITEMSIZE.get(self, 1)


class Layout(_Code):
    sparse_coo, sparse_csr, sparse_csc, sparse_bsr, sparse_bsc, _mkldnn, strided = range(1, 8)


class MemoryFormat(_Code):
    contiguous_format, channels_last, channels_last_3d, preserve_format = range(1, 5)


_ITEMSIZE = {dtype: bits // 8 for dtype in DType for bits in (16, 32, 64, 128) if dtype.name.endswith(str(bits))}
REAL_OF = {DType.complex32: DType.float16, DType.complex64: DType.float32, DType.complex128: DType.float64}
FLOATING = frozenset(dtype for dtype in DType if "float" in dtype.name)


class Device(NamedTuple):
    kind: str = "cpu"
    ordinal: int | None = None

    def __str__(self) -> str:
        return self.kind if self.ordinal is None else f"{self.kind}:{self.ordinal}"


CPU = Device()


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0
    device: Device = CPU
    requires_grad: bool = False
    layout: Layout = Layout.strided
    unknown: bytes = b""  # the type as it was read, if that has fields of a newer schema

    @classmethod
    def dense(cls, dtype: DType, shape: Sequence[Dim], device: Device = CPU) -> TensorType:
        """A contiguous tensor."""
        strides: list[Dim] = [1]
        for size in reversed(shape[1:]):
            strides.append(multiply(strides[-1], size or 1))
        return cls(dtype, tuple(shape), tuple(reversed(strides[: len(shape)])), device=device)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_complex(self) -> bool:
        return self.dtype in REAL_OF

    @property
    def is_static(self) -> bool:
        return not any(isinstance(size, Sym) for size in self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape at the export's sample inputs. A size that depends on data counts as 1."""
        return tuple(_get_example_size(size) for size in self.shape)

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """How many bytes of storage the elements reach into."""
        if not self.numel:
            return 0
        last = sum(
            (size - 1) * _get_example_size(stride) for size, stride in zip(self.sizes, self.strides, strict=True)
        )
        return (_get_example_size(self.offset) + last + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dense = TensorType.dense(self.dtype, self.sizes).strides
        return all(n == 1 or _get_example_size(a) == b for n, a, b in zip(self.sizes, self.strides, dense, strict=True))

    @property
    def axis_order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(self.rank), key=lambda axis: -generic_size(self.strides[axis])))

    def lies_like(self, other: TensorType) -> bool:
        """Whether two types of one shape have the same strides, where strides matter, and offset."""
        if self.strides == other.strides and self.offset == other.offset:
            return True
        pairs = [(a, b) for size, a, b in zip(self.shape, self.strides, other.strides, strict=True) if size != 1]
        return all(a == b or generic_size(a) == generic_size(b) for a, b in (*pairs, (self.offset, other.offset)))

    def permuted(self, order: Sequence[int]) -> TensorType:
        """The same memory, with its axes in another order."""
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def as_pairs(self) -> TensorType:
        """The real type with a last axis of 2 that has this complex type's bytes."""
        strides = (*(multiply(stride, 2) for stride in self.strides), 1)
        shape, offset = (*self.shape, 2), multiply(self.offset, 2)
        return replace(self, dtype=REAL_OF[self.dtype], shape=shape, strides=strides, offset=offset)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@cache
def generic_size(size: Dim) -> int:
    """A size's value when each symbol is some large number of its own, so that equal spellings agree."""
    if not isinstance(size, Sym):
        return size
    return int(size.evaluate({name: 720 * (3 + crc32(name.encode()) % 97) for name in size.symbols}))


def _get_example_size(size: Dim) -> int:
    if isinstance(size, Sym):
        return 1 if size.hint is None else int(size.hint)
    return size


@dataclass(frozen=True, slots=True)
class ScalarType:
    """A Python number that the graph computes, such as a size."""

    kind: Literal["int", "float", "bool"]
    value: Number | Sym

    def __str__(self) -> str:
        return f"{self.kind}({self.value})"


@dataclass(frozen=True, slots=True)
class LiteralType:
    """An input that export fixed to one Python value."""

    value: Number | str | None

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, slots=True)
class ObjectType:
    """A TorchScript or opaque object."""

    class_name: str

    def __str__(self) -> str:
        return self.class_name


Type = TensorType | ScalarType | LiteralType | ObjectType


def sizes_in(value_type: Type | None) -> Sequence[Sym | Number]:
    """A tensor's shape, or a number itself: what a reader of the value can learn symbols from."""
    if isinstance(value_type, ScalarType):
        return [value_type.value]
    return value_type.shape if isinstance(value_type, TensorType) else ()


def expressions_in(value_type: Type) -> Iterator[Sym]:
    if isinstance(value_type, TensorType):
        layout = (*value_type.shape, *value_type.strides, value_type.offset)
        yield from (size for size in layout if isinstance(size, Sym))
    elif isinstance(value_type, ScalarType) and isinstance(value_type.value, Sym):
        yield value_type.value


def map_expressions(value_type: Type, change: Callable[[Sym], Sym | Number]) -> Type:
    def size(old: Dim) -> Dim:
        new = change(old) if isinstance(old, Sym) else old
        return new if isinstance(new, Sym) else int(new)

    if isinstance(value_type, TensorType):
        shape, strides = tuple(map(size, value_type.shape)), tuple(map(size, value_type.strides))
        return replace(value_type, shape=shape, strides=strides, offset=size(value_type.offset))
    if isinstance(value_type, ScalarType) and isinstance(value_type.value, Sym):
        new = change(value_type.value)
        cast = {"int": int, "float": float, "bool": bool}[value_type.kind]
        return ScalarType(value_type.kind, new if isinstance(new, Sym) else cast(new))
    return value_type
