"""What a target minds of a program's inputs and outputs, which no node need show. It imports no torch."""

from __future__ import annotations

from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.targets.target import Target

# What a value is held in where its dtype is lacking.
SUBSTITUTES = {
    DType.int64: DType.int32,
    DType.float64: DType.float32,
    DType.bfloat16: DType.float32,
    DType.float16: DType.float32,
}


def find_lacking(target: Target) -> set[DType]:
    """The dtypes that it lacks and has a substitute for."""
    taken = target.limits.dtypes
    return {old for old, new in SUBSTITUTES.items() if taken is not None and old not in taken and new in taken}


def has_too_many_axes(value: Value, target: Target) -> bool:
    return value.is_tensor and target.limits.max_rank is not None and value.tensor.rank > target.limits.max_rank


def needs_work(program: Program, target: Target, banned: set[DType]) -> bool:
    """`banned` dtypes must leave the signature too."""
    edge = [value for value in (*program.graph.inputs, *program.graph.sink.operands) if value.is_tensor]
    return any(has_too_many_axes(value, target) or value.tensor.dtype in banned for value in edge)


def describe_misfits(program: Program, target: Target) -> list[str]:
    """The inputs and outputs that have too many axes. The caller passes and expects them so."""
    named = [(f"the input {value.name}", value) for value in program.user_inputs]
    for position, (output, spec) in enumerate(zip(program.graph.outputs, program.outputs, strict=True)):
        if type(output) is Value:
            named.append((f"the state {spec.target}" if spec.target else f"output {position} ({output.name})", output))
    return [
        f"{target.name} takes at most {target.limits.max_rank} axes, and {name} has {value.tensor.rank}"
        for name, value in named
        if has_too_many_axes(value, target)
    ]
