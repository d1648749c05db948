"""Ops whose arguments hold sizes or positions, which differ on a rank. Every other op runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import cast

from lowering.analysis.sharding.extents import predecessor, quotient
from lowering.analysis.sharding.placements import PARTIAL, Placements, Rank, Shard, splits_on
from lowering.analysis.sharding.rules.table import dim_of, dims_of
from lowering.analysis.sharding.rules.views import span_of
from lowering.ir.expressions import Sym
from lowering.ir.graph import Arg, Argument, Node, Value
from lowering.ir.ops.lookup import RuleTable
from lowering.ir.types import DType, ScalarType, TensorType
from lowering.passes.partition.nodes import Cursor, redirect_users

_END = 2**63 - 1


@dataclass
class Call:
    """A node of a rank's program that reads or gives a split tensor. Its values have their local types already."""

    node: Node
    original: Node
    rank: Rank
    placements: list[Placements]  # of each tensor operand, then each tensor result
    before: Cursor
    after: Cursor

    def splits(self, port: int, dim: int) -> list[tuple[int, Shard]]:
        return splits_on(self.placements[port], dim)


Localizer = Callable[[Call], None]
LOCALIZERS: RuleTable[Localizer] = RuleTable("partition")


def localizes(names: str, namespace: str = "aten") -> Callable[[Localizer], Localizer]:
    def register(localizer: Localizer) -> Localizer:
        LOCALIZERS.add(localizer, [f"{namespace}.{name}" for name in names.split()])
        return localizer

    return register


@localizes("view view_copy _unsafe_view reshape expand expand_copy broadcast_to unflatten")
def sized(call: Call) -> None:
    node, shape = call.node, call.node.result.tensor.shape
    if node.op.endswith(".dtype"):
        return
    key, first = 1, 0
    if node.packet == "aten.unflatten":
        key, first = 2, dim_of(node)
    sizes = enumerate(node.arg(key), first)
    node.set_arg(key, tuple(call.before.size(shape[dim]) if call.splits(-1, dim) else size for dim, size in sizes))


@localizes("squeeze squeeze_copy")
def squeeze(call: Call) -> None:
    """A rank may have one entry of a dim that has more."""
    shape = call.original.arg(0).tensor.shape
    dims = dims_of(call.node.arg("dim", tuple(range(len(shape)))), len(shape))
    arguments = [Argument("self", call.node.arg(0)), Argument("dim", tuple(dim for dim in dims if shape[dim] == 1))]
    call.node.retarget(f"{call.node.packet}.dims", arguments)


@localizes("split split_copy split_with_sizes split_with_sizes_copy unsafe_split chunk unsafe_chunk tensor_split")
def split(call: Call) -> None:
    node, dim = call.node, dim_of(call.node)
    if call.splits(0, dim):
        sizes = tuple(value.tensor.shape[dim] for value in node.results)
        op = "aten.split_with_sizes_copy.default" if "copy" in node.op else "aten.split_with_sizes.default"
        node.retarget(op, [Argument("self", node.arg(0)), Argument("split_sizes", sizes), Argument("dim", dim)])


@localizes("slice slice_copy narrow narrow_copy")
def cut(call: Call) -> None:
    node, source, dim = call.node, call.node.arg(0), dim_of(call.node)
    if not call.splits(0, dim):
        return
    if node.arg("step", 1) != 1:  # a rank has whole runs, and takes the same entry of each
        if node.arg("end", None) is not None:
            node.set_arg("end", _END)
        return
    start, end = 0, _END
    if span := span_of(call.original):  # every piece shrinks by the same ratio
        start = span.start * source.tensor.sizes[dim] // call.original.arg(0).tensor.sizes[dim]
        end = start + node.result.tensor.sizes[dim]
    arguments = {"self": source, "dim": dim, "start": start, "end": end}
    op = "aten.slice_copy.Tensor" if "copy" in node.op else "aten.slice.Tensor"
    node.retarget(op, [Argument(*pair) for pair in arguments.items()])


