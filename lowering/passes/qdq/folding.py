"""Write the records, and take the activations' Q/DQ nodes out of the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from lowering.analysis import liveness
from lowering.errors import Problem
from lowering.ir.graph import Argument, Graph, Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.types import MemoryFormat, TensorType, generic_size
from lowering.passes.qdq import calls, records, seal
from lowering.passes.qdq.analysis import Analysis, Tree, slots
from lowering.passes.qdq.records import Record


@dataclass
class Folded:
    nodes: int = 0
    copies: int = 0
    left: list[Problem] = field(default_factory=list)


def annotate(analysis: Analysis) -> None:
    """The program has no records yet."""
    for graph in analysis.program.graph.graphs():
        records.write(analysis, graph)
        records.anchor(graph)
    _seal(analysis, {}, mode="annotate")


def fold(analysis: Analysis, selected: Callable[[Node], bool]) -> Folded:
    """The program has no records yet."""
    folder, result = _Folder(analysis), Folded()
    trees: dict[Graph, list[Tree]] = {}
    for tree in analysis.trees:
        readers = [node for node in tree.consumers if node is not tree.source.graph.sink] or tree.nodes
        if analysis.is_weight(tree) or not all(map(selected, readers)):
            continue
        if reason := folder.obstacle(tree):
            result.left.append(Problem(f"a Q/DQ pair stays: {reason}", tree.nodes[0].site))
        else:
            trees.setdefault(tree.source.graph, []).append(tree)
    result.left += (
        Problem(f"{node.site.op} stays: its integer tensor is not only that of a Q/DQ pair", node.site)
        for node in analysis.calls
        if not analysis.is_paired(node) and node.arg(0) not in analysis.constants and selected(node)
    )
    plans = {graph: folder.plan(trees.get(graph, [])) for graph in analysis.program.graph.graphs()}
    places: dict[Graph, list[tuple[Record, Node]]] = {}
    for graph, (removed, copied) in plans.items():
        places[graph] = folder.remove(graph, removed, copied)
        result.nodes += len(removed)
        result.copies += len(copied)
    _seal(analysis, places, mode="fold" if result.nodes else "annotate")
    return result


def _seal(analysis: Analysis, places: dict[Graph, list[tuple[Record, Node]]], mode: str) -> None:
    """`places` pairs each removed node's entry with the node that it followed. Only live nodes are counted."""
    program = analysis.program
    records.update_graph(program.graph, mode=mode)
    dead = set(liveness.dead_nodes(program))
    for graph, entries in places.items():
        nodes = graph.nodes() if entries else []
        live_so_far = dict(zip(nodes, accumulate(int(node not in dead) for node in nodes), strict=True))
        for entry, previous in entries:
            entry["after"] = live_so_far.get(previous, 0)
    records.update_graph(program.graph, seal=seal.digest(program, dead))


