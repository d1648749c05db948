"""Quantize and dequantize. Scales are split with the dims that they run along."""

from __future__ import annotations

from collections.abc import Hashable

from lowering.analysis.sharding.extents import quotient, same
from lowering.analysis.sharding.rules.kinds import Labels, Rule, Unsplit
from lowering.analysis.sharding.rules.table import Declined, all_but, dims_of, einsum, labelled, rank_of, rule
from lowering.ir.graph import Node, Value

_DECOMPOSED = "quantized_decomposed"


@rule("quantize_per_tensor dequantize_per_tensor", _DECOMPOSED)
def per_tensor(node: Node) -> Rule:
    labels = all_but(rank_of(node))
    return einsum(node, {0: labels, 1: (), 2: ()}, [labels])


@rule("quantize_per_channel dequantize_per_channel fake_quant_per_channel", _DECOMPOSED)
@rule("fake_quantize_per_channel_affine")
def per_channel(node: Node) -> Rule:
    labels, channel = all_but(rank_of(node)), dims_of(node.arg("axis"), rank_of(node))
    return einsum(node, {0: labels, 1: channel, 2: channel}, [labels])


@rule("choose_qparams choose_qparams_symmetric", _DECOMPOSED)
def choose_per_tensor(node: Node) -> Rule:
    return Unsplit()


def _by_blocks(node: Node, counts: list[object], *, chooses: bool = False, whole: tuple[int, ...] = ()) -> Rule:
    """`counts` has the number of blocks along each dim. Scales have those dims, with or without the 1s."""
    blocked = [(dim, count) for dim, count in enumerate(counts) if count != 1]

    def of_scales(value: Value) -> Labels:
        labels: list[Hashable] = [None] * value.tensor.rank
        long = [(at, size) for at, size in enumerate(value.tensor.shape) if size != 1]
        if long and len(long) != len(blocked):
            raise Declined("the scales have other dims than the blocks")
        for (at, size), (dim, count) in zip(long, blocked, strict=False):
            if not same(size, count):  # type: ignore[arg-type]
                raise Declined("the scales have other sizes than the blocks")
            labels[at] = dim
        return labels

    operands = [value for value in node.operands if value.is_tensor]
    data = all_but(len(counts), [*whole, *(dim for dim, count in enumerate(counts) if chooses and count == 1)])
    scales = [of_scales(value) for value in (node.results if chooses else operands[1:])]
    return labelled(node, [data, *scales] if chooses else [data, *scales, data])


@rule("quantize_per_token dequantize_per_token", _DECOMPOSED)
@rule("choose_qparams_per_token choose_qparams_per_token_asymmetric", _DECOMPOSED)
def per_token(node: Node) -> Rule:
    return _by_blocks(node, [*node.arg(0).tensor.shape[:-1], 1], chooses="choose" in node.op)


@rule("quantize_per_channel_group dequantize_per_channel_group", _DECOMPOSED)
def per_group(node: Node) -> Rule | None:
    if rank_of(node) != 2 or type(length := node.arg("group_size", 128)) is not int:
        return None
    rows, columns = node.arg(0).tensor.shape
    count = quotient(columns, length) or 1
    return _by_blocks(node, [rows, count], whole=(1,) if count == 1 else ())


@rule("quantize_affine dequantize_affine choose_qparams_affine", "torchao")
def affine(node: Node) -> Rule | None:
    if not all(type(length) is int for length in node.arg("block_size")):
        return None
    sizes = zip(node.arg(0).tensor.shape, node.arg("block_size"), strict=True)
    counts: list[object] = [quotient(size, length) for size, length in sizes]
    return None if None in counts else _by_blocks(node, counts, chooses="choose" in node.op)


@rule("quantize_affine_float8_non_decomposed dequantize_affine_float8_non_decomposed", "torchao")
def float8(node: Node) -> Rule | None:
    labels, scales = all_but(rank_of(node)), node.arg(1).tensor.shape
    if len(scales) != len(labels) and any(size != 1 for size in scales):
        return None
    return einsum(node, {0: labels, 1: labels if len(scales) == len(labels) else ()}, [labels])
