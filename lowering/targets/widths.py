"""Where a dtype that a target lacks may still stand: in a cast, and where ATen takes or gives nothing but int64."""

from __future__ import annotations

from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import families
from lowering.ir.ops.families import aten
from lowering.ir.types import DType

_TAKE_INT32 = aten("embedding embedding_bag _embedding_bag index index_put index_select index_add")
_PLACES = ("index", "indices", "target", "targets", "sorter")
_GIVE_PLACES = aten("argmax argmin argsort nonzero nonzero_static argwhere count_nonzero one_hot multinomial bincount")
_GIVE_VALUES_AND_PLACES = aten("""
    max min sort topk kthvalue median nanmedian mode cummax cummin max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
""")


def is_cast(node: Node) -> bool:
    return node.packet in families.CASTS


def arguments_in_int64(node: Node) -> list[str]:
    """The names of the arguments that must be int64."""
    if node.packet in _TAKE_INT32 or not node.op.startswith("aten."):
        return []
    names = ("self",) if node.packet == "aten.one_hot" else _PLACES
    return [argument.name for argument in node.arguments if argument.name in names and values_in(argument.value)]


def results_in_int64(node: Node) -> list[Value]:
    """The results that are places or counts, and so int64 whatever the operands are."""
    if node.packet in _GIVE_PLACES or node.op == "aten.where.default":
        return [value for value in node.results if value.tensor.dtype is DType.int64]
    return node.results[1:] if node.packet in _GIVE_VALUES_AND_PLACES else []


def values_held(node: Node) -> list[Value]:
    """The tensors of a node whose dtypes a target must have."""
    if is_cast(node) or node.op.startswith("aten.sym_size"):
        return []
    exempt = arguments_in_int64(node)
    operands = values_in([argument.value for argument in node.arguments if argument.name not in exempt])
    results = [value for value in node.results if value not in results_in_int64(node)]
    return [value for value in (*operands, *results) if value.is_tensor]
