"""Take the numbers off a program's accelerators. PyTorch reads `cuda` as the device that the process has chosen."""

from __future__ import annotations

from dataclasses import replace

from lowering.ir import devices, samples
from lowering.ir.program import Data, Program
from lowering.ir.types import Device, TensorType


def drop_ordinals(program: Program) -> None:
    is_sample_numbered = any(value.is_tensor and _is_numbered(value.tensor.device) for value in program.user_inputs)
    devices.move(program, lambda device: Device(device.kind))
    if is_sample_numbered:  # or else every rank that loads them would take memory on the first accelerator
        leaves = samples.read(program)
        changed = {
            position: Data(_without_ordinal(leaf.type), leaf.blob)
            for position, value in enumerate(program.user_inputs)
            if isinstance(leaf := leaves.get(value), Data)
        }
        program.samples = samples.edit(program, changed)


def _is_numbered(device: Device) -> bool:
    return device.ordinal is not None


def _without_ordinal(tensor_type: TensorType) -> TensorType:
    return replace(tensor_type, device=Device(tensor_type.device.kind))
