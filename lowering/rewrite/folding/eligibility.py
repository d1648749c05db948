"""Which weights count as constants, which nodes may be computed ahead of time, and which subgraphs entered."""

from __future__ import annotations

from functools import cache

from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.ir import subgraphs
from lowering.ir.graph import Node, Opaque, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.ir.types import FLOATING, Layout, ObjectType

_MATHS = ("aten.", "prims.", *families.NUMBER_PREFIXES)
_MOST_BYTES = 1 << 31  # of one computed value


def readable_weights(program: Program) -> list[Value]:
    plain = filter(_is_plain, program.weight_inputs)
    return [value for value in plain if (weight := program.weight_of(value)) and weight.data]


def unpredictable_memory(program: Program, memory: Memory) -> set[Value]:
    """The groups of aliases whose contents can differ from call to call: state, and the weights tied to it."""
    groups = set()
    if not program.is_functional:  # nothing says what such an op does to its operands
        opaque = (node for node in program.graph.walk() if node.op.startswith("higher_order.") and not node.subgraphs)
        groups = {memory.group(value) for node in opaque for value in node.operands if value.is_tensor}
    written = memory.written_inputs(also=lambda value: memory.group(value) in groups)
    return groups | {memory.group(value) for value in written if program.weight_of(value)}


def can_compute(node: Node, *, autocast: bool = False) -> bool:
    """Quantization stays for the back end to see, and so does whatever an annotation is on or refers to."""
    if node.op in subgraphs.LOOPS:
        inside = (inner for graph in node.subgraphs for inner in graph)
        is_safe = effects.is_pure(node) and all(can_compute(inner, autocast=autocast) for inner in inside)
    else:
        is_safe = _is_plain_op(node.op) and not effects.is_random(node)
        is_safe = is_safe and (bool(node.results) or node.op.startswith(families.CHECK_PREFIXES))
    if not is_safe or any(type(argument.value) is Opaque for argument in node.arguments):
        return False
    made = [value for value in node.results if value.is_tensor]
    if made and (node.annotations or any(value.mentions for value in made)):
        return False
    if autocast and made and any(value.is_tensor and value.tensor.dtype in FLOATING for value in node.operands):
        return False
    return all(map(_is_plain, node.results)) and all(value.tensor.extent < _MOST_BYTES for value in made)


@cache
def _is_plain_op(op: str) -> bool:
    if not op.startswith(_MATHS) or "quantize" in op:
        return False
    try:
        operators.resolve(op)
    except operators.Unavailable:
        return False
    return True


def _is_plain(value: Value) -> bool:
    if not value.is_tensor:
        return not isinstance(value.type, ObjectType)
    tensor = value.tensor
    return tensor.layout is Layout.strided and tensor.device.kind != "meta" and not tensor.dtype.name.startswith("code")


def can_enter(node: Node) -> bool:
    """The calls of `invoke_subgraph` share one body by name, so none may get a body of its own."""
    return subgraphs.is_understood(node) and node.op != "higher_order.invoke_subgraph"
