"""ExecuTorch, with XNNPACK and portable kernels for the rest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from lowering.ir.types import DType
from lowering.targets.backends.messages import Conversion, Interface, Port

_DTYPES = {
    0: DType.uint8, 1: DType.int8, 2: DType.int16, 3: DType.int32, 4: DType.int64, 5: DType.float16,
    6: DType.float32, 7: DType.float64, 9: DType.complex64, 10: DType.complex128, 11: DType.bool, 15: DType.bfloat16,
}  # fmt: skip


def convert(program: ExportedProgram, conversion: Conversion) -> None:
    others = {name: torch.export.load(path) for name, path in conversion.methods.items() if path != conversion.source}
    methods = {next(iter(conversion.methods), "forward"): program} | others
    edge = to_edge_transform_and_lower(methods, partitioner=[XnnpackPartitioner()])
    # Unless it is told otherwise, the converter leaves out the first contents of a buffer that a call writes to.
    state = []
    for signature in (edge.exported_program(method).graph_signature for method in methods):
        written = set(signature.buffers_to_mutate.values())
        state += [name for name, target in signature.inputs_to_buffers.items() if target in written]
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(state)])
    with conversion.destination.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)


class Model:
    def __init__(self, path: Path, name: str = "forward") -> None:
        self._bytes, self._name = path.read_bytes(), name
        self._program, method = self._load()
        meta = method.metadata
        inputs = [_port(meta, position) for position in range(meta.num_inputs())]
        self.interface = Interface(inputs, [Port("")] * meta.num_outputs())

    def _load(self) -> tuple[Any, Any]:
        """A program keeps its methods, and they keep their state."""
        program = Runtime.get().load_program(self._bytes)
        if self._name not in program.method_names:
            raise ValueError(f"it has no method {self._name}, only {', '.join(sorted(program.method_names))}")
        return program, program.load_method(self._name)

    def call(self, calls: list[list[Any]]) -> list[Any]:
        self._program, method = self._load()
        for items in calls:
            outputs = method.execute([_lay_out(item) for item in items])
        return [item.clone() if isinstance(item, torch.Tensor) else item for item in outputs]


def _lay_out(item: Any) -> Any:
    """The runtime takes contiguous tensors, and those that are channels last."""
    if not isinstance(item, torch.Tensor) or item.is_contiguous(memory_format=torch.channels_last):
        return item
    return item.contiguous()


def _port(meta: Any, position: int) -> Port:
    try:
        tensor = meta.input_tensor_meta(position)
    except IndexError:  # it is a number
        return Port("")
    sizes = tuple(tensor.sizes())
    return Port("", _DTYPES.get(tensor.dtype()), (None,) * len(sizes), sizes)
