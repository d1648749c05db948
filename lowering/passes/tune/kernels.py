"""Give a linear layer with integer weights the form in which a back end runs it on its own quantized kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lowering.bridge import operators, tensors
from lowering.bridge.recorder import constant
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.tune import finding
from lowering.passes.tune.codes import find_signed_weights
from lowering.rewrite.editor import Editor
from lowering.rewrite.precomputing import find_sources, store

_INT4, _INT8 = (-8, 7), (-128, 127)
_GROUP_MULTIPLE = 32  # of XNNPACK's 4-bit kernels


def rewrite(editor: Editor, kernel: str) -> int:
    program, count = editor.program, 0
    stored: dict[Value, Value] = {}
    for layer in finding.find_integer_weights(program):
        weight = layer.operands[1].producer
        assert weight is not None
        codes, scales = weight.operands[:2]
        bounds, group = (weight.arg("quant_min"), weight.arg("quant_max")), weight.arg("group_size", None)
        if not _is_symmetric(program, weight) or not program.weight_of(scales) or codes.tensor.dtype is not DType.int8:
            continue
        if kernel == "dynamic" and group and (bounds != _INT4 or group % _GROUP_MULTIPLE):
            continue
        if (
            not finding.can_change(weight, editor.memory)
            or layer.annotations
            or editor.memory.is_pinned(layer.operands[0])
        ):
            continue
        if codes not in stored:  # a kernel wants its codes as a weight, and packs them itself
            name = f"{program.inputs[find_sources(codes)[0]].target}_codes"
            stored[codes] = store(program, codes, name) if codes.producer else codes
        rule = _multiply_in_two_parts if kernel == "dynamic" else _multiply_by_blocks
        editor.expand(layer, rule, layer.operands[0], stored[codes], scales, layer.arg("bias"), bounds, group)
        count += 1
    return count


def make_weights_unsigned(editor: Editor) -> int:
    """On x86 without VNNI, products of uint8 and int8 are summed in pairs in 16 bits, and saturate."""
    program, stored = editor.program, dict[Value, Value]()

    def move_up(value: Value, dtype: torch.dtype, reader: Node) -> Value:
        if value not in stored:
            moved = editor.call(_add_128, value, dtype, before=reader)
            stored[value] = store(program, moved, f"{program.inputs[value].target}_unsigned")
        return stored[value]

    found = [node for node in find_signed_weights(program) if finding.can_change(node, editor.memory)]
    for node in found:
        node.replace_operand(node.operands[0], move_up(node.operands[0], torch.uint8, node))
        node.set_arg("dtype", DType.uint8)
        if zeros := node.arg("zero_points", None):
            node.set_arg("zero_points", move_up(zeros, torch.int64, node))
        for name in ("quant_min", "quant_max") if zeros else ("zero_point", "quant_min", "quant_max"):
            node.set_arg(name, node.arg(name) + 128)
    return len(found)


def _add_128(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.int() + 128).to(dtype)


def _is_symmetric(program: Program, weight: Node) -> bool:
    zeros = weight.arg("zero_points")
    return zeros is None or (bool(program.weight_of(zeros)) and not tensors.to_tensor(program.data_of(zeros)).any())


def _call(name: str, *args: Any) -> Any:
    return operators.call(f"{name}.default", args, {})


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int8)


def _multiply_by_blocks(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, bounds: Any, group: int | None) -> Tensor:
    block = [1, group or codes.shape[1]]
    scales = scales.reshape(codes.shape[0], -1) if scales.dim() == 1 else scales
    zeros = constant("zero_points", _zeros, *scales.shape, device=x.device)
    return linear(x, _call("torchao.dequantize_affine", codes, block, scales, zeros, torch.int8, *bounds), bias)


def _multiply_in_two_parts(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, bounds: Any, group: Any) -> Tensor:
    """XNNPACK has kernels only for inputs that it quantizes to 8 bits, row by row, which would cost a model dearly.

    So each row is split into a part that lies on the very grid that the kernel will choose, and the small rest.
    Both go through the kernel together, which reads the weights once, and their sum is right to about 16 bits.
    """
    rows = x.reshape(-1, x.shape[-1])
    top, bottom = (part.amax(-1, keepdim=True).clamp(min=0.0) for part in (rows, -rows))
    step = ((top + bottom) * (1 / 255)).clamp(min=1e-30)
    coarse = (rows / step + 0.5).floor() * step
    parts = torch.cat([coarse, rows - coarse])
    params = *_call("quantized_decomposed.choose_qparams_per_token_asymmetric", parts, torch.int8), *_INT8, torch.int8
    parts = _call("quantized_decomposed.quantize_per_token", parts, *params)
    parts = _call("quantized_decomposed.dequantize_per_token", parts, *params, x.dtype)
    zeros = constant("zero_points", _zeros, *scales.shape, device=x.device)
    if group:
        arguments = codes, scales, zeros, *bounds, torch.int8, group, x.dtype
        weight = _call("quantized_decomposed.dequantize_per_channel_group", *arguments)
    else:
        weight = _call("quantized_decomposed.dequantize_per_channel", codes, scales, zeros, 0, *bounds, torch.int8)
    both = linear(parts, weight)
    total = both[: rows.shape[0]] + both[rows.shape[0] :]
    return (total if bias is None else total + bias).reshape(*x.shape[:-1], codes.shape[0])
