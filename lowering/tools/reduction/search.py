"""Find the few nodes that a failure needs, by bisection: about log2(n) tries for each, wherever they lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile

from lowering.ir.graph import Node

Fails = Callable[[frozenset[Node]], bool]


def shrink(nodes: Sequence[Node], fails: Fails, suspects: Sequence[Node] = ()) -> None:
    """Ask `fails` about ever smaller sets. All of `nodes` together are taken to fail."""
    if any(fails(frozenset([node])) for node in suspects):
        return
    needed, rest = frozenset[Node](), list(nodes)
    while rest and not (needed and fails(needed)):
        near = [node for node in rest if any(user in needed for value in node.results for user in value.uses)]
        if near and fails(needed.union(near)):
            rest = near
        count = _count_needed(rest, needed, fails)
        if count == len(rest) and not fails(needed.union(rest)):  # cutting as such has made the failure go
            return
        # The first search finds the last node that is needed. The others go back from there.
        needed, rest = needed | {rest[count - 1]}, rest[: count - 1] if needed else rest[: count - 1][::-1]


def _count_needed(rest: Sequence[Node], needed: frozenset[Node], fails: Fails) -> int:
    """The length of the shortest beginning of `rest` that fails together with `needed`."""
    passing, failing = 0, len(rest)
    while failing - passing > 1:
        count = _choose_cut(rest, passing, failing)
        if fails(needed.union(rest[:count])):
            failing = count
        else:
            passing = count
    return failing


def _choose_cut(nodes: Sequence[Node], low: int, high: int) -> int:
    """Near the middle, between the outermost modules that meet there."""
    middle, reach = (low + high) // 2, (high - low) // 10

    def count_shared_modules(cut: int) -> int:
        pairs = zip(nodes[cut - 1].modules, nodes[cut].modules, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    return min(
        range(middle - reach, middle + reach + 1), key=lambda cut: (count_shared_modules(cut), abs(cut - middle))
    )
