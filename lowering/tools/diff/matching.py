"""Guess which node of one graph is which node of another, from the flow of data. Names play no part.

A bad guess makes a diff longer, never wrong: `edits` checks every pair.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from lowering.ir import subgraphs
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.listing import Listing
from lowering.ir.ops.effects import METADATA_ASSERT
from lowering.tools.diff import sequences

Keys = Mapping[Node, Hashable]


class Matching:
    """One-to-one pairs of nodes and of values, of the old program and the new. Each map holds both directions."""

    def __init__(self) -> None:
        self.nodes: dict[Node, Node] = {}
        self.values: dict[Value, Value] = {}
        self.labels: dict[Node, int] = {}  # equal for nodes that differ at most in their operands and symbols
        self._numbers: dict[Hashable, int] = {}
        self._blind = Listing(lambda value: "%", lambda symbol: "?")

    def join(self, old: Value, new: Value) -> None:
        self.values[old], self.values[new] = new, old

    def pair(self, old: Node, new: Node) -> None:
        self.nodes[old], self.nodes[new] = new, old
        for results in zip(old.results, new.results, strict=False):
            self.join(*results)

    def match(self, old: Graph, new: Graph) -> None:
        """Match two graphs, whose inputs are joined already, and the subgraphs below them."""
        olds, news = old.nodes(), new.nodes()
        for node in (*olds, *news, old.sink, new.sink):
            self.labels[node] = self._numbers.setdefault(self._label(node), len(self._numbers))
        self.pair(old.sink, new.sink)
        if not self._pair_in_step(olds, news):
            _Search(self, [*olds, old.sink], [*news, new.sink]).run()
        for node in news:
            if node.op.startswith("higher_order.") and (other := self.nodes.get(node)):
                for pair in zip(other.subgraphs, node.subgraphs, strict=False):
                    self._join_inputs(*pair)
                    self.match(*pair)

    def _label(self, node: Node) -> Hashable:
        spell = self._blind
        arguments = [(arg.name, "%" if type(arg.value) is Value else spell.arg(arg.value)) for arg in node.arguments]
        if node.op == METADATA_ASSERT:  # a second export spells out its defaults
            arguments = [(name, text) for name, text in arguments if text != "None"]
        outputs = [spell.type(arg.type) if type(arg) is Value else spell.arg(arg) for arg in node.outputs]
        if len(node.results) > 1 or (node.results and type(node.outputs[0]) is not Value):
            outputs += [spell.type(value.type) for value in node.results]
        return node.target, *arguments, *outputs

    def _pair_in_step(self, olds: list[Node], news: list[Node]) -> bool:
        """Pair the nodes in order if that is all it takes."""
        labels = self.labels
        if [labels[node] for node in olds] != [labels[node] for node in news]:
            return False
        pairs = list(zip(olds, news, strict=True))
        joined = {a: b for old, new in pairs for a, b in zip(old.results, new.results, strict=True)}
        operands = (pair for old, new in pairs for pair in zip(old.operands, new.operands, strict=True))
        if not all((joined.get(a) or self.values.get(a)) is b for a, b in operands):
            return False
        for old, new in pairs:
            self.pair(old, new)
        return True

    def _join_inputs(self, old: Graph, new: Graph) -> None:
        """By position, unless some were added or removed: then by the operands that they receive."""
        assert old.owner is not None and new.owner is not None
        if len(old.inputs) != len(new.inputs):
            passed = zip(old.inputs, subgraphs.passed_by(old.owner), strict=False)
            receiver = {self.values.get(outer): inner for inner, outer in passed if type(outer) is Value}
            for inner, outer in zip(new.inputs, subgraphs.passed_by(new.owner), strict=False):
                if type(outer) is Value and outer in receiver:
                    self.join(receiver.pop(outer), inner)
        left, right = ([value for value in graph.inputs if value not in self.values] for graph in (old, new))
        for pair in zip(left, right, strict=False):
            self.join(*pair)


def operand_pairs(old: Node, new: Node) -> Iterator[tuple[Value, Value]]:
    """The operands that stand in the same place. Outputs count from the end, as mutations come before them."""
    order = -1 if old.target == "output" else 1
    return zip(old.operands[::order], new.operands[::order], strict=False)


class _Search:
    """A fixed number of sweeps over what is still unmatched, the surest evidence first."""

    def __init__(self, matching: Matching, olds: list[Node], news: list[Node]) -> None:
        self._matching, self._olds, self._news = matching, olds, news

    def run(self) -> None:
        labels = self._matching.labels
        nodes = (*self._olds, *self._news)
        # With its users, a label tells a node from a look-alike that was put in next to it.
        settings = {
            node: (labels[node], *sorted([labels[user] for value in node.results for user in value.uses]))
            for node in nodes
        }
        self._pair_readers(settings)
        # When the last block goes, the one before it ends as that did. It is still the block that it was.
        placed = {node: (labels[node], node.module) for node in nodes if node not in self._matching.nodes}
        self._pair_producers({node: (key, settings[node]) for node, key in placed.items()})
        self._pair_readers(placed, exact=True)
        self._pair_producers(settings)
        self._pair_readers(labels)
        self._pair_producers(labels)
        self._pair_in_order(placed)
        self._pair_readers(labels, twins=True)
        self._pair_in_order(labels)
        ops = {node: node.target for node in nodes}
        self._pair_readers(ops)
        self._pair_producers(ops)

    def _find_unmatched(self, keys: Keys) -> tuple[list[Node], list[Node]]:
        """The unmatched nodes that have a possible partner."""
        matched = self._matching.nodes
        olds, news = ([node for node in nodes if node not in matched] for nodes in (self._olds, self._news))
        common = {keys.get(node) for node in olds}.intersection(map(keys.get, news)) - {None}
        return [node for node in olds if keys.get(node) in common], [node for node in news if keys.get(node) in common]

    def _pair_readers(self, keys: Keys, *, twins: bool = False, exact: bool = False) -> None:
        """Pair nodes that are the only ones of their kind to read matched values. `twins` takes equals in order.

        With `exact`, all of a node's operands must be matched.
        """
        matching, (olds, news) = self._matching, self._find_unmatched(keys)
        partner = matching.values.get
        calls: dict[Hashable, list[Node]] = defaultdict(list)
        readers: dict[Hashable, list[Node]] = defaultdict(list)
        for node in reversed(olds + news):
            key = keys[node]
            calls[key, node.graph, *node.operands].append(node)
            for position, value in enumerate(node.operands):
                readers[key, position, value].append(node)

        def suitors(node: Node) -> set[Node]:
            """The other side's sole readers of this node's operands."""
            key, found = keys[node], set()
            for position, value in enumerate(node.operands):
                others = readers.get((key, position, partner(value)), ())
                if len(others) == 1 == len(readers[key, position, value]) and others[0] not in matching.nodes:
                    found.add(others[0])
            return found

        for new in news:
            key = keys[new]
            same = calls.get((key, olds[0].graph, *map(partner, new.operands)), [])
            while same and same[-1] in matching.nodes:
                same.pop()
            if same and (twins or len(same) == 1 == len(calls[key, new.graph, *new.operands])):
                matching.pair(same.pop(), new)
            elif not exact and len(found := suitors(new)) == 1 and suitors(old := found.pop()) == {new}:
                matching.pair(old, new)

    def _pair_producers(self, keys: Keys) -> None:
        """Pair the producers of the operands of matched nodes."""
        matched = self._matching.nodes
        for user in reversed(self._news):
            for a, b in operand_pairs(matched[user], user) if user in matched else ():
                old, new = a.producer, b.producer
                if old and new and old not in matched and new not in matched and keys[old] == keys[new]:
                    if not self._is_crossed(old, new):
                        self._matching.pair(old, new)

    def _is_crossed(self, old: Node, new: Node) -> bool:
        """Whether one of the two reads a weight or input that the other side has, and reads elsewhere."""
        values = self._matching.values
        for a, b in operand_pairs(old, new):
            if not a.producer and values.get(a) is not b:
                if (a in values and b in values) or (not b.producer and (a in values or b in values)):
                    return True
        return False

    def _pair_in_order(self, keys: Keys) -> None:
        """Align what lies between matched nodes as two sequences."""
        matched = self._matching.nodes
        olds, news = self._find_unmatched(keys)
        if not olds:
            return
        anchors = in_order(self._olds, self._news, matched)
        gaps: dict[Node, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for side, (nodes, wanted) in enumerate([(self._olds, set(olds)), (self._news, set(news))]):
            anchor = self._news[-1]
            for node in reversed(nodes):
                if node in anchors:
                    anchor = node if side else matched[node]
                elif node in wanted:
                    gaps[anchor][side].append(node)
        for left, right in gaps.values():
            left.reverse()
            right.reverse()
            keys_left, keys_right = [keys[node] for node in left], [keys[node] for node in right]
            for i, j in sequences.align(keys_left, keys_right) if left and right else ():
                self._matching.pair(left[i], right[j])


def in_order(olds: list[Node], news: list[Node], partners: Mapping[Node, Node]) -> set[Node]:
    """The most matched nodes, of both sides, that come in the same order in both."""
    position = {node: at for at, node in enumerate(olds)}
    shared = [node for node in news if partners.get(node) in position]
    kept = [shared[at] for at in sequences.increasing([position[partners[node]] for node in shared])]
    return {*kept, *map(partners.__getitem__, kept)}
