"""OpenVINO's IR, and its runtime on the CPU."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import openvino
import torch
from torch.export import ExportedProgram

from lowering.ir.types import DType
from lowering.targets.backends.arrays import dtype_of, fake_inputs, to_array, to_tensor
from lowering.targets.backends.messages import Conversion, Interface, Port


def convert(program: ExportedProgram, conversion: Conversion) -> None:
    shapes = [getattr(fake, "shape", ()) for fake in fake_inputs(program)]
    # The converter makes every size of every input dynamic, unless it is told them.
    declared = [openvino.PartialShape([size if isinstance(size, int) else -1 for size in shape]) for shape in shapes]
    model = openvino.convert_model(program, input=declared)
    for port, name in zip(model.outputs, conversion.outputs, strict=True):
        port.get_tensor().set_names({name} | port.get_names().intersection(conversion.inputs + conversion.outputs))
    _renumber(model)
    openvino.save_model(model, conversion.destination, compress_to_fp16=False)


def _renumber(model: Any) -> None:
    """A layer without a name is numbered by a counter of the whole process."""
    model.set_friendly_name("model")
    for position, op in enumerate(model.get_ordered_ops()):
        if op.get_type_name() != "Parameter" and re.fullmatch(r"[A-Z]\w*_[0-9]+", op.get_friendly_name()):
            op.set_friendly_name(f"{op.get_type_name()}_{position}")


class Model:
    def __init__(self, path: Path) -> None:
        core = openvino.Core()
        stored = core.read_model(path)  # compiling gives an input the names of the idle ops on it too
        self.interface = Interface(list(map(_port, stored.inputs)), list(map(_port, stored.outputs)))
        # On a CPU that has bfloat16, the runtime would compute in it.
        self._model = core.compile_model(stored, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def call(self, calls: list[list[Any]]) -> list[Any]:
        request = self._model.create_infer_request()
        for items in calls:
            for position, item in enumerate(items):
                request.set_input_tensor(position, _to_openvino(item))
            request.infer()
        return [_from_openvino(request.get_output_tensor(at)) for at in range(len(self.interface.outputs))]


def _to_openvino(item: Any) -> Any:
    if getattr(item, "dtype", None) != torch.bfloat16:
        return openvino.Tensor(to_array(item))
    tensor = openvino.Tensor(openvino.Type.bf16, list(item.shape))
    tensor.data[...] = to_array(item.view(torch.float16))  # it shows the bits of bfloat16 as float16
    return tensor


def _from_openvino(tensor: Any) -> torch.Tensor:
    result = to_tensor(tensor.data)
    return result.view(torch.bfloat16) if tensor.element_type == openvino.Type.bf16 else result


def _port(port: Any) -> Port:
    element, shape = port.get_element_type(), port.get_partial_shape()
    dtype = DType.bfloat16 if element == openvino.Type.bf16 else dtype_of(element.to_dtype())
    sizes = [size.get_length() if size.is_static else None for size in shape] if shape.rank.is_static else []
    return Port(port.get_any_name() if port.get_names() else "", dtype, tuple(sizes))
