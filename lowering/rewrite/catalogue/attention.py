"""`scaled_dot_product_attention` as two products and a softmax, within the rank of its operands."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.makers import may_hide_a_row
from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import is_certain
from lowering.ir.graph import Node
from lowering.rewrite.axes import widen
from lowering.rewrite.catalogue import general, rule
from lowering.rewrite.rules import Match, adjustment, require

aten = torch.ops.aten


@rule(aten.scaled_dot_product_attention.default)
def attend_by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """A row that sees no key gives zeros. Such rows are found in the mask, which is smaller than the scores."""
    require(not dropout, "it has dropout")
    require(not (is_causal and mask is not None), "it has two masks")
    require(not is_certain(key.shape[-2] == 0), "it has no keys")
    query, key, value = widen(query), widen(key), widen(value)
    multiply = _multiply_groups if enable_gqa else torch.matmul
    scores = multiply(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.transpose(-1, -2))
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores + _as_bias(columns <= rows.unsqueeze(1), scores.dtype)
    if mask is None:
        return multiply(scores.softmax(-1), value)
    bias, sees_any = _open_blind_rows(mask, scores.dtype)
    return multiply((scores + bias).softmax(-1), value) * sees_any


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    zero, hidden = (torch.full((1,), fill, dtype=dtype, device=mask.device) for fill in (0, -math.inf))
    return torch.where(mask, zero, hidden)


def _open_blind_rows(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A bias in which each row sees some key, and a factor that is 0 for the rows that saw none."""
    bias = _as_bias(mask, dtype)
    is_visible = mask if mask.dtype == torch.bool else bias >= torch.finfo(dtype).min
    sees_any = is_visible.float().amax(-1, keepdim=True) > 0  # some kernels' `amax` never gives -inf
    return torch.where(sees_any, bias, torch.full((1,), 0, dtype=dtype, device=mask.device)), sees_any.to(dtype)


def with_blind_rows_zeroed(op: str, given: dict[str, Any]) -> Any:
    bias, sees_any = _open_blind_rows(given["attn_mask"], given["query"].dtype)
    return operators.call(op, (), given | {"attn_mask": bias}) * sees_any


@general(order=-1)
def _guard_blind_rows(node: Node, memory: Memory) -> Match | None:
    """For a back end whose own attention gives NaN for a row that sees no key, as left padding makes one."""
    is_blind = node.op == "aten.scaled_dot_product_attention.default" and may_hide_a_row(node)
    return adjustment(with_blind_rows_zeroed, node) if is_blind else None


def _multiply_groups(x: Tensor, shared: Tensor) -> Tensor:
    """The heads of a group become rows of one product, so that keys and values are not repeated."""
    *batch, heads, rows, width = x.shape
    groups = shared.shape[-3]
    product = x.reshape(*batch, groups, heads // groups * rows, width) @ shared
    return product.reshape(*product.shape[:-3], heads, rows, shared.shape[-1])
