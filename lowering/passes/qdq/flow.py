"""How parameters pass through the ops that only move integer codes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

from lowering.ir.expressions import Dim, Sym
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import effects, families
from lowering.ir.ops.lookup import RuleTable
from lowering.ir.types import generic_size
from lowering.ir.views import permutation_of
from lowering.passes.qdq.params import WHOLE, Axis, Params

Shape = Sequence[Dim]
# Given the parameters and the shape of the operand, a rule yields the parameters of each result.
Rule = Callable[[Node, Params, Shape], Iterator[Params | None]]
_EDGE_COPIES = {"dim_order_ops._clone_dim_order", "dim_order_ops._to_dim_order_copy"}
MAX_POOLS = families.aten("""
    max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
""")
_RULES: RuleTable[Rule] = RuleTable("qdq")


def _rule(family: families.Family) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.add(rule, families.with_copies(family))
        return rule

    return register


def carried_by(node: Node) -> list[Value]:
    """The operands whose elements are all that the node's results hold; empty if the node computes."""
    if not _RULES.find(node.op) or not node.arguments or effects.is_random(node):
        return []
    operands = values_in(node.arguments[0].value)
    if not all(value.is_tensor for value in (*operands, *node.results)):
        return []
    if len({value.tensor.dtype for value in (*operands, *node.results)}) != 1:
        return []
    return [value for value in operands if value.tensor.shape != (0,)] if is_join(node) else operands


def chosen_from(node: Node) -> list[Value]:
    """Like `carried_by`, and for pooling by maximum too, which back ends also run on the codes."""
    return list(node.operands[:1]) if node.packet in MAX_POOLS else carried_by(node)


def is_join(node: Node) -> bool:
    return node.packet in families.JOINS


def through(node: Node, params: Params) -> list[Params | None]:
    """For each result, given the parameters of every operand in `carried_by`. None where the flow stops."""
    if not params.axes:
        return [params] * len(node.results)
    rule = _RULES.find(node.op)
    assert rule is not None
    found = rule(node, params, carried_by(node)[0].tensor.shape)
    # Where the number of scales is dynamic, a record can only say "all of them, in order".
    kept = [new if new and (not new.is_dynamic or new.uses_all_in_order) else None for new in found]
    return kept + [None] * (len(node.results) - len(kept))


@_rule(families.aten("flip roll repeat tile index_select gather pixel_shuffle pixel_unshuffle"))
def _only_one_scale(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    yield None


@_rule(families.CLONES | families.ALIASES | families.CASTS | _EDGE_COPIES)
@_rule(families.aten("detach_ lift_fresh dropout type_as"))
def _same(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    yield params


@_rule(families.PERMUTATIONS)
def _permute(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    yield params.along([params.axes[axis] for axis in permutation_of(node) or ()])


@_rule(families.RESHAPES | families.IMPLIED_RESHAPES | families.SQUEEZES)
def _reshape(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    new = node.result.tensor.shape
    if 0 in shape:
        return
    old_ends, new_ends = _ends(shape), _ends(new)
    shared = [(0, 0), *((old_ends[key], end) for key, end in new_ends.items() if key in old_ends)]
    if shared[-1] != (len(shape), len(new)):
        return
    axes: list[Axis] = []
    for (old_start, start), (old_end, end) in pairwise(shared):
        run = [params.axes[at] for at in range(old_start, old_end) if shape[at] != 1]
        recut = _recut(run, new[start:end], may_merge=params.granularity != "channel")
        if recut is None:
            return
        axes += recut
    if params.granularity == "token":  # a new axis of one element is one more axis of tokens
        axes[:-1] = [Axis(1) if size == 1 else axis for axis, size in zip(axes[:-1], new, strict=False)]
    yield params.along(axes)


def _ends(shape: Shape) -> dict[tuple[int, frozenset[str]], int]:
    """For each product of leading sizes, the most axes that have it."""
    ends, product, symbols = {(1, frozenset[str]()): 0}, 1, frozenset[str]()
    for end, size in enumerate(shape, 1):
        product *= generic_size(size)
        symbols |= size.symbols if isinstance(size, Sym) else frozenset()
        ends[product, symbols] = end
    return ends


def _recut(run: list[Axis], sizes: Shape, *, may_merge: bool) -> list[Axis] | None:
    """The axes of these sizes that hold the elements of a run of axes."""
    if all(axis.blocks == 1 for axis in run):
        return [WHOLE] * len(sizes)
    if len(run) == 1 == sum(size != 1 for size in sizes):
        return [WHOLE if size == 1 else run[0] for size in sizes]
    in_order = all(outer.stride == inner.stride * inner.blocks for outer, inner in pairwise(run))
    if not may_merge or not in_order or any(axis.block != 1 for axis in run):
        return None
    counts = [generic_size(size) for size in sizes]
    return [Axis(1, count, run[-1].stride * prod(counts[at + 1 :])) for at, count in enumerate(counts)]


@_rule(families.EXPANSIONS)
def _expand(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    new = node.result.tensor.shape
    added = len(new) - len(shape)
    kept = zip(params.axes, shape, new[added:], strict=True)
    yield params.along([WHOLE] * added + [WHOLE if old == 1 != size else axis for axis, old, size in kept])


def _cut(params: Params, shape: Shape, dim: int, start: Any, length: Dim, step: Any = 1) -> Params | None:
    """The parameters of `length` elements along an axis."""
    axis, size = params.axes[dim], shape[dim]
    if axis.block is None or (length == size and step == 1):
        return params
    if type(start) is not int or type(length) is not int or type(step) is not int or params.is_dynamic or not length:
        return None
    assert isinstance(size, int)
    start = max(0, start + size if start < 0 else start)
    if axis.block == 1:
        new = Axis(1, length, axis.stride * step)
    elif start // axis.block == (start + (length - 1) * step) // axis.block:
        new = WHOLE
    elif step == 1 and start % axis.block == length % axis.block == 0:
        new = axis._replace(blocks=length // axis.block)
    else:
        return None
    axes = list(params.axes)
    axes[dim] = new
    return params.along(axes, params.offset + start // axis.block * axis.stride)


@_rule(families.SLICES)
def _slice(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    dim = node.arg("dim", 0)
    yield _cut(params, shape, dim, node.arg("start", None) or 0, node.result.tensor.shape[dim], node.arg("step", 1))


@_rule(families.SPLITS | families.UNSAFE_SPLITS)
def _split(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    dim = node.arg("dim", 0)
    lengths = [value.tensor.shape[dim] for value in node.results]
    tiles = sum(map(generic_size, lengths)) == generic_size(shape[dim])  # tensor_split's pieces may overlap
    start: int | None = 0 if tiles else None
    for length in lengths:
        yield _cut(params, shape, dim, start, length)
        start = start + length if start is not None and isinstance(length, int) else None


@_rule(families.SELECTIONS)
def _select(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    dim = node.arg("dim", 0) % len(shape)
    for position in range(len(node.results)):
        row = _cut(params, shape, dim, node.arg("index", position), 1)
        yield row and row.along([axis for at, axis in enumerate(row.axes) if at != dim])


@_rule(families.JOINS)
def _join(node: Node, params: Params, shape: Shape) -> Iterator[Params | None]:
    dim = node.arg("dim", 0) % node.result.tensor.rank
    axes = list(params.axes)
    if node.packet == "aten.stack":
        axes.insert(dim, WHOLE)
    elif axes[dim].blocks == 1:
        axes[dim] = WHOLE
    elif len(carried_by(node)) > 1:  # the scales themselves would have to be joined
        return
    yield params.along(axes)
