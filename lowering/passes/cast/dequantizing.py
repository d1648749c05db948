"""Give tied weights their integers and scales, and their users the dequantize ops that back ends match."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from lowering.bridge import operators
from lowering.bridge.recorder import constant
from lowering.ir.graph import Node, Value
from lowering.ir.program import Data, InputKind
from lowering.ir.subgraphs import capture
from lowering.ir.types import DType, TensorType
from lowering.ir.views import inverse
from lowering.passes.cast import integers, upcasts
from lowering.passes.cast.integers import Grid
from lowering.rewrite.editor import Editor


def grid_of(tensor_type: TensorType, channels: tuple[int, ...], bits: int, group: int | None) -> Grid:
    """A row that the group does not divide has one scale."""
    rows = prod(tensor_type.sizes[tensor_type.axis_order[at]] for at in channels)
    columns = tensor_type.numel // rows
    return Grid(bits, rows, columns, group if group and columns % group == 0 else columns)


def narrow(editor: Editor, values: Sequence[Value], channels: tuple[int, ...], grid: Grid) -> float:
    """Return the relative error."""
    program = editor.program

    def channels_first(tensor_type: TensorType) -> tuple[int, ...]:
        rest = (at for at in range(tensor_type.rank) if at not in channels)
        return tuple(tensor_type.axis_order[at] for at in (*channels, *rest))

    first, blob = program.data_of(values[0])
    source = first.permuted(channels_first(first))
    converted = integers.convert(Data(source, blob), grid)
    assert converted.scales is not None
    # A kernel keeps its axes where it can, since back ends match a dequantize op right before the convolution.
    is_plain = len(channels) == 1 and not grid.is_packed and grid.group == grid.columns
    dtype, shape = DType.uint8 if grid.is_packed else DType.int8, source.sizes if is_plain else grid.stored_shape
    scales = Data(TensorType.dense(first.dtype, grid.scales_shape, first.device), converted.scales)
    for value in values:
        was, order = value.tensor, channels_first(program.data_of(value).type)
        scale = program.add_weight(f"{program.inputs[value].target}_scale", scales, InputKind.BUFFER)
        program.set_weight(value, Data(TensorType.dense(dtype, shape, first.device), converted.blob))
        upcasts.visit_users(value, partial(_restore, editor, scale, grid, was, order))
    return converted.error


def _restore(
    editor: Editor, scales: Value, grid: Grid, was: TensorType, order: tuple[int, ...], codes: Value, user: Node
) -> None:
    scales = capture(codes.graph, scales)
    if upcasts.is_lookup(user, codes) and order == (0, 1):
        editor.expand(user, _look_up, codes, scales, user.arg("indices"), grid)
        return
    like = None if user is codes.graph.sink else user
    wide = editor.call(
        _dequantize, codes, scales, grid, was.permuted(order).shape, inverse(order), before=user, like=like
    )
    editor.note_strides(wide, was)
    user.replace_operand(codes, wide)


def _unpack(packed: Tensor) -> Tensor:
    """In float32, which every back end has."""
    both = packed.float()
    high = (both * 0.0625).floor()
    return torch.cat([both - high * 16, high], -1) - 8


def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int8)


def _dequantize(codes: Tensor, scales: Tensor, grid: Grid, shape: Sequence[int], back: Sequence[int]) -> Any:
    codes, bounds = _unpack(codes).to(torch.int8) if grid.is_packed else codes, (grid.low, grid.high, torch.int8)
    if grid.group == grid.columns:
        zeros = constant("zero_points", _zeros, grid.rows, device=codes.device)
        options = {} if scales.dtype == torch.float32 else {"out_dtype": scales.dtype}
        wide = operators.call(
            "quantized_decomposed.dequantize_per_channel.default", (codes, scales, zeros, 0, *bounds), options
        )
    else:
        arguments = codes, scales, None, *bounds, grid.group, scales.dtype
        wide = operators.call("quantized_decomposed.dequantize_per_channel_group.default", arguments, {})
    wide = wide if list(wide.shape) == list(shape) else wide.reshape(shape)
    return wide if list(back) == sorted(back) else wide.permute(back)


def _look_up(codes: Tensor, scales: Tensor, indices: Tensor, grid: Grid) -> Tensor:
    """Only the rows that were gathered are widened."""
    flat = indices.reshape(-1)
    rows = codes.index_select(0, flat)
    rows = (_unpack(rows) if grid.is_packed else rows).to(scales.dtype).reshape(-1, grid.group)
    return (rows * scales.index_select(0, flat).reshape(-1, 1)).reshape(*indices.shape, grid.columns)
