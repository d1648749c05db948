"""Which inputs and weights a call of a program may change."""

from __future__ import annotations

from collections.abc import Callable

from lowering.ir.graph import Value
from lowering.ir.program import Program


def written_inputs(program: Program, is_written_in_place: Callable[[Value], bool]) -> set[Value]:
    """Those that are written in place or through an output, and the weights that share memory with one of them."""
    targets = {("user_input" in spec.kind, spec.target) for spec in program.outputs if spec.target}
    written = {
        value
        for value, spec in program.inputs.items()
        if (not spec.target, spec.target or value.name) in targets or is_written_in_place(value)
    }
    blobs = {weight.blob for weight in map(program.weight_of, written) if weight and weight.has_memory}
    return written | {value for value in program.inputs if (it := program.weight_of(value)) and it.blob in blobs}
