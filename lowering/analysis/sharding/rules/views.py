"""Ops that rearrange, repeat, cut and join."""

from __future__ import annotations

from itertools import accumulate
from typing import cast

from lowering.analysis.sharding.extents import same
from lowering.analysis.sharding.rules.kinds import Interleaved, Pieces, Reshape, Rule, Shape
from lowering.analysis.sharding.rules.table import aligned, all_but, along, dim_of, dims_of, labelled, rule, shapes_of
from lowering.ir.graph import Node
from lowering.ir.views import permutation_of

_MAX_SIBLINGS = 16  # of a slice, that are looked at


@rule("view view_copy _unsafe_view reshape view_as reshape_as flatten unflatten ravel")
@rule("squeeze squeeze_copy unsqueeze unsqueeze_copy")
def reshape(node: Node) -> Rule | None:
    return None if node.packet.endswith("_") else Reshape(shapes_of(node))


@rule("permute permute_copy transpose transpose_copy swapaxes swapdims mT t t_copy numpy_T movedim moveaxis")
def permute(node: Node) -> Rule | None:
    order = permutation_of(node)
    return None if order is None else labelled(node, [all_but(len(order)), order])


@rule("expand expand_copy broadcast_to")
def expand(node: Node) -> Rule:
    labels = all_but(node.result.tensor.rank)
    return labelled(node, [aligned(labels, node.arg(0)), labels])


@rule("repeat tile")
def repeat(node: Node) -> Rule:
    rank, counts = node.result.tensor.rank, node.arg(1)
    labels = all_but(rank, [rank - len(counts) + at for at, count in enumerate(counts) if count != 1])
    return labelled(node, [aligned(labels, node.arg(0)), labels])


@rule("repeat_interleave.self_int")
def repeat_interleave(node: Node) -> Rule | None:
    if node.arg("dim", None) is None or node.arg("output_size", None) is not None:
        return None
    before, after = shapes_of(node)
    labels = all_but(len(after), [dim for dim, size in enumerate(before) if size == 1])
    return Interleaved([before, after], [labels] * 2, 1) if len(before) == len(after) else None


def _pieces(shapes: list[Shape], whole: int, dim: int) -> Rule | None:
    if any(len(shape) != len(shapes[whole]) for shape in shapes):
        return None
    (dim,) = dims_of(dim, len(shapes[whole]))
    if not all(isinstance(shape[dim], int) for shape in shapes):
        return Pieces(shapes, whole, dim, None)
    lengths = [cast(int, shape[dim]) for at, shape in enumerate(shapes) if at != whole]
    starts = list(accumulate(lengths, initial=0))[:-1]
    starts.insert(whole, 0)
    return Pieces(shapes, whole, dim, starts)


@rule("split split_copy split_with_sizes split_with_sizes_copy unsafe_split chunk unsafe_chunk tensor_split.sections")
def split(node: Node) -> Rule | None:
    return _pieces(shapes_of(node), 0, node.arg("dim"))


@rule("tensor_split.indices")
def split_at(node: Node) -> Rule | None:
    places = node.arg("indices")
    are_in_order = all(type(place) is int and place >= 0 for place in places) and list(places) == sorted(places)
    return split(node) if are_in_order else None


@rule("cat concat concatenate")
def cat(node: Node) -> Rule | None:
    return _pieces(shapes_of(node), len(node.arg(0)), node.arg("dim"))


def span_of(node: Node) -> range | None:
    """What a slice or narrow takes of its dim, if that is static and has no gaps."""
    dim, start = dim_of(node), node.arg("start", None)
    size, length = node.arg(0).tensor.shape[dim], node.result.tensor.shape[dim]
    if not all(type(number) is int for number in (size, start or 0, length)) or node.arg("step", 1) != 1:
        return None
    first = slice(start, None).indices(size)[0]
    return range(first, first + cast(int, length))


@rule("slice.Tensor slice_copy.Tensor narrow.default narrow_copy.default")
def cut(node: Node) -> Rule:
    source, shapes, dim = node.arg(0), shapes_of(node), dim_of(node)
    if same(shapes[0][dim], shapes[1][dim]) and node.arg("step", 1) == 1:
        return along(node, ())
    start, step, size = node.arg("start", None) or 0, node.arg("step", 1), shapes[1][dim]
    if type(start) is type(step) is type(size) is int and 0 <= start < step and shapes[0][dim] == size * step:
        return labelled(node, [all_but(len(shapes[0]))] * 2)  # one entry of each run, as of an interleaved gate
    if (span := span_of(node)) is None:
        return along(node, dim)
    siblings = [user for user in source.uses if user.op == node.op] if len(source.uses) <= _MAX_SIBLINGS else []
    spans = [span_of(user) for user in siblings if dim_of(user) == dim]
    return Pieces(shapes, 0, dim, [0, span.start], {edge for run in spans if run for edge in (run.start, run.stop)})


@rule("select.int select_copy.int unbind unbind_copy")
def select(node: Node) -> Rule:
    labels = all_but(node.arg(0).tensor.rank, [dim_of(node)])
    return labelled(node, [labels, *[[label for label in labels if label is not None]] * len(node.results)])


@rule("stack")
def stack(node: Node) -> Rule:
    rank = node.result.tensor.rank
    labels = all_but(rank, dims_of(node.arg("dim"), rank))
    return labelled(node, [*[[label for label in labels if label is not None]] * len(node.arg(0)), labels])
