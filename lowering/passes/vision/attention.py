"""Attention that a tower runs segment by segment, as one batched call for each length of segment."""

from __future__ import annotations

from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from lowering.bridge import operators
from lowering.bridge.recorder import constant
from lowering.ir.graph import Graph, Node, Value, map_values
from lowering.ir.ops import families, is_core
from lowering.ir.program import Program
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.views import permutation_of
from lowering.passes.vision import chains
from lowering.passes.vision.chains import Chain
from lowering.passes.vision.shapes import reshaped
from lowering.rewrite.editor import Editor

_CATS = families.functional_overloads(families.CONCATENATIONS)
_SPLITS = families.with_copies(families.SPLITS)
_SLICES = families.SLICES | families.aten("slice_copy")
Runs = tuple[tuple[int, int], ...]  # of positions along an axis: the first, and how many


class Calls(NamedTuple):
    """How many attention calls were replaced, and by how many."""

    before: int
    after: int


class _Segment(NamedTuple):
    source: Value
    dim: int
    start: int


def batch_segments(program: Program) -> Calls:
    """The replaced nodes are left dead."""
    cats = [node for node in program.graph.walk() if node.op in _CATS and len(node.operands) > 1]
    if not cats:
        return Calls(0, 0)
    with Editor(program) as editor:
        editor.may_go = None
        batcher = _Batcher(editor)
        counts = [batcher.rewrite(cat) for cat in cats]
    return Calls(sum(calls.before for calls in counts), sum(calls.after for calls in counts))


class _Batcher:
    def __init__(self, editor: Editor) -> None:
        self.editor, self._memory = editor, editor.memory
        self._segments: dict[Value, _Segment] = {}

    def rewrite(self, cat: Node) -> Calls:
        """`cat` joins the results of the segments."""
        if not self._is_plain(cat):
            return Calls(0, 0)
        found = [chains.chain_of(part, cat) for part in cat.operands]
        groups: dict[Any, list[int]] = {}
        for at, chain in enumerate(found):
            groups.setdefault(chain.signature if chain.attention_calls else at, []).append(at)
        if len(groups) == len(found) or self._is_disturbed(found, cat):
            return Calls(0, 0)
        dim = cat.arg("dim") % cat.result.tensor.rank
        core = self.editor.program.is_functional and all(is_core(node.op) for chain in found for node in chain.nodes)
        pieces = [self._batch_group([found[at] for at in group], cat, dim, core) for group in groups.values()]
        lengths = [part.tensor.sizes[dim] for part in cat.operands]
        order = [at for group in groups.values() for at in group]
        starts = dict(zip(order, accumulate((lengths[at] for at in order), initial=0), strict=False))
        runs = _merge_runs([(starts[at], length) for at, length in enumerate(lengths)])
        self.editor.expand(cat, _assemble, pieces, dim, runs)
        after = sum(found[group[0]].attention_calls for group in groups.values())
        return Calls(sum(chain.attention_calls for chain in found), after)

    def _is_plain(self, cat: Node) -> bool:
        result, parts = cat.result, cat.operands
        if cat.annotations or self._memory.is_pinned(result) or _is_under_autocast(result.graph):
            return False
        tensors = [value.tensor for value in (result, *parts)]
        is_alike = len({(tensor.dtype, tensor.rank) for tensor in tensors}) == 1
        return is_alike and len(set(parts)) == len(parts) and all(tensor.is_static for tensor in tensors)

    def _is_disturbed(self, found: list[Chain], cat: Node) -> bool:
        """Whether memory that the chains read is written while they run. Batched, they all run at their end."""
        nodes = [node for chain in found for node in chain.nodes]
        nodes += (
            leaf.producer for chain in found for leaf in chain.leaves if leaf.producer and self._find_segment(leaf)
        )
        values = {value for node in nodes for value in (*node.operands, *node.results)}
        written = filter(self._memory.is_written, values)
        return any(len({self._memory.version(value, node) for node in (*nodes, cat)}) > 1 for value in written)

    def _batch_group(self, group: list[Chain], cat: Node, dim: int, core: bool) -> Value:
        """The group's results, joined along `dim`."""
        model, count = group[0], len(group)
        if not model.attention_calls:
            return model.result
        like = model.nodes[0]
        stacked = {
            leaf: self._stack_parts([chain.leaves[at] for chain in group], cat, like, core)
            for at, leaf in enumerate(model.leaves)
        }
        for node in model.nodes:
            stacked[node.result] = self._replay(node, stacked, count, cat, core)
        result: Value = self.editor.call(_join, stacked[model.result], count, dim, core, before=cat)
        return result

    def _stack_parts(self, parts: list[Value], cat: Node, like: Node, core: bool) -> Any:
        segments = [segment for part in parts if (segment := self._find_segment(part))]
        if len(segments) < len(parts) or len({segment[:2] for segment in segments}) > 1:
            return parts[0] if len(parts) == 1 else self.editor.call(_cat, parts, before=cat, like=like)
        source, dim, _ = segments[0]
        runs = _merge_runs([(segment.start, parts[0].tensor.sizes[dim]) for segment in segments])
        return self.editor.call(_gather, source, dim, runs, len(parts), core, before=cat, like=like)

    def _find_segment(self, value: Value) -> _Segment | None:
        """Where a value lies in the tensor that it was cut from."""
        node = value.producer
        if value in self._segments or node is None or not node.operands or not node.operands[0].is_tensor:
            return self._segments.get(value)
        source = node.operands[0]
        if len(node.operands) > 1 or not source.tensor.is_static or not source.tensor.rank or node.annotations:
            return None
        if node.packet in _SPLITS:
            dim = node.arg("dim", 0) % source.tensor.rank
            starts = list(accumulate((part.tensor.sizes[dim] for part in node.results), initial=0))
            if starts[-1] == source.tensor.sizes[dim] and not any(part.mentions for part in node.results):
                pairs = zip(node.results, starts, strict=False)
                self._segments.update((part, _Segment(source, dim, start)) for part, start in pairs)
        elif node.packet in _SLICES and node.arg("step", 1) == 1:
            dim = node.arg("dim", 0) % source.tensor.rank
            start = slice(node.arg("start", None), None).indices(source.tensor.sizes[dim])[0]
            self._segments[value] = _Segment(source, dim, start)
        return self._segments.get(value)

    def _replay(self, node: Node, stacked: dict[Value, Value], count: int, cat: Node, core: bool) -> Any:
        operands = chains.stacked_operands(node)
        x, (rows, *rest) = stacked[operands[0]], node.result.tensor.sizes
        shape = (rows * count, *rest)
        if node.packet in chains.RESHAPES or node.packet in chains.EXPANSIONS:
            if x.tensor.shape == shape:
                return x
            rule: Any = reshaped if node.packet in chains.RESHAPES else _expand
            return self.editor.call(rule, x, shape, core, before=cat, like=node)
        if node.packet in chains.PERMUTATIONS:
            return self.editor.call(_permute, x, permutation_of(node), count, core, before=cat, like=node)
        args, kwargs = map_values((node.args, node.kwargs), lambda arg: stacked[arg] if arg in operands else arg)
        return self.editor.call(operators.call, node.op, args, kwargs, before=cat, like=node)


