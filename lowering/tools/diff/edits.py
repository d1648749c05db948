"""Judge each matched pair of nodes, and merge the two graphs into one list of kept, removed and added rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from lowering.analysis.memory import Memory
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.ops import effects, families
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.matching import in_order

KEPT, REMOVED, ADDED = " ", "-", "+"

_REACH = 200  # how many unmatched nodes a splice may span before its user is shown as changed


class Row(NamedTuple):
    """One line of the merged graphs. A kept row is the new program's."""

    sign: str
    node: Node
    depth: int
    kind: str = ""  # "" if kept; or "added", "removed", "changed", "moved", "annotated", "rewired"
    part: Graph | str | None = None  # in place of the node itself: a subgraph's header, or the key of a remark


def module_of(node: Node) -> str:
    """A node that a tool inserted may record no module. It counts towards that of a user nearby."""
    for _ in range(4):
        if node.modules or not node.results or not node.results[0].uses:
            break
        node = next(iter(node.results[0].uses))
    return node.module


class Edits:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._nodes, self._values = alignment.matching.nodes, alignment.matching.values
        self._sources: dict[Value, frozenset[Value] | None] = {}

    def rows(self) -> list[Row]:
        return list(self._merge_graphs(self._alignment.old.graph, self._alignment.new.graph, 0))

    def _merge_graphs(self, old: Graph, new: Graph, depth: int) -> Iterator[Row]:
        olds, news = [*old.nodes(), old.sink], [*new.nodes(), new.sink]
        partners = self._nodes
        anchors = in_order(olds, news, partners)
        is_shuffled = len(anchors) < 2 * sum(node in partners for node in news)
        moved = self._find_moved(olds, news) if is_shuffled else set()
        anchors -= moved
        leaving: dict[Node | None, list[Node]] = defaultdict(list)  # by the anchor that they follow
        last = None
        for node in olds:
            if node in anchors:
                last = partners[node]
            elif node not in partners or node in moved:
                leaving[last].append(node)

        def removed_after(anchor: Node | None) -> Iterator[Row]:
            for node in leaving.get(anchor, ()):
                yield from self._list_node(REMOVED, node, depth, "moved" if node in moved else "removed")

        yield from removed_after(None)
        for node in news:
            if node not in partners or node in moved:
                yield from self._list_node(ADDED, node, depth, "moved" if node in moved else "added")
            else:
                yield from self._merge_nodes(partners[node], node, depth)
            if node in leaving:
                yield from removed_after(node)

    def _list_node(self, sign: str, node: Node, depth: int, kind: str) -> Iterator[Row]:
        yield Row(sign, node, depth, kind)
        yield from (Row(sign, node, depth + 1, kind, key) for key in self._alignment.spell_new.remarks(node))
        for subgraph in node.subgraphs:
            yield from self._list_graph(sign, subgraph, depth + 1, kind)

    def _list_graph(self, sign: str, graph: Graph, depth: int, kind: str) -> Iterator[Row]:
        assert graph.owner is not None
        yield Row(sign, graph.owner, depth, kind, graph)
        for node in (*graph.nodes(), graph.sink):
            yield from self._list_node(sign, node, depth + 1, kind)

    def _merge_nodes(self, old: Node, new: Node, depth: int) -> Iterator[Row]:
        spell_old, spell_new = self._alignment.spell_old, self._alignment.spell_new
        if (kind := self._judge_pair(old, new)) == "changed":
            yield from (Row(REMOVED, old, depth, kind), Row(ADDED, new, depth, kind))
        else:
            yield Row(KEPT, new, depth, kind)
        if new is self._alignment.new.graph.sink:  # its remarks are the program's, which the summary shows
            return
        before, after = spell_old.remarks(old), spell_new.remarks(new)
        if before != after:
            for sign, node, ours, theirs in ((REMOVED, old, before, after), (ADDED, new, after, before)):
                keys = (key for key in ours if ours[key] != theirs.get(key))
                yield from (Row(sign, node, depth + 1, "annotated", key) for key in keys)
        if new.op.startswith("higher_order."):
            yield from self._merge_subgraphs(old, new, depth + 1)

    def _merge_subgraphs(self, old: Node, new: Node, depth: int) -> Iterator[Row]:
        olds, news = old.subgraphs, new.subgraphs
        for ours, theirs in zip(olds, news, strict=False):
            if self._alignment.spell_old.header(ours) == self._alignment.spell_new.header(theirs):
                yield Row(KEPT, new, depth, "", theirs)
            else:
                yield from (Row(REMOVED, old, depth, "changed", ours), Row(ADDED, new, depth, "changed", theirs))
            yield from self._merge_graphs(ours, theirs, depth + 1)
        for graph in olds[len(news) :]:
            yield from self._list_graph(REMOVED, graph, depth, "removed")
        for graph in news[len(olds) :]:
            yield from self._list_graph(ADDED, graph, depth, "added")

    def _judge_pair(self, old: Node, new: Node) -> str:
        """A node that only reads what was put in, or what is left where something was taken out, is kept.

        It is "rewired" if other nodes still read its old operand, so that a hunk must show which ones do not.
        """
        labels = self._alignment.matching.labels
        if labels[old] != labels[new]:
            return "changed"
        type_old, type_new = self._alignment.spell_old.type, self._alignment.spell_new.type
        for a, b in zip(old.results, new.results, strict=True):
            if type_old(a.type) != type_new(b.type):
                return "changed"
        verdict = ""
        for a, b in zip(old.operands, new.operands, strict=True):
            if self._values.get(a) is not b:
                if not self._is_splice(a, b):
                    return "changed"
                verdict = "rewired" if self._is_partial(a, b) else verdict
        return verdict

    def _is_splice(self, old: Value, new: Value) -> bool:
        """Whether removed and added nodes alone account for a user of `old` now reading `new`."""
        ours, theirs = self._sources_of(old), self._sources_of(new)
        if ours is None or theirs is None or (old in self._values and new in self._values):
            return False
        if old not in self._values and new not in self._values and not (ours and theirs):
            return True
        return not theirs.isdisjoint(map(self._values.__getitem__, ours))

    def _sources_of(self, value: Value) -> frozenset[Value] | None:
        """The matched values that a value is computed from, through unmatched ones; None if they are far."""
        if value not in self._sources:
            seen, pending = {value}, [value]
            while pending and len(seen) <= _REACH:
                if (current := pending.pop()) not in self._values and current.producer:
                    fresh = set(current.producer.operands[: _REACH + 1]) - seen
                    pending += fresh
                    seen |= fresh
            self._sources[value] = None if len(seen) > _REACH else frozenset(filter(self._values.__contains__, seen))
        return self._sources[value]

    def _is_partial(self, old: Value, new: Value) -> bool:
        return self._successors[old] > 1 or self._successors[new] > 1

    @cached_property
    def _successors(self) -> Counter[Value]:
        """For each value, how many values of the other side its matched users read in its place."""
        graphs = self._alignment.new.graph.graphs()
        users = (node for graph in graphs for node in (*graph.nodes(), graph.sink) if node in self._nodes)
        pairs = {pair for node in users for pair in zip(self._nodes[node].operands, node.operands, strict=False)}
        return Counter(value for pair in pairs for value in pair)

    @cached_property
    def _memories(self) -> tuple[Memory, Memory]:
        return Memory.of(self._alignment.old), Memory.of(self._alignment.new)

    def _find_moved(self, olds: list[Node], news: list[Node]) -> set[Node]:
        """The nodes, of both sides, whose other place in the order can change a result.

        Nodes with effects must keep their order, and a reader of written memory its place among them.
        """
        partners = self._nodes
        acting = ([node for node in nodes if node in partners and _has_effect(node)] for nodes in (olds, news))
        fixed = in_order(next(acting), next(acting), partners)
        epochs: dict[Node, int] = {}
        for nodes, memory in zip((olds, news), self._memories, strict=True):
            epoch = 0
            for node in nodes:
                if node in fixed:
                    epoch += 1
                elif node in partners and _has_effect(node):
                    epochs[node] = -1
                elif node in partners and any(map(memory.is_written, node.operands)):
                    epochs[node] = epoch
        moved = {node for node, epoch in epochs.items() if epoch < 0 or epoch != epochs.get(partners[node], epoch)}
        return moved | {partners[node] for node in moved}


def _has_effect(node: Node) -> bool:
    if node.target == "output" or effects.is_pure(node):
        return False
    return not node.op.startswith(families.CHECK_PREFIXES)
