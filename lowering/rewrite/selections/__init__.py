"""Do without the sizes that a mask selects, where the final shape is static, as in `x[mask] = f(x[mask])`.

Each selected value gets a *twin*, which has a row for every element of the mask. An op that treats each row by itself
runs on the twins as it is, and one that ends the selection takes the mask into account. So this is no rule for one
node: a selection goes whole, with the checks of its size, or stays whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Node
from lowering.rewrite.editor import Editor
from lowering.rewrite.selections.rows import data_axes, identify, mask_of
from lowering.rewrite.selections.twins import Twins

_WITHOUT_MASK = ("aten.item.default", "aten._local_scalar_dense.default", "aten.bincount.default")


def remove_selections(editor: Editor, is_legal: Callable[[Node], bool]) -> list[Node]:
    """In a functional program, remove the selections that have an illegal node. Return the nodes that began them."""
    removed: list[Node] = []
    for graph in editor.program.graph.graphs():
        order = {node: place for place, node in enumerate(graph.nodes())}
        for sources in _group_sources(graph.nodes()):
            region = set(_find_region(sources))
            if not region <= order.keys() or all(map(is_legal, region)):
                continue
            twins = Twins(editor)
            try:
                twins.replace(sorted(region, key=order.__getitem__), sources)
            except CannotLower:
                twins.discard()
                continue
            removed += sources
            if twins.cost:
                editor.notes.append(Problem(twins.cost, sources[0].site))
    editor.forget_memory()
    return removed


def begins_selection(node: Node) -> bool:
    return node.op in _WITHOUT_MASK or mask_of(node) is not None


def _group_sources(nodes: Sequence[Node]) -> list[list[Node]]:
    """By their mask. An `item` can go if it is only checked, and a `bincount` if it is cut to a static length."""
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        if mask := mask_of(node):
            groups.setdefault(identify(mask), []).append(node)
        elif node.op in _WITHOUT_MASK:
            groups[node] = [node]
    return list(groups.values())


def _find_region(sources: Sequence[Node]) -> Iterator[Node]:
    """The nodes that read what is selected, or its size."""
    pending, seen = list(sources), set(sources)
    while pending:
        yield (node := pending.pop())
        for value in node.results:
            if node in sources or not value.is_tensor or data_axes(value):
                pending += (user for user in value.uses if user not in seen)
                seen.update(value.uses)
