"""LiteRT, by litert-torch, and its interpreter."""

from __future__ import annotations

import re
import traceback
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import litert_torch
import torch
from ai_edge_litert.interpreter import Interpreter
from torch.export import ExportedProgram

from lowering.targets.backends.arrays import dtype_of, example_size, fake_inputs, to_array, to_tensor
from lowering.targets.backends.messages import Conversion, Interface, Port


class _Named(torch.nn.Module):
    """The converter exports a module again, and names the file's inputs and outputs after keywords and keys."""

    def __init__(self, program: ExportedProgram, conversion: Conversion) -> None:
        super().__init__()
        self.model = program.module()

        def forward(**inputs: Any) -> dict[str, Any]:
            return dict(zip(conversion.outputs, self.model(*inputs.values()), strict=True))

        # Export pairs dynamic sizes with parameters, and cannot do so for `**inputs`.
        parameters = [Parameter(name, Parameter.KEYWORD_ONLY) for name in conversion.inputs]
        vars(forward)["__signature__"] = Signature(parameters)
        self.forward = forward


def convert(program: ExportedProgram, conversion: Conversion) -> None:
    """Few of the converter's ops take dynamic sizes. If one does not, the file has the sizes of the samples."""
    fakes = dict(zip(conversion.inputs, fake_inputs(program), strict=True))
    examples = {name: _make_example(fake) for name, fake in fakes.items()}
    dynamic = {name: _find_dynamic_axes(fake) for name, fake in fakes.items()}

    def write(**options: Any) -> None:
        module = _Named(program, conversion)
        litert_torch.convert(module, sample_kwargs=examples, **options).export(str(conversion.destination))

    if any(dynamic.values()):
        try:
            write(dynamic_shapes=dynamic)
            Model(conversion.destination)
            return
        except Exception:
            traceback.print_exc()
    write()


def _make_example(fake: torch.Tensor) -> torch.Tensor:
    return torch.zeros(list(map(example_size, fake.shape)), dtype=fake.dtype)


def _find_dynamic_axes(fake: torch.Tensor) -> dict[int, Any]:
    return {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(fake.shape) if not isinstance(size, int)}


class Model:
    def __init__(self, path: Path) -> None:
        interpreter = Interpreter(model_path=str(path))
        interpreter.allocate_tensors()
        self._runner = runner = interpreter.get_signature_runner()
        self.interface = Interface(_ports(runner.get_input_details()), _ports(runner.get_output_details()))

    def call(self, calls: list[list[Any]]) -> list[Any]:
        feed = {port.name: to_array(item) for port, item in zip(self.interface.inputs, calls[-1], strict=True)}
        outputs = self._runner(**feed)
        return [to_tensor(outputs[port.name]) for port in self.interface.outputs]


def _ports(details: dict[str, Any]) -> list[Port]:
    """A signature has no order. The converter's own names are numbered: args_0, output_0."""
    ports = [
        Port(name, dtype_of(entry["dtype"]), tuple(int(n) if n >= 0 else None for n in entry["shape_signature"]))
        for name, entry in details.items()
    ]
    return sorted(ports, key=lambda port: [int(digits) for digits in re.findall("[0-9]+", port.name)])
