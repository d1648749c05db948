"""Put random numbers in the place of a program's weights, and of its samples, which follow from weights."""

from __future__ import annotations

from dataclasses import replace

import torch

from lowering.bridge import tensors
from lowering.errors import CannotLower
from lowering.ir import samples, signature, storage
from lowering.ir.program import Data, Program
from lowering.ir.types import DType

_INDICES_AND_MASKS = (DType.int64, DType.bool)


def randomize(program: Program) -> Program:
    """Each tensor keeps about its range, so that scales and variances stay positive."""
    program, generator = program.copy(), torch.Generator().manual_seed(0)
    program.members, program.origin = storage.plain_members(), None
    drawn: dict[object, Data] = {}
    for name, weight in program.weights.items():
        if weight.is_pickled:
            raise CannotLower(f"the weight {name} is a pickle, which is never opened")
        if data := weight.data:
            if data.identity not in drawn:
                drawn[data.identity] = _draw_like(data, generator)
            program.weights[name] = replace(weight, type=drawn[data.identity].type, blob=drawn[data.identity].blob)
    stored = samples.read(program).items()
    signature.set_samples(program, {value: _draw_like(leaf, generator) for value, leaf in stored if type(leaf) is Data})
    return program


def _draw_like(data: Data, generator: torch.Generator) -> Data:
    tensor = tensors.to_tensor(data)
    if data.type.dtype not in _INDICES_AND_MASKS and tensor.numel():
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        low, high = (float(f"{bound:.1g}") for bound in real.float().nan_to_num(0, 0, 0).aminmax())
        numbers = torch.rand(real.shape, generator=generator, dtype=torch.float64) * (high - low) + low
        if not real.is_floating_point():
            numbers = numbers.round().clamp(int(real.min()), int(real.max()))
        tensor = torch.view_as_complex(numbers.to(real.dtype)) if tensor.is_complex() else numbers.to(real.dtype)
    return tensors.to_data_like(tensor, data.type)
