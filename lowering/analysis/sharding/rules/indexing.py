"""Reads and writes by index. The dims that are indexed stay whole."""

from __future__ import annotations

from collections.abc import Hashable

from lowering.analysis.sharding.rules.kinds import Labels, Rule
from lowering.analysis.sharding.rules.table import aligned, all_but, along, dim_of, einsum, labelled, rank_of, rule
from lowering.ir.graph import Node
from lowering.ir.types import DType


def _label_indexing(node: Node, *, split_indices: bool) -> tuple[list[Labels], Labels] | None:
    """The labels of the tensor and of its indices, and those of what the indices select."""
    indices = {dim: index for dim, index in enumerate(node.arg("indices")) if index is not None}
    if not indices or any(index.tensor.dtype in (DType.bool, DType.uint8) for index in indices.values()):
        return None
    rank = max(index.tensor.rank for index in indices.values())
    picked: list[Hashable] = [("index", dim) if split_indices else None for dim in range(rank)]
    source = all_but(rank_of(node), indices)
    rest = [label for label in source if label is not None]
    at = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    return [source, *(aligned(picked, index) for index in indices.values())], [*rest[:at], *picked, *rest[at:]]


@rule("index.Tensor _unsafe_index.Tensor")
def index(node: Node) -> Rule | None:
    found = _label_indexing(node, split_indices=True)
    return found and labelled(node, [*found[0], found[1]])


@rule("index_put")
def index_put(node: Node) -> Rule | None:
    found = _label_indexing(node, split_indices=False)
    return found and labelled(node, [*found[0], aligned(found[1], node.arg("values")), found[0][0]])


@rule("index_select")
def index_select(node: Node) -> Rule:
    labels = all_but(rank_of(node), [dim_of(node)])
    picked = ["index"] if rank_of(node, "index") else []
    result = ["index" if picked and label is None else label for label in labels]
    return labelled(node, [labels, picked, result])


@rule("index_copy index_add index_fill")
def index_write(node: Node) -> Rule:
    labels = all_but(rank_of(node), [dim_of(node)])
    return einsum(node, {0: labels, "index": (), "source": labels, "value": ()}, [labels])


@rule("gather scatter scatter_add scatter_reduce take_along_dim")
def gather(node: Node) -> Rule | None:
    dim = node.arg("dim")
    return None if dim is None else along(node, dim)  # with no dim, `take_along_dim` flattens its operands


@rule("slice_scatter")
def slice_scatter(node: Node) -> Rule:
    dim = dim_of(node)
    is_whole = node.arg(0).tensor.shape[dim] == node.arg(1).tensor.shape[dim] and node.arg("step") == 1
    return along(node, () if is_whole else dim)


@rule("select_scatter")
def select_scatter(node: Node) -> Rule:
    labels = all_but(rank_of(node), [dim_of(node)])
    return labelled(node, [labels, [label for label in labels if label is not None], labels])


@rule("one_hot")
def one_hot(node: Node) -> Rule | None:
    labels = all_but(rank_of(node))
    return None if node.arg("num_classes") == -1 else labelled(node, [labels, [*labels, None]])
