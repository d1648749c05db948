"""From an op to its rule, and the means to write one in a line or two."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from lowering.analysis.sharding.extents import same
from lowering.analysis.sharding.rules.kinds import Einsum, Labels, Made, Rule, Shape, Unsplit
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.types import DType, Layout

Maker = Callable[[Node], Rule | None]
# Random ops that treat each element alone. The others are given whole operands.
DRAWN_BY_ELEMENT = ("aten.dropout", "aten.rand_like", "aten.randn_like")
SUMMABLE = (
    DType.float16, DType.bfloat16, DType.float32, DType.float64, DType.int8, DType.uint8, DType.int32, DType.int64,
)  # fmt: skip
_MAKERS: dict[str, Maker] = {}


def rule(names: str, namespace: str = "aten") -> Callable[[Maker], Maker]:
    """Register for ops, with or without their overloads. A name covers the op's in-place form too."""

    def register(maker: Maker) -> Maker:
        for name in names.split():
            assert f"{namespace}.{name}" not in _MAKERS, f"{name} has two rules"
            _MAKERS[f"{namespace}.{name}"] = maker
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
    maker = _MAKERS.get(node.op) or _MAKERS.get(node.packet) or _MAKERS.get(node.packet.removesuffix("_"))
    try:
        return maker(node) if maker else None
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return None  # an overload that the rule does not know, or a dim that is known only at run time


def tensors_in(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.is_tensor]


def shapes_of(node: Node) -> list[Shape]:
    return [value.tensor.shape for value in tensors_in((*node.operands, *node.results))]


def rank_of(node: Node, key: str | int = 0) -> int:
    return int(node.arg(key).tensor.rank)


def dims_of(given: Any, rank: int) -> list[int]:
    """One dim or several, counted from the front."""
    return [dim % max(rank, 1) for dim in (given if isinstance(given, tuple) else (given,))]


def all_but(rank: int, dims: Collection[int] = ()) -> list[Hashable]:
    return [None if dim in dims else dim for dim in range(rank)]


def aligned(labels: Labels, value: Value | None) -> Labels:
    """The labels of an operand that broadcasts against these."""
    rank = 0 if value is None else value.tensor.rank
    if rank > len(labels):
        raise ValueError("the operand has too many dims")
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
            unread += [len(labels)] * (operands[key] is None)
            once += [len(labels)] * (key == added)
            labels.append(operands[key] or [None] * value.tensor.rank)
    return labelled(node, [*labels, *results], summed=summed, added=once, unread=unread, **options)


def labelled(node: Node, labels: Sequence[Labels], summed: Collection[Hashable] = (), **options: Any) -> Einsum:
    """Label every port."""
    shapes, results = shapes_of(node), tensors_in(node.results)
    if [len(it) for it in labels] != [len(it) for it in shapes]:
        raise ValueError("the labels do not match the shapes")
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
