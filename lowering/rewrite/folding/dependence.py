"""Which nodes read a tensor's contents to decide a size or a Python number."""

from __future__ import annotations

from lowering.ir.graph import Graph, Node, Value, values_in
from lowering.ir.types import DType

_ALWAYS = frozenset(
    f"aten.{name}"
    for name in """
        item _local_scalar_dense is_nonzero equal allclose nonzero nonzero_numpy argwhere masked_select bincount
        _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive
    """.split()
)
_BY_OVERLOAD = ("aten.where.default", "aten.tensor_split.tensor_indices_or_sections")
_REPEATS = ("aten.repeat_interleave.Tensor", "aten.repeat_interleave.self_Tensor")


def is_mask(index: object) -> bool:
    return type(index) is Value and index.is_tensor and index.tensor.dtype in (DType.bool, DType.uint8)


def is_data_dependent(node: Node) -> bool:
    if node.op in _REPEATS:
        return node.arg("output_size", None) is None
    if node.op == "aten.index.Tensor":
        return any(map(is_mask, values_in(node.arg(1))))
    if node.op == "aten.one_hot.default":
        return bool(node.arg("num_classes", -1) == -1)
    return node.packet in _ALWAYS or node.op in _BY_OVERLOAD


def data_dependent_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if is_data_dependent(node)]
