"""Find the nodes that apply a weight, and which of its axes are their output channels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lowering.analysis.structure import kinds
from lowering.ir.graph import Node, Value
from lowering.ir.subgraphs import bindings
from lowering.ir.views import permutation_of

Axes = list[int | None]  # for each axis of a value, the weight's; None for one that the weight lacks

_SAME_AXES = (
    "aten.to", "aten._to_copy", "aten.type_as", "aten.detach", "aten.alias", "aten.contiguous", "aten.clone",
    "aten.slice", "aten.narrow", "aten.split", "aten.split_with_sizes", "aten.chunk", "lowering.shard_tensor",
)  # fmt: skip
_PRODUCTS = {"aten.mm": 0, "aten.bmm": 0, "aten.matmul": 0, "aten._grouped_mm": 0, "aten.addmm": 1}  # the first factor


class Use(NamedTuple):
    """A node that takes a weight, or a view of it, as the matrix, kernel or table of a layer."""

    node: Node
    channels: tuple[int, ...]  # axes of the weight as it is stored
    is_named: bool  # the op calls this operand its weight; a matrix product does not


def uses_of(weight: Value) -> Iterator[Use]:
    """Follow a weight through transposes, slices and casts, and into subgraphs."""
    pending: list[tuple[Value, Axes]] = [(weight, list(range(weight.tensor.rank)))]
    for value, axes in pending:
        for node in value.uses if len(axes) >= 2 else ():
            if node.op.startswith("higher_order."):
                passed = (it for it, outer in bindings(node) if outer is value and it.is_tensor)
                pending += ((it, axes) for it in passed if it.tensor.rank == len(axes))  # `map` passes slices
            elif (channels := _channels(node, value)) is not None:
                known = tuple(axis for at in channels if (axis := axes[at]) is not None)
                yield Use(node, known, node.arg("weight", None) is value)
            elif node.args[:1] == (value,) and (moved := _moved(node, list(axes))) is not None:
                pending += ((result, moved) for result in node.results)


def _channels(node: Node, value: Value) -> tuple[int, ...] | None:
    if node.packet in _PRODUCTS:
        left, right = node.args[_PRODUCTS[node.packet] :][:2]
        return (-1,) if right is value else (-2,) if left is value else None
    if kinds.kind_of_op(node.packet) not in kinds.LAYERS or node.arg("weight", None) is not value:
        return None
    if "transpose" not in node.packet and not node.arg("transposed", False):
        return (0,)
    # A transposed kernel is (in, out / groups, ...), and its first axis tells the group.
    return (1,) if node.arg("groups", 1) == 1 else (0, 1)


def _moved(node: Node, axes: Axes) -> Axes | None:
    if (order := permutation_of(node)) is not None:
        return [axes[at] for at in order]
    if node.op == "aten.unsqueeze.default":
        axes.insert(node.arg("dim") % (len(axes) + 1), None)
    elif node.op in ("aten.select.int", "aten.squeeze.dim"):
        if node.result.tensor.rank < len(axes):
            del axes[node.arg("dim")]
    elif node.packet not in _SAME_AXES:
        return None
    return axes
