"""Read stored scales and zero points, and compare parameters by their numbers. Needs no torch."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.qdq.params import Held, Numbers, Params

_FORMATS: dict[DType, Any] = {
    DType.float64: "d", DType.float32: "f", DType.float16: "e", DType.bfloat16: "f",
    DType.int8: "b", DType.int16: "h", DType.int32: "i", DType.int64: "q",
    DType.uint8: "B", DType.uint16: "H", DType.uint32: "I", DType.bool: "B",
}  # fmt: skip


def numbers(program: Program, params: Params, which: Numbers) -> Sequence[float] | None:
    """The scale or zero point of each block, in row-major order; one number may stand for all.

    None if they are computed at run time, or if the file does not hold them.
    """
    if not isinstance(which, Held):
        return [which]
    flat = _flat(program, which.weight) if which.weight else None
    if flat is None or len(flat) == 1 or params.uses_all_in_order:
        return flat
    return _gather(flat, params.offset, [(axis.blocks, axis.stride) for axis in params.axes])


def _gather(flat: Sequence[float], offset: int, axes: Iterable[tuple[int, int]]) -> list[float]:
    places = [offset]
    for size, stride in axes:
        places = [place + at * stride for place in places for at in range(size)]
    return [flat[place] for place in places]


def _flat(program: Program, target: str) -> Sequence[float] | None:
    if (stored := program.weights[target].data) is None or stored.type.dtype not in _FORMATS:
        return None
    tensor_type, blob = stored
    offset: Any = tensor_type.offset
    data: Any = memoryview(blob.map())[offset * tensor_type.dtype.itemsize : tensor_type.extent]
    if tensor_type.dtype is DType.bfloat16:  # the upper half of a float32
        halves, data = bytes(data), bytearray(2 * len(data))
        data[2::4], data[3::4] = halves[::2], halves[1::2]
    code = _FORMATS[tensor_type.dtype]
    flat: Any = struct.unpack(f"<{len(data) // 2}e", data) if code == "e" else memoryview(data).cast(code)
    strides: Any = tensor_type.strides
    return flat if tensor_type.is_contiguous else _gather(flat, 0, zip(tensor_type.sizes, strides, strict=True))


def differences(program: Program, a: Params, b: Params) -> list[str]:
    """What two sets of parameters for one tensor disagree in. Numbers computed at run time agree by origin."""
    if a is b:
        return []
    cuts_a, cuts_b = ({at: axis[:2] for at, axis in enumerate(p.axes) if axis.blocks != 1} for p in (a, b))
    places_a, places_b = ((p.offset, [axis.stride for axis in p.axes if axis.blocks != 1]) for p in (a, b))

    def agree(x: Numbers, y: Numbers) -> bool:
        if isinstance(x, Held) and isinstance(y, Held):
            if (x.weight or x.twin or x.value) == (y.weight or y.twin or y.value) and places_a == places_b:
                return True
        elif x is y or x == y:
            return True
        xs, ys = numbers(program, a, x), numbers(program, b, y)
        if xs is None or ys is None:
            return False
        if len(xs) != len(ys):
            return len({*xs, *ys}) == 1
        return all(first == second for first, second in zip(xs, ys, strict=True))

    verdicts = {
        "dtype": a.dtype is b.dtype,
        "range": agree(a.quant_min, b.quant_min) and agree(a.quant_max, b.quant_max),
        "granularity": cuts_a == cuts_b,
        "scale": agree(a.scale, b.scale),
        "zero point": agree(a.zero_point, b.zero_point),
    }
    return [name for name, same in verdicts.items() if not same]
