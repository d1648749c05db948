"""Turn a fake-quantize op, as training leaves it, into a Q and a DQ, or into stored codes and a DQ."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowering.bridge import operators, tensors
from lowering.ir.graph import Node, Value, map_values
from lowering.ir.program import InputKind
from lowering.passes.qdq import ops
from lowering.passes.qdq.params import Held
from lowering.rewrite.editor import Editor


def convert(editor: Editor, node: Node) -> bool:
    """False if its parameters may change, or are no grid of integers."""
    program, x = editor.program, node.operands[0]
    try:
        params = ops.read_fake(node, Held)
    except ValueError:
        return False
    if not all(_is_stored(editor, value, node) for value in node.operands[1:]):
        return False
    given = map_values(node.all_arguments() | {"self": None}, lambda value: _read(editor, value, x))
    if node.packet == ops.OBSERVING:
        if given["observer_on"].any() or not given["fake_quant_on"].all():
            return False
        given["self"] = torch.zeros(x.tensor.sizes)  # the op derives its parameters from the range that it has seen
        operators.call(node.op, (), given)
    scale, zero = (torch.as_tensor(given.get(name, given.get(f"{name}s"))) for name in ("scale", "zero_point"))
    if "learnable" in node.op:
        zero = zero.round().clamp(given["quant_min"], given["quant_max"])
    if not torch.equal(zero, zero.int().to(zero.dtype)):
        return False
    numbers: tuple[Any, ...] = float(scale.flatten()[0]), int(zero.flatten()[0])
    arguments = numbers
    if params.axis is not None:
        numbers = scale.float(), zero.long(), params.axis
        stored = (tensors.to_data(part, x.tensor.device) for part in numbers[:2])
        arguments = *map(editor.constant, ("scales", "zero_points"), stored), params.axis
    kind, bounds = "tensor" if params.axis is None else "channel", (params.quant_min, params.quant_max)
    if _is_stored(editor, x, None):
        codes = _quantize(_read(editor, x, None), kind, (*numbers, *bounds, tensors.to_torch(params.dtype)))
        name = f"{program.inputs[x].target}_codes"
        x = program.add_weight(name, tensors.to_data(codes, x.tensor.device), InputKind.BUFFER)
    editor.expand(node, _round_trip, x, kind, (*arguments, *bounds, params.dtype), params.float_dtype)
    return True


def _is_stored(editor: Editor, value: Value, writer: Node | None) -> bool:
    weight = editor.program.weight_of(value)
    return bool(weight and weight.data) and all(node is writer for node in editor.memory.writers(value))


def _read(editor: Editor, value: Value, skipped: Value | None) -> Any:
    return None if value is skipped else tensors.to_tensor(editor.program.data_of(value)).clone()


def _quantize(x: Tensor, kind: str, arguments: Any) -> Any:
    return operators.call(f"quantized_decomposed.quantize_per_{kind}.default", (x, *arguments), {})


def _round_trip(x: Tensor, kind: str, arguments: Any, dtype: torch.dtype) -> Any:
    codes = _quantize(x, kind, arguments) if x.is_floating_point() else x
    options = {} if dtype == torch.float32 else {"out_dtype": dtype}
    return operators.call(f"quantized_decomposed.dequantize_per_{kind}.default", (codes, *arguments), options)
