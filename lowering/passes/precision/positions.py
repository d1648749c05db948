"""Arithmetic on positions needs float32 whatever the samples show: float16 cannot tell 2,049 from 2,048."""

from __future__ import annotations

from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.program import InputKind, Program
from lowering.passes.precision.literals import is_float

_PERIODIC = families.aten("sin cos polar remainder fmod floor ceil round trunc")


def find_nodes(program: Program) -> list[Node]:
    """Those that compute an angle or an index from integers and tables alone."""
    tables = (InputKind.BUFFER, InputKind.CONSTANT)
    from_integers: set[Value] = {value for value in program.weight_inputs if program.inputs[value].kind in tables}
    for node in program.graph:
        floats = [value for value in node.operands if is_float(value)]
        if node.packet not in families.EMBEDDINGS and from_integers.issuperset(floats):
            from_integers.update(node.results)
    found: dict[Node, None] = {}
    for node in reversed(program.graph.nodes()):
        operands = list(filter(is_float, node.operands))
        is_index = node.packet in families.CASTS and "int" in node.result.tensor.dtype.name
        is_end = operands and (is_index or node.packet in _PERIODIC)
        feeds_one = any(user in found for value in node.results if is_float(value) for user in value.uses)
        if (is_end or feeds_one) and from_integers.issuperset(operands):
            found[node] = None
    return list(found)
