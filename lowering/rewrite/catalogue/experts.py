"""Mixtures of experts: counting the rows of each expert, and the grouped product, with no size that depends on data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowering.analysis.memory import Memory
from lowering.bridge.recorder import is_certain, note
from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.rewrite.catalogue import general, rule
from lowering.rewrite.catalogue.positions import FEW_PAIRS, choose, fill_like, flat, group_of, is_empty, positions
from lowering.rewrite.rules import Match, match_of, require

aten = torch.ops.aten
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_MOST_GATHERED = 2**26  # elements of weights that are copied at once


def add_up_bins(bins: Tensor, weights: Tensor, length: Any) -> Tensor:
    if is_certain(bins.shape[0] * length <= FEW_PAIRS):
        return choose(positions(length, bins).unsqueeze(1) == bins, weights, 0).sum(1)
    return fill_like(weights, 0, [length]).scatter_add(0, bins, weights)


@rule(aten.histc.default)
def count_in_equal_bins(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    if is_empty(x):
        return fill_like(x, 0, [bins])
    x = flat(x if x.dtype == torch.float64 else x.float())
    if low == high:
        low, high = x.amin(0, keepdim=True), x.amax(0, keepdim=True)
        margin = (low == high).to(x.dtype)
        low, high = low - margin, high + margin
    is_inside = (x >= low).logical_and(x <= high)
    places = ((x - low) * float(bins) / (high - low)).floor().clamp(0.0, bins - 1.0)
    return add_up_bins(choose(is_inside, places, 0).long(), is_inside.to(x.dtype), bins)


@rule(aten.bincount.default)
def count_each_value(x: Tensor, weights: Any, minlength: Any, *, result_shape: Any, result_dtype: Any) -> Tensor:
    require(type(result_shape[0]) is int, "its length depends on the data")
    weights = fill_like(x.long(), 1) if weights is None else weights.to(result_dtype)
    return add_up_bins(x.long(), weights, result_shape[0])


def _multiply_gathered(blocks: Tensor, weights: Tensor, experts: Tensor, is_transposed: bool) -> Tensor:
    """Each block of rows by the matrix of its expert. Only rows are transposed, never weights."""
    step = max(_MOST_GATHERED // weights[0].numel(), 1) if type(weights[0].numel()) is int else None
    if step and type(length := blocks.shape[0]) is int and length > step:
        spans = [slice(start, start + step) for start in range(0, length, step)]
        return torch.cat([_multiply_gathered(blocks[at], weights, experts[at], is_transposed) for at in spans])
    gathered = weights.index_select(0, experts).to(blocks.dtype)
    if is_transposed:
        return torch.bmm(gathered, blocks.permute(0, 2, 1)).permute(0, 2, 1)
    return torch.bmm(blocks, gathered)


def gather_used_experts(x: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """For no more rows than experts: each row takes a copy of its expert's matrix."""
    require(is_certain(x.shape[0] <= weights.shape[0]), "it has more rows than experts")
    rows, ends = positions(x.shape[0], x), ends.long()
    products = _multiply_gathered(x.unsqueeze(1), weights, group_of(rows, ends), is_transposed)
    return choose((rows < ends[-1:]).unsqueeze(1), products.squeeze(1), 0)


