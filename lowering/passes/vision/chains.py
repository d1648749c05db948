"""The chain of nodes that computes one segment's attention, and which of them can serve many segments at once.

Chains are batched by stacking: in each value, the segments' first axes are joined end to end. A node can be in
a chain if it treats the entries along that axis independently, or only moves its elements.
"""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

import torch

from lowering.bridge import operators
from lowering.ir.graph import Node, Value, map_values
from lowering.ir.ops import effects


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}{suffix}" for name in names.split() for suffix in ("", "_copy"))


RESHAPES = _aten("view _unsafe_view reshape flatten unflatten squeeze unsqueeze")
PERMUTATIONS = _aten("permute transpose swapaxes swapdims mT")
EXPANSIONS = _aten("expand")
_ELEMENTWISE = _aten("to _to contiguous clone alias detach dropout full_like zeros_like ones_like masked_fill where")
_SOFTMAXES = _aten("softmax _softmax _safe_softmax")
_ALONG_AXES = _SOFTMAXES | _aten("any all sum amax mean")
_FUSED = _aten("scaled_dot_product_attention")
_PRODUCTS = _FUSED | _aten("matmul bmm baddbmm")
_LONGEST = 96


class Chain(NamedTuple):
    result: Value
    nodes: list[Node]  # in an order to run them in
    leaves: list[Value]  # what it reads that is stacked; the rest of what it reads is the same for each segment
    signature: Any  # equal for chains that differ in their leaves alone

    @property
    def attention_calls(self) -> int:
        return sum(node.packet in _FUSED or node.packet in _SOFTMAXES for node in self.nodes)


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
    steps = tuple(_step(node, names) for node in nodes)
    return Chain(result, nodes, leaves, (steps, tuple((str(it.type), it.tensor.device) for it in leaves)))


def _step(node: Node, names: dict[Value, tuple[str, int]]) -> Any:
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
    aligned = [it for it in node.operands if (it.tensor.rank, it.tensor.shape[:1]) == (result.rank, result.shape[:1])]
    if packet == "aten.einsum":
        return aligned if len(aligned) == len(node.operands) and _leads_every_term(node.arg(0), result.rank) else []
    if packet in _PRODUCTS:
        factors = node.operands[:3] if packet in _FUSED else node.operands[-2:]
        return aligned if result.rank > 2 and all(factor in aligned for factor in factors) else []
    if packet in _ELEMENTWISE or packet in EXPANSIONS:
        return aligned if first in aligned or packet == "aten.where" else []
    return aligned if _is_pointwise(node.op) else []


def _leads_every_term(equation: str, rank: int) -> bool:
    """Whether the first axis of an `einsum` is a batch axis. Its operands have the rank of its result."""
    terms = re.split(",|->", equation.replace(" ", ""))
    if all(term.startswith("...") and len(term) == len(terms[-1]) < rank + 3 for term in terms):
        return "->" in equation
    return "->" in equation and all(term[:1] == terms[0][:1] and term.count(term[:1]) == 1 for term in terms)


@cache
def _is_pointwise(op: str) -> bool:
    try:
        return op.startswith("aten.") and torch.Tag.pointwise in operators.resolve(op).tags
    except operators.Unavailable:
        return False
