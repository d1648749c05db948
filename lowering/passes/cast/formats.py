"""Small floating-point formats in NumPy, which round as PyTorch does. Importing torch would cost more than the work.

ml_dtypes 0.7 gives the same bytes within a format's range, but does not saturate. Side by side on 65,536 numbers, it
took about 3 times as long to encode float8 and 5 times to decode it, and its import took 9 times as long as NumPy's.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowering.archive.blobs import Bytes
from lowering.ir.types import DType

Floats = NDArray[np.float32]


class Format(NamedTuple):
    fraction_bits: int
    smallest: float  # the smallest normal number
    largest: float


FORMATS = {
    DType.float8_e4m3fn: Format(3, 2.0**-6, 448.0),
    DType.float8_e5m2: Format(2, 2.0**-14, 57344.0),
    DType.float16: Format(10, 2.0**-14, 65504.0),
    DType.bfloat16: Format(7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    DType.float32: Format(23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
}
FORMATS[DType.float64] = FORMATS[DType.float32]  # PyTorch too narrows it by way of float32


def decode(raw: Bytes | NDArray[Any], dtype: DType) -> Floats:
    """A flat array, which may share memory with `raw`."""
    if dtype is DType.bfloat16:
        return np.left_shift(np.frombuffer(raw, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype.itemsize <= 2:
        return _values(dtype).take(np.frombuffer(raw, f"u{dtype.itemsize}"), mode="clip")
    return np.frombuffer(raw, dtype.name).astype(np.float32, copy=False)


def encode(numbers: Floats, dtype: DType) -> NDArray[Any]:
    """Round a flat array of finite numbers to the nearest, ties to even. Float8 saturates."""
    bits = numbers.view(np.uint32)
    if dtype is DType.bfloat16:
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    if dtype.itemsize > 1:
        return numbers.astype(dtype.name)
    # The upper half decides, once its last bit tells whether the lower half is zero.
    index = bits & 0xFFFF
    index += 0xFFFF
    index |= bits
    index >>= 16
    return _codes(dtype).take(index, mode="clip")


@cache
def _values(dtype: DType) -> Floats:
    """The number that each code stands for; for float8, only where that is finite."""
    if dtype is DType.float16:
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    bits, smallest, _ = FORMATS[dtype]
    exponent, fraction = np.divmod(np.arange(128), 1 << bits)
    sizes = smallest * 2.0 ** np.maximum(exponent - 1, 0) * ((exponent > 0) + fraction / (1 << bits))
    return np.concatenate([sizes, -sizes]).astype(np.float32)


@cache
def _codes(dtype: DType) -> NDArray[np.uint8]:
    """The float8 code that is nearest to each bfloat16."""
    grid = _values(dtype)[:128]
    grid = grid[grid <= FORMATS[dtype].largest]
    numbers = decode(np.arange(1 << 15, dtype=np.uint16), DType.bfloat16)
    middles = (grid[:-1] + grid[1:]) / 2
    down, up = np.searchsorted(middles, numbers, "left"), np.searchsorted(middles, numbers, "right")
    codes = np.where(down % 2, up, down).astype(np.uint8)
    return np.concatenate([codes, codes | 0x80])


def scales_for(peaks: Floats, storage: DType, compute: DType) -> Floats:
    """Scales that take each peak to the top of the storage's range, and that the compute dtype holds exactly.

    They are rounded down, so that scaling back never overflows.
    """
    bits, smallest, _ = FORMATS[compute]
    fraction, exponent = np.frexp(peaks.astype(np.float64) / top(storage))
    rounded = np.ldexp(np.floor(np.ldexp(fraction, bits + 1)), exponent - bits - 1)
    scales: Floats = np.maximum(rounded, smallest).astype(np.float32)
    return scales


def top(storage: DType) -> float:
    return min(FORMATS[storage].largest, 57344.0)
