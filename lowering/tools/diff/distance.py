"""How far apart the values of two weights of one type are. NumPy is imported only when some differ."""

from __future__ import annotations

from typing import Any

import numpy

from lowering.ir.elements import as_array
from lowering.ir.program import Weight
from lowering.ir.types import DType

_STEP = 1 << 18  # elements at a time


def describe(old: Weight, new: Weight) -> str:
    """As "3 of 4,096, by up to 0.01". Reading both also finds a damaged one."""
    if old.data is None or new.data is None:
        return ""
    tensor = new.data.type
    # A tensor's stride of 0 can make it far larger than its bytes.
    if tensor.nbytes > tensor.extent:
        return ""
    # As raw bits, a NaN equals itself and the two zeros differ.
    arrays = [as_array(data.type, data.blob.map()) for data in (old.data, new.data)]
    count, largest = 0, 0.0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with numpy.errstate(all="ignore"):
        for ours, theirs in numpy.nditer(arrays, flags, buffersize=_STEP):
            if (differs := ours != theirs).any():
                count += int(differs.sum())
                before, after = (_decode_numbers(bits[differs], tensor.dtype) for bits in (ours, theirs))
                largest = float(numpy.maximum(largest, abs(before - after).max()))
    size = f", by up to {largest:.3g}" if largest > 0 else ""
    return f"{'all' if count == tensor.numel else f'{count:,} of'} {tensor.numel:,}{size}"


def _decode_numbers(bits: Any, dtype: DType) -> Any:
    """Zeros for a dtype that NumPy lacks."""
    if dtype is DType.bfloat16:
        return (bits.astype("u4") << 16).view("f4").astype("f8")
    if dtype is DType.bool or dtype.name not in numpy.sctypeDict:
        return numpy.zeros(len(bits))
    return bits.view(dtype.name).astype("c16" if "complex" in dtype.name else "f8")
