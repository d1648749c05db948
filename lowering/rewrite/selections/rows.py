"""Which nodes select by a mask, and which treat each selected row by itself."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from lowering.ir import ops
from lowering.ir.expressions import Sym, depends_on_data
from lowering.ir.graph import Node, Value, map_values
from lowering.ir.leaves import strict_key
from lowering.ir.ops import effects, families
from lowering.ir.ops.families import aten
from lowering.ir.types import FLOATING, DType

FINDS_COORDINATES = aten("nonzero.default argwhere.default where.default nonzero_numpy.default")
LOOKS_UP = aten("index index_select embedding")
_MOVES = families.CASTS | families.CLONES | families.ALIASES | families.SQUEEZES | families.PERMUTATIONS
_FILLS = aten("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full")
_FOLLOWS_SHAPE = _MOVES | _FILLS | families.DROPOUTS | aten("type_as expand expand_as masked_fill where")
_ALONG_A_DIM = (families.SOFTMAXES | families.SUMS | families.SPLITS | families.SELECTIONS | families.JOINS) | aten(
    "slice narrow log_softmax _log_softmax amax amin max min argmax argmin cumsum glu linalg_vector_norm logsumexp topk"
)
_ON_LAST_AXES = aten("linear mm matmul layer_norm rms_norm")
_DIVISIONS = aten("div floor_divide remainder fmod")


def mask_of(node: Node) -> Value | None:
    """The mask by which the node selects, if it does."""
    if node.op in FINDS_COORDINATES:
        mask = node.operands[0]
    elif node.op == "aten.masked_select.default" and node.operands[0].tensor.shape == node.operands[1].tensor.shape:
        mask = node.operands[1]
    elif node.op == "aten.index.Tensor" and (found := only_mask(node)):
        mask = found[1]
    else:
        return None
    return mask if mask.tensor.rank and not data_axes(mask) else None


def only_mask(node: Node) -> tuple[int, Value] | None:
    """Of an `index` or `index_put` whose one index is a mask: the first axis that it indexes, and the mask."""
    given = [(dim, index) for dim, index in enumerate(node.arg("indices")) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].tensor.dtype is DType.bool else None


def identify(value: Value, depth: int = 4) -> Hashable:
    """Equal for values that are computed alike, as the two masks of `x[y > 0] = f(x[y > 0])` are."""
    node = value.producer
    if not depth or node is None or len(node.results) != 1 or not effects.is_pure(node):
        return value
    if node.packet in families.UNINITIALIZED:
        return value
    arguments = map_values(node.all_arguments(), lambda operand: None)
    return node.op, strict_key(arguments), tuple(identify(operand, depth - 1) for operand in node.operands)


def data_axes(value: Value) -> list[int]:
    """The axes whose size depends on data."""
    sizes = enumerate(value.tensor.shape)
    return [axis for axis, size in sizes if isinstance(size, Sym) and any(map(depends_on_data, size.symbols))]


def dims_of(node: Node, rank: int) -> set[int]:
    """The axes along which the node works; all of them if it names none."""
    dims = node.all_arguments().get("dim")
    return {dim % rank for dim in ((dims,) if type(dims) is int else dims or range(rank))}


def is_row_wise(node: Node, axes: Mapping[Value, int]) -> bool:
    """`axes` has the axis that runs over the rows, for each selected operand and result."""
    if not effects.is_pure(node) or node.op in families.BITCASTS:
        return False
    selected, result = [value for value in node.operands if value in axes], node.results[0]
    if node.packet in _DIVISIONS and result.tensor.dtype not in FLOATING:  # another row may divide by zero
        return node.arg(1) not in axes
    if node.packet in _FOLLOWS_SHAPE or ((schema := ops.schema(node.op)) and "pointwise" in schema.tags):
        return True
    if not selected:
        return False
    first = selected[0]
    if node.packet in LOOKS_UP:
        indices = node.operands[1:]
        return node.operands[0] not in axes and all(index.tensor.dtype is not DType.bool for index in indices)
    if node.packet in families.RESHAPES:
        leading = [[size for size in value.tensor.shape[: axes[value]] if size != 1] for value in (first, result)]
        return leading[0] == leading[1]
    if node.packet in _ALONG_A_DIM:
        return node.packet == "aten.stack" or axes[first] not in dims_of(node, first.tensor.rank)
    return node.packet in _ON_LAST_AXES and selected == [node.operands[0]] and axes[first] < first.tensor.rank - 1
