"""What the ops that only rearrange a tensor do to its axes, and ask of its strides."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir.graph import Node
from lowering.ir.ops import families

# These fail unless their operand lies in memory as it did at export, and no other op does their work.
NEED_DENSE = ("aten.view_as_complex.default", "aten.view.dtype")
RESHAPING = families.functional_overloads(families.with_copies(families.RESHAPES)) - families.BITCASTS
_PERMUTATIONS = families.with_copies(families.PERMUTATIONS)
_AS_RESHAPE = {
    "aten.view.default": ("aten.reshape.default", "shape"),
    "aten._unsafe_view.default": ("aten.reshape.default", "shape"),
    "aten.view_as.default": ("aten.reshape_as.default", "other"),
}


def loosen(node: Node) -> None:
    """Make a `view` a `reshape`, which takes any strides. Any other node stays as it is."""
    if node.op in _AS_RESHAPE:
        op, name = _AS_RESHAPE[node.op]
        node.retarget(op, [node.arguments[0], node.arguments[1]._replace(name=name)])


def is_relabelling(node: Node) -> bool:
    """Whether the result has the operand's elements, in the same order, and no annotation needs it."""
    if node.annotations or len(node.results) != 1 or node.result.mentions:
        return False
    if node.packet == "aten.to":
        was, now = node.operands[0].tensor, node.result.tensor
        return (was.dtype, was.device) == (now.dtype, now.device)
    return node.op in RESHAPING


def permutation_of(node: Node) -> tuple[int, ...] | None:
    """For each axis of the result, the operand's; None unless the node permutes axes, and not in place."""
    if node.packet not in _PERMUTATIONS:
        return None
    name = node.packet.removeprefix("aten.").removesuffix("_copy")
    order = list(range(rank := node.result.tensor.rank))
    if name in ("t", "numpy_T") or not rank:
        return tuple(reversed(order))
    if name == "permute":
        return tuple(axis % rank for axis in node.arg(1))
    if name in ("movedim", "moveaxis"):
        given = node.arg(1), node.arg(2)
        old, new = ([at % rank for at in (axes if type(axes) is tuple else [axes])] for axes in given)
        moved, rest = dict(zip(new, old, strict=True)), (axis for axis in order if axis not in old)
        return tuple(moved[axis] if axis in moved else next(rest) for axis in order)
    first, second = node.arg(1, -2), node.arg(2, -1)
    order[first], order[second] = order[second], order[first]
    return tuple(order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes another."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))