@localizes("sym_size sym_numel")
def size(call: Call) -> None:
    node, scalar = call.node, call.node.result.type
    assert isinstance(scalar, ScalarType) and node.graph is not None and isinstance(scalar.value, int | Sym)
    if node.packet == "aten.sym_numel" or call.splits(0, dim_of(node)):
        node.result.replace_uses(call.before.size(scalar.value))
        node.graph.remove(node)


@localizes("_assert_tensor_metadata")
def metadata(call: Call) -> None:
    for name in ("size", "stride"):
        if call.node.arg(name, None) is not None:
            call.node.set_arg(name, None)


@localizes("mean")
def mean(call: Call) -> None:
    """Each rank's mean counts by its share of the elements."""
    summed = [axis for axis, placement in enumerate(call.placements[-1]) if placement is PARTIAL]
    if summed:
        shards = [(axis, shard) for axis in summed if isinstance(shard := call.placements[0][axis], Shard)]
        weight = prod(cast(int, call.rank.share(axis, shard)) / cast(int, shard.units) for axis, shard in shards)
        result = call.node.result
        redirect_users(result, lambda x: call.after.add("aten.mul.Tensor", {"self": x, "other": weight}, x.tensor))


@localizes("embedding")
def embedding(call: Call) -> None:
    """A rank looks up the tokens that it has, and gives zeros for the others. One that no rank has still fails."""
    if not call.splits(0, 0):
        return
    call.node.arguments = [Argument("weight", call.node.arg(0)), Argument("indices", _look_up(call, call.node.arg(1)))]


@localizes("index index_select")
def pick_experts(call: Call) -> None:
    node = call.node
    if call.splits(0, 0) and PARTIAL in call.placements[-1]:
        ids = node.operands[1]
        if node.packet == "aten.index":  # which counts from the end too
            count = call.original.arg(0).tensor.sizes[0]
            is_negative = call.before.add(
                "aten.lt.Scalar", {"self": ids, "other": 0}, call.before.type_like(ids, dtype=DType.bool)
            )
            ids = call.before.add(
                "aten.add.Tensor", {"self": ids, "other": is_negative}, call.before.type_like(ids), alpha=count
            )
        node.replace_operand(node.operands[1], _look_up(call, ids))


@localizes("_grouped_mm")
@localizes("grouped_mm_fallback", "transformers")
def multiply_own_experts(call: Call) -> None:
    """The rows of this rank's experts are moved to the front, and their products back among zeros."""
    if not call.splits(1, 0):
        return
    node, at, (x, _, ends) = call.node, call.before, call.node.operands
    (own,) = call.rank.runs(ends.tensor.sizes[0], 0, call.placements[1])
    local_ends, rows = at.narrow(ends, 0, own.start, len(own)), at.arange(x, 0, x.tensor.shape[0])
    flags = at.type_like(rows, dtype=DType.bool)
    foreign = at.add("aten.ge.Tensor", {"self": rows, "other": at.narrow(ends, 0, own.stop - 1, 1)}, flags)
    back = None
    if own.start:
        first, last = at.narrow(ends, 0, own.start - 1, 1), at.size(predecessor(x.tensor.shape[0]), x)
        local_ends = at.add("aten.sub.Tensor", {"self": local_ends, "other": first}, local_ends.tensor)
        ahead, behind = (
            at.add(f"aten.{op}.Tensor", {"self": rows, "other": first}, rows.tensor) for op in ("add", "sub")
        )
        ahead, back = (
            at.add("aten.clamp.default", {"self": one, "min": 0, "max": last}, rows.tensor) for one in (ahead, behind)
        )
        early = at.add("aten.lt.Tensor", {"self": rows, "other": first}, flags)
        foreign = at.add("aten.logical_or.default", {"self": foreign, "other": early}, flags)
        node.replace_operand(x, at.index_select(x, 0, ahead))
    node.replace_operand(ends, local_ends)
    fill: dict[str, Arg] = {"mask": at.unsqueeze(foreign, 1), "value": 0}

    def put_back(result: Value) -> Value:
        result = call.after.index_select(result, 0, back) if back else result
        return call.after.add("aten.masked_fill.Scalar", {"self": result, **fill}, result.tensor)

    redirect_users(node.result, put_back)