def pad_experts_to_blocks(x: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """Pad each expert's rows to whole blocks of about the mean load. However rows are routed, 2 E blocks hold them."""
    length: Any = x.shape[0]
    experts = weights.shape[0]
    if type(length) is type(experts) is int:
        height = -(-length // experts)
        blocks = (length + min(length, experts) * (height - 1)) // height
        cost = f"{blocks * height} rows for {length}, and copies {blocks} matrices"
    else:  # a dynamic size must not be 1
        height, blocks = length // experts + 2, torch.sym_min(length, 2 * experts)
        cost = f"up to twice its rows and {4 * experts} more, and copies a matrix a row, up to {2 * experts}"
    note(f"a grouped product over {experts} experts is padded to dense blocks: it multiplies {cost}")
    rows, ends = positions(length, x), ends.long()
    loads = ends - torch.cat([fill_like(ends, 0, [1]), ends])[:-1]
    block_counts = (loads + (height - 1)) // height
    block_ends = block_counts.cumsum(0)
    padding_before = (block_ends - block_counts) * height - (ends - loads)
    owners = group_of(positions(blocks, x), block_ends)
    first_rows = positions(blocks, x) * height - padding_before.index_select(0, owners)
    sources = flat(first_rows.unsqueeze(1) + positions(height, x))
    padded = x.index_select(0, choose(sources < ends[-1:], sources, 0)).reshape(blocks, height, x.shape[1])
    products = _multiply_gathered(padded, weights, owners, is_transposed)
    is_routed = rows < ends[-1:]
    slots = choose(is_routed, rows + padding_before.index_select(0, group_of(rows, ends)), 0)
    return choose(is_routed.unsqueeze(1), products.reshape(blocks * height, -1).index_select(0, slots), 0)


def run_every_expert(x: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """One expert at a time, so that memory does not grow with their number."""
    experts = weights.shape[0]
    require(type(experts) is int, "its number of experts is dynamic")
    note(f"a grouped product is dense: each row meets all {experts} experts, which is {experts} times the work")
    rows, ends = positions(x.shape[0], x).unsqueeze(1), ends.long()
    result = fill_like(x, 0, ())
    for expert in reversed(range(experts)):
        matrix = weights[expert].to(x.dtype)
        product = torch.nn.functional.linear(x, matrix) if is_transposed else x @ matrix
        result = choose(rows < ends[expert : expert + 1], product, result)
    return result


def _before_transposition(weights: Value, memory: Memory) -> Value | None:
    """The stack of matrices of which this one is the transpose, if it is."""
    node = weights.producer
    if node is None or node.packet not in families.PERMUTATIONS or memory.is_written(weights):
        return None
    stored, given = node.operands[0].tensor, weights.tensor
    swapped = [(sizes[0], sizes[2], sizes[1]) for sizes in (stored.shape, stored.strides)]
    return node.operands[0] if swapped == [given.shape, given.strides] else None


def _offer_for_rows(function: Any, order: int) -> None:
    """A rule for rows in groups, which is given the weights as they are stored."""

    @general(order=order)
    def match(node: Node, memory: Memory) -> Match | None:
        if node.op not in _GROUPED or [value.tensor.rank for value in node.operands] != [2, 3, 1]:
            return None
        x, weights, ends = node.operands
        if 0 in x.tensor.shape or node.result.tensor.dtype is not x.tensor.dtype:
            return None
        stored = _before_transposition(weights, memory)
        return match_of(function, node, (x, stored or weights, ends, stored is not None), {})


_offer_for_rows(gather_used_experts, -3)
_offer_for_rows(pad_experts_to_blocks, -2)
_offer_for_rows(run_every_expert, -1)


@rule(*_GROUPED)
def multiply_in_groups(a: Tensor, b: Tensor, ends: Any, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """The other layouts. The groups divide the columns of a matrix `b`, or the axis that two matrices share."""
    require(bias is None, "PyTorch defines no bias for it")
    a, b = a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype)
    if a.dim() == b.dim() == 3:
        return torch.bmm(a, b)
    if a.dim() == 3:
        return pad_experts_to_blocks(b.permute(1, 0), a, ends, True).permute(1, 0)
    if b.dim() == 3:
        return fill_like(a, 0, [a.shape[0], b.shape[2]]) if is_empty(a) else pad_experts_to_blocks(a, b, ends, False)
    groups, steps, ends = ends.shape[0], positions(a.shape[1], a), ends.long()
    note(f"a grouped product of two matrices is dense, which is {groups} times the work")
    is_member = (positions(groups, a).unsqueeze(1) == group_of(steps, ends)).logical_and(steps < ends[-1:])
    return torch.bmm(choose(is_member.unsqueeze(1), a, 0), choose(is_member.unsqueeze(2), b, 0))
