"""PT2E calls a quantized weight `_frozen_param15`. Only the op that reads it tells whose it is."""

from __future__ import annotations

from lowering.ir.graph import Value
from lowering.ir.ops import families
from lowering.ir.program import Program

_NAMELESS = ("_frozen_param", "_scale_", "_zero_point_")


def name_frozen(program: Program) -> dict[str, str]:
    """A name such as `layers.0.up_proj.weight` for each such weight, by its key. The scales get one too."""
    found = {}
    for value in program.weight_inputs:
        if (target := program.inputs[value].target).startswith(_NAMELESS) and (name := _name(value)):
            found[target] = name
    return found


def _name(value: Value) -> str:
    for node in value.uses:
        argument = next((argument.name for argument in node.arguments if argument.value is value), "operand")
        if node.op not in families.QDQ:
            return ".".join(filter(None, [node.module, argument]))
        if name := _name(node.result):
            return name if node.arg(0) is value else f"{name}_{argument}"
    return ""
