"""The chain of nodes that computes one segment's attention, and which of them can serve many segments at once.

Chains are batched by stacking: in each value, the segments' first axes are joined end to end. A node can be in
a chain if it treats the entries along that axis independently, or only moves its elements.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from lowering.ir import ops
from lowering.ir.graph import Node, Value, map_values
from lowering.ir.ops import effects, families
from lowering.ir.ops.families import ATTENTION, SOFTMAXES, aten, with_copies

RESHAPES = with_copies(families.RESHAPES | families.SQUEEZES)
PERMUTATIONS = with_copies(families.PERMUTATIONS - aten("t numpy_T movedim moveaxis"))
EXPANSIONS = with_copies(aten("expand"))
_COPIES = families.CASTS | families.CLONES | with_copies(families.ALIASES)
_ELEMENTWISE = _COPIES | aten("dropout full_like zeros_like ones_like masked_fill where")
_ALONG_AXES = SOFTMAXES | families.SUMS | aten("any all amax")
_PRODUCTS = ATTENTION | families.BATCHED_PRODUCTS
_LONGEST = 96


class Chain(NamedTuple):
    result: Value
    nodes: list[Node]  # in an order to run them in
    leaves: list[Value]  # what it reads that is stacked; the rest of what it reads is the same for each segment
    signature: Any  # equal for chains that differ in their leaves alone

    @property
    def attention_calls(self) -> int:
        return sum(node.packet in ATTENTION or node.packet in SOFTMAXES for node in self.nodes)


def chain_of(result: Value, consumer: Node) -> Chain:
    """The nodes that serve only to compute `result`, as far back as they can be batched."""
    inside, nodes, shared, pending = {consumer}, list[Node](), set[Value](), [result]
    while pending and len(nodes) < _LONGEST:
        value = pending.pop()
        node = value.producer
        if node is None or node in inside or value in shared:
            continue
        if all(user in inside or user.op == effects.METADATA_ASSERT for user in value.uses):
            if stacked := stacked_operands(node):
                inside.add(node)
                nodes.append(node)
                shared.update(operand for operand in node.operands if operand not in stacked)
                pending += stacked
    nodes.reverse()
    made = {node.result: ("node", at) for at, node in enumerate(nodes)}
    read = (value for node in nodes for value in stacked_operands(node))
    leaves = [value for value in dict.fromkeys((*read, result)) if value not in made]
    names = made | {value: ("leaf", at) for at, value in enumerate(leaves)}
    steps = tuple(_describe_node(node, names) for node in nodes)
    return Chain(result, nodes, leaves, (steps, tuple((str(leaf.type), leaf.tensor.device) for leaf in leaves)))


def _describe_node(node: Node, names: dict[Value, tuple[str, int]]) -> Any:
    stacked = stacked_operands(node)

    def name(value: Value) -> Any:
        return names[value] if value in stacked else ("shared", value.name)

    return node.op, repr(map_values((node.args, node.kwargs), name))


def stacked_operands(node: Node) -> list[Value]:
    """The operands that are stacked when the node is batched; none if it cannot be. The others broadcast."""
    if len(node.results) != 1 or node.annotations or node.result.mentions or not effects.is_pure(node):
        return []
    if not all(value.is_tensor and value.tensor.is_static for value in (*node.operands, node.result)):
        return []
    packet, result = node.packet, node.result.tensor
    if not node.operands or not result.rank or not result.numel:
        return []
    first = node.operands[0]
    if packet in RESHAPES or packet in PERMUTATIONS:
        return [first] if first.tensor.rank and first.tensor.dtype is result.dtype else []
    if packet in _ALONG_AXES:
        axes = node.arg("dim", None)
        axes = (axes,) if type(axes) is int else axes
        return [first] if axes and all(axis % first.tensor.rank for axis in axes) else []
    leading = result.rank, result.shape[:1]
    aligned = [value for value in node.operands if (value.tensor.rank, value.tensor.shape[:1]) == leading]
    if packet == "aten.einsum":
        return aligned if len(aligned) == len(node.operands) and _leads_every_term(node.arg(0), result.rank) else []
    if packet in _PRODUCTS:
        factors = node.operands[:3] if packet in ATTENTION else node.operands[-2:]
        return aligned if result.rank > 2 and all(factor in aligned for factor in factors) else []
    if packet in _ELEMENTWISE or packet in EXPANSIONS:
        return aligned if first in aligned or packet == "aten.where" else []
    schema = ops.schema(node.op) if node.op.startswith("aten.") else None
    return aligned if schema and "pointwise" in schema.tags else []


def _leads_every_term(equation: str, rank: int) -> bool:
    """Whether the first axis of an `einsum` is a batch axis. Its operands have the rank of its result."""
    terms = re.split(",|->", equation.replace(" ", ""))
    if all(term.startswith("...") and len(term) == len(terms[-1]) < rank + 3 for term in terms):
        return "->" in equation
    return "->" in equation and all(term[:1] == terms[0][:1] and term.count(term[:1]) == 1 for term in terms)
