"""The quantize and dequantize ops, and how each spells its parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from lowering.ir.expressions import Dim, Sym
from lowering.ir.graph import Arg, Node, Value
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.ir.types import DType, ScalarType, generic_size
from lowering.passes.qdq.params import Granularity, Held, Numbers, Params

_FLOAT8 = {"e4m3fn": 448.0, "e4m3fnuz": 240.0, "e5m2": 57344.0, "e5m2fnuz": 57344.0}
RANGES: dict[DType, tuple[float, float]] = {
    **{DType[f"int{bits}"]: (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{DType[f"uint{bits}"]: (0, (1 << bits) - 1) for bits in (8, 16, 32)},
    **{DType[f"float8_{name}"]: (-largest, largest) for name, largest in _FLOAT8.items()},
}


_CODES = (DType.int8, DType.uint8, DType.int16, DType.int32)
OBSERVING = "aten.fused_moving_avg_obs_fake_quant"
# Earlier releases of PyTorch had torchao's affine ops under another name, with more arguments.
_OLD_AFFINE, _OLD_DEFAULTS = (
    "pt2e_quant.",
    {"zero_point_domain": "INT", "preserve_zero": True, "min_val": None, "max_val": None},
)


def has_old_names(program: Program) -> bool:
    return any(node.op.startswith(_OLD_AFFINE) for node in program.graph.walk())


def rename_old_ops(program: Program) -> int:
    """Those with a zero point in the float domain, or a given range, stay as they are."""
    count = 0
    for node in program.graph.walk():
        if node.op.startswith(_OLD_AFFINE) and all(
            node.arg(key, usual) == usual for key, usual in _OLD_DEFAULTS.items()
        ):
            kept = [argument for argument in node.arguments if argument.name not in _OLD_DEFAULTS]
            node.retarget(node.op.replace(_OLD_AFFINE, "torchao."), kept)
            count += 1
    return count


def chooses_params(node: Node) -> bool:
    return node.op.startswith(families.QUANTIZING_PREFIXES) and "choose_" in node.op


def is_fake_quantize(node: Node) -> bool:
    """The ops of a model that was prepared for training or calibration, and not yet converted."""
    return "fake_quant" in node.op or "obs_fq" in node.op


def read(node: Node, hold: Callable[[Value], Held]) -> Params:
    """The parameters of a Q or DQ node. Raises ValueError, with the reason, for one that makes no sense."""
    tensor = node.arg(0, None)
    if type(tensor) is not Value or not tensor.is_tensor or len(node.results) != 1 or not node.result.is_tensor:
        raise ValueError("it does not take and give one tensor")
    given, made = tensor.tensor, node.result.tensor
    if given.sizes != made.sizes:
        raise ValueError("its scales broadcast the tensor to another shape")
    codes, floats = (made, given) if node.op in families.QUANTIZE else (given, made)

    def numbers(arg: Arg, default: float | None = None) -> Numbers:
        if type(arg) is Value:
            return hold(arg)
        number = default if arg is None else arg
        if not isinstance(number, int | float):
            raise ValueError("a scale or a bound is missing")
        return number

    low, high = RANGES.get(codes.dtype, (None, None))
    scale, zero_point = (node.arg(name, node.arg(f"{name}s", None)) for name in ("scale", "zero_point"))
    params = Params(
        node.op,
        codes.dtype,
        floats.dtype,
        numbers(node.arg("quant_min", None), low),
        numbers(node.arg("quant_max", None), high),
        numbers(scale),
        numbers(zero_point, 0),
    )
    count = _count(scale)
    if type(zero_point) is Value and _count(zero_point) != count:
        raise ValueError("its scales and zero points differ in number")
    if "per_tensor" not in node.op and type(scale) is Value and scale.is_tensor:
        blocks, granularity = _blocks(node, given.shape, scale.tensor.shape)
        params = params.over(blocks, given.shape, granularity)
    if params.entries != count:
        raise ValueError("its scales do not fit the tensor")
    return params


def read_fake(node: Node, hold: Callable[[Value], Held]) -> Params:
    """Like `read`, for an op that simulates a Q and a DQ. Its codes get the narrowest dtype that holds them."""
    low, high = node.arg("quant_min", None), node.arg("quant_max", None)
    scale, zero_point = (node.arg(name, node.arg(f"{name}s", None)) for name in ("scale", "zero_point"))
    if len(node.results) != 1 or type(low) is not int or type(high) is not int or None in (scale, zero_point):
        raise ValueError("it is a form of fake quantization that is not known")
    holding = [dtype for dtype in _CODES if RANGES[dtype][0] <= low and high <= RANGES[dtype][1]]
    if not holding:
        raise ValueError("its range needs more than 32 bits")
    numbers = [hold(part) if type(part) is Value else part for part in (scale, zero_point)]
    params = Params(node.op, holding[0], node.result.tensor.dtype, low, high, numbers[0], numbers[1])
    axis = node.arg("ch_axis") if node.arg("per_row_fake_quant", False) else node.arg("axis", None)
    if axis is not None and (shape := node.result.tensor.shape):
        params = params.over([1 if at == axis % len(shape) else None for at in range(len(shape))], shape, "channel")
    if params.entries != _count(scale):
        raise ValueError("its scales do not fit the tensor")
    return params


def _count(arg: Arg) -> int:
    return prod(map(generic_size, arg.tensor.shape)) if type(arg) is Value and arg.is_tensor else 1


def _blocks(node: Node, shape: Sequence[Dim], scales: Sequence[Dim]) -> tuple[list[int | None], Granularity | None]:
    """The block's size along each axis, and the name that the op gives to that."""
    if "per_channel_group" in node.op:
        size = node.arg("group_size", 128)
        if len(shape) != 2 or type(size) is not int or size < 1:
            raise ValueError("its groups do not fit the tensor")
        return [1, None if size >= generic_size(shape[1]) else size], "group"
    if "per_channel" in node.op:
        axis = node.arg("axis", None)
        if type(axis) is not int or not -len(shape) <= axis < len(shape):
            raise ValueError("its axis is not one of the tensor's")
        if all(size == 1 for size in scales) and shape[axis] != 1:
            return [None] * len(shape), None
        return [1 if at == axis % len(shape) else None for at in range(len(shape))], "channel"
    if (sizes := node.arg("block_size", None)) is not None:
        if type(sizes) is not tuple or len(sizes) != len(shape):
            raise ValueError("its block size does not fit the tensor")
        return [_block(*pair) for pair in zip(sizes, shape, strict=True)], None
    counts = [*[1] * (len(shape) - len(scales)), *scales][-len(shape) :] if shape else []
    blocks = [_share(*pair) for pair in zip(counts, shape, strict=True)]
    if "per_token" in node.op and shape and counts[-1] == 1 and all(block == 1 for block in blocks[:-1]):
        return [*blocks[:-1], None], "token"
    return blocks, None


def _block(block: Any, size: Dim) -> int | None:
    if type(block) is Value and isinstance(block.type, ScalarType):
        block = block.type.value
    if block == 1:
        return 1
    if isinstance(block, int | Sym) and generic_size(block) == generic_size(size):
        return None
    if type(block) is not int or block < 1:
        raise ValueError("its block size is dynamic")
    return block


def _share(count: Dim, size: Dim) -> int | None:
    """The block that `count` scales cut an axis into."""
    if generic_size(count) == generic_size(size):
        return 1
    if count == 1:
        return None
    if not isinstance(count, int) or not isinstance(size, int) or not count or not size or size % count:
        raise ValueError("its scales do not fit the tensor")
    return size // count
