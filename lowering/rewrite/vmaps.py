"""Take `torch.vmap` away, so that rules see plain tensors.

Inside a `vmap`, a file has the types of one entry of the batch. Each node there is replaced by what PyTorch's own
batching rule does to the whole batch, so views, writes and random numbers mean what they did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from lowering.bridge.batching import Batch, Level, call_batched
from lowering.errors import CannotLower
from lowering.ir import subgraphs, targets
from lowering.ir.graph import Arg, Graph, Node, Value, map_values
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.ops import effects
from lowering.ir.types import FLOATING, DType
from lowering.rewrite.editor import Editor


def remove(editor: Editor, is_wanted: Callable[[Node], bool]) -> None:
    """Remove each outermost `vmap` that holds a wanted node."""
    for graph in editor.program.graph.graphs():
        for nodes in list(_find_outermost(graph)):
            inner = (node for owner in nodes for subgraph in owner.subgraphs for node in subgraph.walk())
            if any(map(is_wanted, (*nodes, *inner))):
                _Unbatcher(editor).rewrite(nodes)


def _find_outermost(graph: Graph) -> Iterator[list[Node]]:
    """The nodes of each, from the call that loads PyTorch's batching rules to the one that closes it."""
    nodes: list[Node] = []
    depth = 0
    for node in graph:
        if depth or node.op in targets.VMAP:
            nodes.append(node)
        depth += (node.op == targets.OPENS_VMAP) - (node.op == targets.CLOSES_VMAP)
        if node.op == targets.CLOSES_VMAP and not depth:
            yield nodes
            nodes = []


class _Unbatcher:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._levels: list[Level] = []
        self._batches: dict[Value, Batch] = {}

    def rewrite(self, nodes: list[Node]) -> None:
        for node in nodes:
            try:
                is_replaced = self._visit(node)
            except CannotLower as error:
                raise CannotLower(
                    "cannot remove a torch.vmap",
                    problems=error.problems or [node.problem(error.message)],
                    hint="call run_decompositions() on the program before saving it, which removes vmap",
                ) from error
            if is_replaced:
                assert node.graph is not None
                node.graph.remove(node)

    def _visit(self, node: Node) -> bool:
        """Returns whether the node is to go."""
        is_batched = any(value in self._batches for value in node.operands)
        if node.op == targets.OPENS_VMAP:
            self._levels.append(Level(*node.args))
        elif node.op == targets.CLOSES_VMAP:
            self._levels.pop()
        elif node.op in subgraphs.WRAPPERS:
            self._enter(node)
            return False
        elif not (is_batched or node.op in targets.VMAP or effects.is_random(node)):
            return False
        elif node.op != effects.METADATA_ASSERT:  # export has checked that, and it speaks of one entry
            self._replace(node)
        return True

    def _replace(self, node: Node) -> None:
        graph = node.graph
        assert graph is not None
        levels = map_leaves(self._levels, lambda leaf: subgraphs.capture(graph, leaf) if type(leaf) is Value else leaf)
        given = map_values((node.args, node.kwargs), lambda value: self._batches.get(value, value))
        template, _ = self._editor.tracer.trace(call_batched, (levels, node.op, *given), {})
        for old, (new, _) in zip(node.results[:1], template.result, strict=False):
            if old.is_tensor and new.tensor.dtype is not old.tensor.dtype:  # autocast is on
                given = map_leaves(given, partial(self._cast, dtype=old.tensor.dtype, before=node))
        made = self._editor.call(call_batched, levels, node.op, *given, before=node)
        for old, (new, dims) in zip(node.results, made, strict=True):
            if old.is_tensor and old.tensor.dtype is not new.tensor.dtype:
                raise CannotLower("autocast chooses its dtype")
            if any(dim is not None for dim in dims):
                self._batches[old] = Batch(new, dims)
            else:
                self._editor.substitute(old, new)

    def _cast(self, leaf: Arg, dtype: DType, before: Node) -> Arg:
        if type(leaf) is Value and leaf.is_tensor and leaf.tensor.dtype in FLOATING:
            return self._editor.call(Tensor.to, leaf, dtype, before=before)
        return leaf

    def _enter(self, node: Node) -> None:
        """Whole batches cross the edges of a region, such as one of `no_grad`."""
        (body,) = node.subgraphs
        for inner, outer in subgraphs.bindings(node):
            self._widen(inner, outer)
        self._take_whole_batches(node)
        self.rewrite(body.nodes())
        for outer, inner in zip(leaves_of(node.outputs), body.outputs, strict=False):
            if type(outer) is type(inner) is Value:
                self._widen(outer, inner)
        self._take_whole_batches(body.sink)

    def _widen(self, receiver: Value, passed: Value) -> None:
        if batch := self._batches.get(passed):
            receiver.type = batch.whole.type
            self._batches[receiver] = Batch(receiver, batch.dims)

    def _take_whole_batches(self, node: Node) -> None:
        node.substitute({value: self._batches[value].whole for value in node.operands if value in self._batches})