def _look_up(call: Call, ids: Value) -> Value:
    """Return the indices into this rank's rows of the first operand, and zero what the others select."""
    node, at = call.node, call.before
    words = call.original.arg(0).tensor.sizes[0]
    (own,) = call.rank.runs(words, 0, call.placements[0])
    shifted = at.add("aten.sub.Tensor", {"self": ids, "other": own.start}, at.type_like(ids))
    bounds = {"min": 0 if own.start else None, "max": len(own) - 1 if own.stop < words else None}
    clamped = at.add("aten.clamp.default", {"self": shifted, **bounds}, shifted.tensor)
    foreign = at.add("aten.ne.Tensor", {"self": shifted, "other": clamped}, at.type_like(ids, dtype=DType.bool))
    for dim in range(ids.tensor.rank, node.result.tensor.rank):
        foreign = at.unsqueeze(foreign, dim)
    fill: dict[str, Arg] = {"mask": foreign, "value": 0}
    redirect_users(node.result, lambda x: call.after.add("aten.masked_fill.Scalar", {"self": x, **fill}, x.tensor))
    return clamped


def _shrink_count(call: Call, name: str, dim: int) -> None:
    """Shrink an argument that counts groups of the first operand's dim."""
    if (splits := call.splits(0, dim)) and (count := call.node.arg(name, None)) not in (None, 1):
        call.node.set_arg(name, call.rank.narrowed(count, splits))


@localizes("conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(call: Call) -> None:
    _shrink_count(call, "groups", call.node.arg(0).tensor.rank - call.node.arg(1).tensor.rank + 1)


@localizes("group_norm native_group_norm")
def group_norm(call: Call) -> None:
    _shrink_count(call, "num_groups", 1)
    _shrink_count(call, "group", 1)
    for dim, name in enumerate("NC"):
        if call.splits(0, dim) and call.node.arg(name, None) is not None:
            call.node.set_arg(name, call.before.size(call.node.arg(0).tensor.shape[dim]))


@localizes("scaled_dot_product_attention")
def attention(call: Call) -> None:
    """Where the key heads stayed whole, pick the one for each of this rank's query heads."""
    node, query = call.node, call.node.arg(0).tensor
    if not node.arg("enable_gqa", False) or not call.splits(0, query.rank - 3):
        return
    heads = call.original.arg(0).tensor.sizes[-3]
    for port in (1, 2):
        x = node.arg(port)
        dim, count = x.tensor.rank - 3, x.tensor.sizes[-3]
        if count > 1 and not call.splits(port, dim):
            (own,) = call.rank.runs(heads, query.rank - 3, call.placements[0])
            numbers = call.before.arange(x, own.start, len(own))
            arguments: dict[str, Arg] = {"self": numbers, "other": heads // count}
            index = call.before.add("aten.div.Tensor_mode", arguments, numbers.tensor, rounding_mode="floor")
            node.set_arg(port, call.before.index_select(x, dim, index))


@localizes("quantize_affine dequantize_affine", "torchao")
def affine(call: Call) -> None:
    """A block that spans a whole dim spans what the rank has of it."""
    whole: TensorType = call.original.arg(0).tensor
    blocks = zip(call.node.arg("block_size"), whole.shape, call.node.arg(0).tensor.shape, strict=True)
    call.node.set_arg("block_size", tuple(local if block == size else block for block, size, local in blocks))


@localizes("choose_qparams_affine", "torchao")
def choose_affine(call: Call) -> None:
    """The op drops a dim that is one block long, as a rank's part may be. So the blocks get a dim of their own."""
    node, source = call.node, call.node.arg(0)
    if node.arg("keepdim", False):
        return
    blocks = list(node.arg("block_size"))
    for dim in reversed(range(len(blocks))):
        if blocks[dim] > 1 and call.splits(0, dim):
            count = quotient(source.tensor.shape[dim], blocks[dim])
            assert count is not None, "the rule splits only between blocks"
            source = call.before.unflatten(source, dim, (count, blocks[dim]))
            blocks.insert(dim, 1)
    node.set_arg(0, source)
    node.set_arg("block_size", tuple(blocks))
