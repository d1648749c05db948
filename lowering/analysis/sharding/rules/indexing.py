"""Reads and writes by index. The dims that are indexed stay whole."""

from __future__ import annotations

from collections.abc import Hashable

from lowering.analysis.sharding.rules.kinds import Labels, Rule
from lowering.analysis.sharding.rules.table import (
    aligned,
    all_but,
    along,
    dims_of,
    einsum,
    labelled,
    rank_of,
    rule,
    shapes_of,
)
from lowering.ir.graph import Node
from lowering.ir.types import DType


def _advanced(node: Node, *, split_indices: bool) -> tuple[list[Labels], Labels] | None:
    """The labels of the tensor and of its indices, and those of what the indices select."""
    indices = {dim: index for dim, index in enumerate(node.arg("indices")) if index is not None}
    if any(index.tensor.dtype in (DType.bool, DType.uint8) for index in indices.values()):
        return None
    rank = max(index.tensor.rank for index in indices.values())
    picked: list[Hashable] = [("index", dim) if split_indices else None for dim in range(rank)]
    source = all_but(rank_of(node), indices)
    rest = [label for label in source if label is not None]
    at = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    return [source, *(aligned(picked, index) for index in indices.values())], [*rest[:at], *picked, *rest[at:]]


@rule("index.Tensor _unsafe_index.Tensor")
def index(node: Node) -> Rule | None:
    found = _advanced(node, split_indices=True)
    return found and labelled(node, [*found[0], found[1]])


@rule("index_put")
def index_put(node: Node) -> Rule | None:
    found = _advanced(node, split_indices=False)
    return found and labelled(node, [*found[0], aligned(found[1], node.arg("values")), found[0][0]])


@rule("index_select")
def index_select(node: Node) -> Rule:
    labels = all_but(rank_of(node), dims_of(node.arg("dim"), rank_of(node)))
    picked = ["index"] if rank_of(node, "index") else []
    return labelled(node, [labels, picked, ["index" if it is None else it for it in labels] if picked else labels])


@rule("index_copy index_add index_fill")
def index_write(node: Node) -> Rule:
    labels = all_but(rank_of(node), dims_of(node.arg("dim"), rank_of(node)))
    return einsum(node, {0: labels, "index": (), "source": labels, "value": ()}, [labels])


@rule("gather scatter scatter_add scatter_reduce take_along_dim")
def gather(node: Node) -> Rule:
    return along(node, node.arg("dim"))


@rule("slice_scatter")
def slice_scatter(node: Node) -> Rule:
    target, source, _ = shapes_of(node)
    dim = node.arg("dim", 0)
    return along(node, () if target[dim] == source[dim] and node.arg("step", 1) == 1 else dim)


@rule("select_scatter")
def select_scatter(node: Node) -> Rule:
    labels = all_but(rank_of(node), dims_of(node.arg("dim"), rank_of(node)))
    return labelled(node, [labels, [it for it in labels if it is not None], labels])


@rule("one_hot")
def one_hot(node: Node) -> Rule | None:
    labels = all_but(rank_of(node))
    return None if node.arg("num_classes", -1) == -1 else labelled(node, [labels, [*labels, None]])
