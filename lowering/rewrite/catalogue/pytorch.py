"""PyTorch's own decompositions, one step at a time, so that each op in between stays whole if it is legal."""

from __future__ import annotations

from lowering.analysis.memory import Memory
from lowering.bridge import decompositions
from lowering.ir.graph import Node
from lowering.rewrite.catalogue import general
from lowering.rewrite.rules import Match, match_of


@general(order=50)
def decompose_one_step(node: Node, memory: Memory) -> Match | None:
    if not decompositions.has_step(node.op):
        return None
    return match_of(decompositions.one_step, node, (node.op, node.args, node.kwargs), {})
