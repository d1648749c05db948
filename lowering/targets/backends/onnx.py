"""ONNX, by PyTorch's exporter, and ONNX Runtime on the CPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.export import ExportedProgram

from lowering.ir.types import DType
from lowering.targets.backends import marks
from lowering.targets.backends.arrays import to_array, to_tensor
from lowering.targets.backends.messages import Conversion, Interface, Port

_DTYPES = {"float": "float32", "double": "float64"}


def convert(program: ExportedProgram, conversion: Conversion) -> list[tuple[str, int]]:
    """Weights that are too large for one protobuf go to MODEL.onnx.data."""
    names = {"input_names": conversion.inputs, "output_names": conversion.outputs}
    exported = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    assert exported is not None
    found = marks.take_out(exported.model.graph) if conversion.has_marks else []
    if found:
        RemoveUnusedNodesPass()(exported.model)
    exported.save(conversion.destination)
    return found


class Model:
    def __init__(self, path: Path) -> None:
        self._session = session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.interface = Interface(list(map(_port, session.get_inputs())), list(map(_port, session.get_outputs())))

    def call(self, calls: list[list[Any]]) -> list[Any]:
        feed = {port.name: to_array(item) for port, item in zip(self.interface.inputs, calls[-1], strict=True)}
        return list(map(to_tensor, self._session.run(None, feed)))


def _port(formal: Any) -> Port:
    element = formal.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in formal.shape)
    return Port(formal.name, DType.__members__.get(_DTYPES.get(element, element)), shape)
