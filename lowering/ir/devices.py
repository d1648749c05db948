"""Change the devices that a program names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lowering.ir.program import Program
from lowering.ir.types import Device, TensorType


def move(program: Program, change: Callable[[Device], Device]) -> None:
    """In its values, arguments and weights. The sample inputs are the caller's to change."""

    def moved(value_type: Any) -> Any:
        if not isinstance(value_type, TensorType) or (device := change(value_type.device)) == value_type.device:
            return value_type
        return replace(value_type, device=device, unknown=b"")

    for graph in program.graph.graphs():
        for value in graph.values():
            value.type = moved(value.type)
    for node in program.graph.walk():
        for position, argument in enumerate(node.arguments):
            if isinstance(argument.value, Device) and (device := change(argument.value)) != argument.value:
                node.set_arg(position, device)
    program.weights = {name: replace(weight, type=moved(weight.type)) for name, weight in program.weights.items()}