def _is_under_autocast(graph: Graph) -> bool:
    while (owner := graph.owner) is not None and owner.graph is not None:
        if owner.op == AUTOCAST and owner.args[2]:
            return True
        graph = owner.graph
    return False


def _merge_runs(runs: list[tuple[int, int]]) -> Runs:
    merged = [runs[0]]
    for start, length in runs[1:]:
        if start == sum(merged[-1]):
            merged[-1] = (merged[-1][0], merged[-1][1] + length)
        else:
            merged.append((start, length))
    return tuple(merged)


def _positions(runs: Runs) -> torch.Tensor:
    return torch.cat([torch.arange(start, start + length) for start, length in runs])


def _select_runs(x: torch.Tensor, dim: int, runs: Runs) -> torch.Tensor:
    if len(runs) > 1:
        return x.index_select(dim, constant("segment_rows", _positions, runs, device=x.device))
    ((start, length),) = runs
    return x if length == x.shape[dim] else x[(slice(None),) * dim + (slice(start, start + length),)]


def _move_axis(x: torch.Tensor, axis: int, to: int) -> torch.Tensor:
    order = [dim for dim in range(x.dim()) if dim != axis]
    return x.permute(*order[:to], axis, *order[to:])


def _gather(source: torch.Tensor, dim: int, runs: Runs, count: int, core: bool) -> torch.Tensor:
    """Segments of `source` along `dim`, stacked. A first axis of 1 gives way, so the rank does not grow."""
    x = _select_runs(source, dim, runs)
    if count == 1 or dim == 0:
        return x
    outer, inner = tuple(x.shape[:dim]), (x.shape[dim] // count, *x.shape[dim + 1 :])
    if outer[0] == 1:
        return _move_axis(x.view(*outer[1:], count, *inner), dim - 1, 0)
    return reshaped(_move_axis(x.view(*outer, count, *inner), dim, 0), (count * outer[0], *outer[1:], *inner), core)


def _join(x: torch.Tensor, count: int, dim: int, core: bool) -> torch.Tensor:
    """Stacked segments, end to end along `dim`: the inverse of `_gather`."""
    if count == 1 or dim == 0:
        return x
    one = (x.shape[0] // count, *x.shape[1:])
    if prod(one[:dim]) > 1:
        x = _move_axis(x, 0, dim - 1) if one[0] == 1 else _move_axis(x.view(count, *one), 0, dim)
    return reshaped(x, (*one[:dim], count * one[dim], *one[dim + 1 :]), core)


def _permute(x: torch.Tensor, order: tuple[int, ...], count: int, core: bool) -> torch.Tensor:
    if order[0] == 0 or count == 1:
        return x.permute(order)
    x = x.view(count, x.shape[0] // count, *x.shape[1:]).permute(0, *(axis + 1 for axis in order))
    return reshaped(x, (count * x.shape[1], *x.shape[2:]), core)


def _expand(x: torch.Tensor, shape: tuple[int, ...], core: bool) -> torch.Tensor:
    return x.expand(shape)


def _cat(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts)


def _assemble(pieces: list[torch.Tensor], dim: int, runs: Runs) -> torch.Tensor:
    """The pieces hold the segments by length. `runs` put them back in their order."""
    if len(pieces) == 1:
        return pieces[0].clone(memory_format=torch.contiguous_format)
    return _select_runs(torch.cat(pieces, dim), dim, runs)