class _Folder:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._memory = analysis, analysis.memory
        program, group = analysis.program, analysis.memory.group
        self._named = program.preserved
        self._scales = {held.value for params in analysis.calls.values() for held in params.held}
        self._returned = {group(value) for graph in program.graph.graphs()[1:] for value in graph.sink.operands}

    def obstacle(self, tree: Tree) -> str:
        if tree.is_overwritten:
            return "its result is read after a write in place"
        results = [node.result for node in tree.nodes]
        if not self._scales.isdisjoint(results):
            return "its result is a scale"
        if not self._named.isdisjoint(results):
            return "a preserved module signature names its result"
        if any(node not in tree.nodes for value in results for node in value.mentions or ()):
            return "another pass's annotation refers to its result"
        copied = (value for value in self._results_read(tree) if self._needs_copy(value, tree))
        if any(_choose_format(tree.source.tensor, value.tensor) is None for value in copied):
            return "no plain copy lies in memory as its result does"
        return ""

    def _results_read(self, tree: Tree) -> list[Value]:
        """The results of the tree's DQs that a node that stays reads."""
        results = (node.result for node in tree.nodes if node.op in families.DEQUANTIZE)
        return [value for value in results if not all(map(self._analysis.is_paired, value.uses))]

    def _needs_copy(self, value: Value, tree: Tree) -> bool:
        """A DQ gives fresh, dense memory of its own dtype. Whether the program could notice the source in its place."""
        source, memory = tree.source, self._memory
        have, want = source.tensor, value.tensor
        if have.dtype is not want.dtype or memory.is_changed(source, after=tree.nodes[0]):
            return True
        if memory.is_changed(value) or memory.group(value) in self._returned:
            if not self._is_exclusive(value, tree):
                return True
        if have.lies_like(want):
            return False
        return _sort_axes(have) != _sort_axes(want) or any(map(_sees_layout, value.uses))

    def _is_exclusive(self, value: Value, tree: Tree) -> bool:
        """Whether the source's memory is its graph's own, and is used for nothing but making this value."""
        if any(len(node.result.uses) != 1 for node in tree.nodes if node.result is not value):
            return False
        if tree.nodes[-1].result is not value or not all(map(self._analysis.is_paired, tree.nodes)):
            return False
        if self._results_read(tree) != [value]:
            return False
        base = tree.source
        while len(base.uses) == 1 and (node := base.producer) and effects.is_known(node):
            if base in self._analysis.tree_of:  # it may be folded too: then it is its own only if it is written
                return self._memory.is_changed(base)
            if not (aliased := effects.aliased_by(node)):
                return True
            if len(aliased) > 1 or len(node.results) > 1:
                break
            base = aliased[0]
        return False

    def plan(self, trees: list[Tree]) -> tuple[set[Node], set[Value]]:
        """The nodes that go, and those of their results that a copy stands in for."""
        removed = {node for tree in trees for node in tree.nodes if self._analysis.is_paired(node)}
        return removed, {value for tree in trees for value in self._results_read(tree) if self._needs_copy(value, tree)}

    def remove(self, graph: Graph, removed: set[Node], copied: set[Value]) -> list[tuple[Record, Node]]:
        """Edit one graph and write its records. Returns each removed node's entry, with the node that it followed."""
        analysis = self._analysis
        nodes = [node for node in graph if node in removed]
        numbers = {node.result: number for number, node in enumerate(nodes)}
        entries = [calls.encode(node, numbers) for node in nodes]
        stand_ins = {value: analysis.tree_of[value].source for value in numbers}
        copies = [value for value in numbers if value in copied]
        stand_ins |= {value: _add_copy(analysis.tree_of[value], value) for value in copies}
        restore = {}
        for user in dict.fromkeys(user for value in numbers for user in value.uses if user not in removed):
            restore[user] = {key: numbers[value] for key, value in slots(user) if value in numbers}
            user.substitute(stand_ins)
        previous = []
        for node in nodes:
            previous.append(node.previous)
            graph.remove(node)
        records.write(analysis, graph)
        for value in copies:
            copy, source = stand_ins[value], analysis.tree_of[value].source
            assert copy.producer is not None
            records.update(
                copy.producer, stand_in=True, tensors=[records.encode_tensor(copy, analysis.tensors[source])]
            )
        outputs = restore.pop(graph.sink, {})
        for user, keys in restore.items():
            records.update(user, restore=keys)
        if entries:
            records.update_graph(graph, removed=entries, restore=outputs)
        records.anchor(graph)
        return list(zip(entries, previous, strict=True))


def _sees_layout(node: Node) -> bool:
    if node.graph is not None and node is node.graph.sink:
        return node.graph.owner is not None
    if node.op == effects.METADATA_ASSERT:
        return node.arg("stride", None) is not None
    return not effects.is_known(node) or effects.reads_layout(node) or bool(effects.aliased_by(node))


def _sort_axes(tensor_type: TensorType) -> list[int] | None:
    """The axes from the outermost in memory; None for a tensor that is expanded."""
    order = [axis for axis in tensor_type.axis_order if tensor_type.shape[axis] != 1]
    return order if all(generic_size(tensor_type.strides[axis]) for axis in order) else None


def _choose_format(have: TensorType, want: TensorType) -> MemoryFormat | None:
    if want.is_contiguous:
        return MemoryFormat.contiguous_format
    return MemoryFormat.preserve_format if _sort_axes(have) in (_sort_axes(want), None) else None


def _add_copy(tree: Tree, value: Value) -> Value:
    """A copy of the source, made when the first Q read it, with the type of a DQ's result."""
    source, first = tree.source, tree.nodes[0]
    arguments = [Argument("self", source), Argument("memory_format", _choose_format(source.tensor, value.tensor), True)]
    op = "aten.clone.default"
    if source.tensor.dtype is not value.tensor.dtype:
        op = "aten._to_copy.default"
        arguments.insert(1, Argument("dtype", value.tensor.dtype, True))
    dialect = first.target.removesuffix(first.op)
    node = source.graph.add(op, arguments, value.type, before=first, like=value.producer)
    node.target = dialect + op
    return node.result
