"""Open `no_grad` and `autocast` regions so that they can be cut, and close them again in each stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

from lowering.ir.graph import Graph, Node
from lowering.ir.program import Program
from lowering.ir.regions import enclose, inline
from lowering.ir.subgraphs import AUTOCAST, WRAPPERS

Regions = dict[Node, tuple[Node, ...]]  # for a node, the wrappers that it was in, outermost first

_DIVISIBLE = (AUTOCAST, "higher_order.wrap_with_set_grad_enabled")


def open_all(program: Program, least_weights: int = 2) -> Regions:
    """Inline each region that reads so many weights."""
    regions, pending = Regions(), program.graph.nodes()
    for wrapper in pending:
        if wrapper.op not in _DIVISIBLE or sum(map(bool, map(program.weight_of, wrapper.operands))) < least_weights:
            continue
        copies = inline(wrapper.subgraphs[0]).nodes
        regions |= dict.fromkeys(copies, (*regions.get(wrapper, ()), wrapper))
        pending += copies
    return regions


def close_all(graph: Graph, regions: Mapping[Node, tuple[Node, ...]]) -> None:
    """Put each run of nodes back into a region like the one that it came from, the innermost first."""
    inside = dict(regions)
    for depth in range(max(map(len, inside.values()), default=0), 0, -1):
        for wrappers, run in groupby(graph.nodes(), lambda node: inside.get(node, ())):
            if len(wrappers) == depth:
                inside[_enclose(list(run), wrappers[-1])] = wrappers[:-1]


def _enclose(run: Sequence[Node], like: Node) -> Node:
    return enclose(run, like.op, like.arguments[: WRAPPERS[like.op] - 1], like, like.subgraphs[0].unknown)
