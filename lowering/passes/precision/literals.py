"""The numbers in a program that a plain cast to float16 would make infinite. It imports no torch."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator

from lowering.errors import Site
from lowering.ir.graph import Node, Value
from lowering.ir.program import InputKind, Program
from lowering.ir.types import FLOATING, DType

LARGEST = {DType.float16: 65504.0, DType.bfloat16: 3.3895313892515355e38}
# The arguments in which an op takes a number as it would an element of a tensor.
NAMES = ("self", "other", "value", "fill_value", "s", "min", "max", "min_val", "max_val")
_MOST_BYTES = 4096  # of a stored constant that is read


def is_float(value: Value) -> bool:
    return value.is_tensor and value.tensor.dtype in FLOATING


def numbers_of(node: Node) -> dict[str, float]:
    named = ((argument.name, argument.value) for argument in node.arguments if argument.name in NAMES)
    return {name: number for name, number in named if type(number) in (int, float)}


def find_beyond_float16(program: Program) -> Iterator[tuple[float, Site]]:
    for node in program.graph.walk():
        if numbers := [number for number in numbers_of(node).values() if _is_beyond(number)]:
            if any(map(is_float, (*node.operands, *node.results))):
                yield float(numbers[0]), node.site
    for value in program.weight_inputs:
        weight = program.weight_of(value)
        data = weight.data if weight and program.inputs[value].kind is not InputKind.PARAMETER else None
        if (
            data
            and value.uses
            and data.type.dtype is DType.float32
            and data.type.nbytes == data.blob.size <= _MOST_BYTES
        ):
            if numbers := list(filter(_is_beyond, array("f", bytes(data.blob.read())))):
                yield numbers[0], next(iter(value.uses)).site


def _is_beyond(number: float) -> bool:
    return LARGEST[DType.float16] < abs(number) < math.inf
