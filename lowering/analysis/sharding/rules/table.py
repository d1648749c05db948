"""From an op to its rule, and the means to write one in a line or two."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from lowering.analysis.sharding.extents import same
from lowering.analysis.sharding.rules.kinds import Einsum, Labels, Made, Rule, Shape, Unsplit
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.ops.lookup import RuleTable
from lowering.ir.types import DType, Layout

Maker = Callable[[Node], Rule | None]
# Random ops that treat each element alone. The others are given whole operands.
DRAWN_BY_ELEMENT = ("aten.dropout", "aten.rand_like", "aten.randn_like")
SUMMABLE = (
    DType.float16, DType.bfloat16, DType.float32, DType.float64, DType.int8, DType.uint8, DType.int32, DType.int64,
)  # fmt: skip
_MAKERS: RuleTable[Maker] = RuleTable("sharding")


class Declined(Exception):
    """A rule does not cover this call, as when it returns None. Any other error in a rule is a bug."""


def rule(names: str, namespace: str = "aten") -> Callable[[Maker], Maker]:
    """Register for ops, with or without their overloads. A name covers the op's in-place form too."""

    def register(maker: Maker) -> Maker:
        _MAKERS.add(maker, [f"{namespace}.{name}" for name in names.split()])
        return maker

    return register


def rule_of(node: Node) -> Rule | None:
    tensors = tensors_in((*node.operands, *node.results))
    if any(value.tensor.layout is not Layout.strided for value in tensors):
        return None
    written = effects.written_by(node)
    if effects.is_random(node) and node.packet not in DRAWN_BY_ELEMENT:
        return Made(len(tensors) - 1) if len(node.results) == 1 and not written else Unsplit()
    if written and not effects.is_in_place(node):
        return None
    maker = _MAKERS.find(node.op) or _MAKERS.find(node.packet.removesuffix("_"))
    try:
        return maker(node) if maker else None
    except Declined:
        return None


def tensors_in(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.is_tensor]


def shapes_of(node: Node) -> list[Shape]:
    return [value.tensor.shape for value in tensors_in((*node.operands, *node.results))]


def rank_of(node: Node, key: str | int = 0) -> int:
    return int(node.arg(key).tensor.rank)


def dims_of(given: Any, rank: int) -> list[int]:
    """One dim or several, counted from the front."""
    dims = given if isinstance(given, tuple) else (given,)
    if not all(isinstance(dim, int) for dim in dims):
        raise Declined("a dim is known only at run time")
    return [dim % max(rank, 1) for dim in dims]


def dim_of(node: Node) -> int:
    """The dim of its first operand that an op cuts or indexes."""
    return dims_of(node.arg("dim", 0), rank_of(node))[0]


def all_but(rank: int, dims: Collection[int] = ()) -> list[Hashable]:
    return [None if dim in dims else dim for dim in range(rank)]


def aligned(labels: Labels, value: Value | None) -> Labels:
    """The labels of an operand that broadcasts against these."""
    rank = 0 if value is None else value.tensor.rank
    if rank > len(labels):
        raise Declined("the operand has too many dims")
    return labels[len(labels) - rank :]


def einsum(
    node: Node,
    operands: Mapping[str | int, Labels | None],
    results: Sequence[Labels],
    *,
    summed: Collection[Hashable] = (),
    added: str | int | None = None,
    **options: Any,
) -> Einsum:
    """Label the operands by argument name or position; None for one that is not read. All must be labelled."""
    labels: list[Labels] = []
    unread, once = [], []
    for position, argument in enumerate(node.arguments):
        for value in tensors_in(values_in(argument.value)):
            key = argument.name if argument.name in operands else position
            if key not in operands:
                raise Declined("an operand has no labels")
            unread += [len(labels)] if operands[key] is None else []
            once += [len(labels)] if key == added else []
            labels.append(operands[key] or [None] * value.tensor.rank)
    return labelled(node, [*labels, *results], summed=summed, added=once, unread=unread, **options)


def labelled(node: Node, labels: Sequence[Labels], summed: Collection[Hashable] = (), **options: Any) -> Einsum:
    """Label every port."""
    shapes, results = shapes_of(node), tensors_in(node.results)
    if list(map(len, labels)) != list(map(len, shapes)):
        raise Declined("the labels do not match the shapes")
    if any(value.tensor.dtype not in SUMMABLE for value in results):
        summed = ()
    return Einsum(shapes, labels, len(shapes) - len(results), summed, **options)


def alike(shapes: Sequence[Shape], operands: int, whole: Collection[int] = ()) -> Einsum:
    """Ports of one rank, split together on each dim that is not in `whole` and has one length in all."""
    rank = len(shapes[0])
    if any(len(shape) != rank for shape in shapes):
        return Einsum(shapes, [[None] * len(shape) for shape in shapes], operands)
    unequal = [dim for dim in range(rank) if not all(same(shape[dim], shapes[0][dim]) for shape in shapes)]
    return Einsum(shapes, [all_but(rank, [*whole, *unequal])] * len(shapes), operands)


def along(node: Node, dims: Any) -> Einsum:
    """An op that works along some dims, and treats each position in the others alone."""
    shapes = shapes_of(node)
    return alike(shapes, len(tensors_in(node.operands)), dims_of(dims, len(shapes[0])))
