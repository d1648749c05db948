"""Give tied weights their narrow contents and their scales, and their users the casts back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from lowering.ir.graph import Value
from lowering.ir.program import Data, InputKind, Program
from lowering.ir.types import DType, TensorType
from lowering.ir.views import inverse
from lowering.passes.cast import upcasts
from lowering.passes.cast.conversion import convert
from lowering.rewrite.editor import Editor

Channels = tuple[int, ...] | None  # the axes, in memory order, along which the scale varies; None for no scale


def narrowed_bytes(program: Program, value: Value, storage: DType, channels: Channels) -> int:
    tensor_type = program.data_of(value).type
    scales = 0 if channels is None else prod(tensor_type.sizes[tensor_type.axis_order[at]] for at in channels)
    return tensor_type.numel * storage.itemsize + scales * tensor_type.dtype.itemsize


def narrow(editor: Editor, values: Sequence[Value], storage: DType, channels: Channels) -> float:
    """Return the relative error. The order of the axes in memory is kept, since later views may depend on it."""
    program = editor.program
    tensor_type, blob = program.data_of(values[0])
    source = tensor_type.permuted(tensor_type.axis_order)
    converted = convert(Data(source, blob), storage, channels)
    narrowed = TensorType.dense(storage, source.shape, tensor_type.device)
    shape = [size if axis in (channels or ()) else 1 for axis, size in enumerate(source.shape)]
    scales = TensorType.dense(tensor_type.dtype, shape, tensor_type.device)
    for value in values:
        back = inverse(program.data_of(value).type.axis_order)
        scale = None
        if converted.scales is not None:
            name = f"{program.inputs[value].target}_scale"
            scale = program.add_weight(name, Data(scales.permuted(back), converted.scales), InputKind.BUFFER)
        program.set_weight(value, Data(replace(narrowed.permuted(back), unknown=tensor_type.unknown), converted.blob))
        upcasts.insert(editor, value, scale, tensor_type.dtype)
    return converted.error
