"""`scaled_dot_product_attention` as two products and a softmax, within the rank of its operands."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.rewrite.axes import widen
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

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
    zero, hidden = (torch.full((1,), fill, dtype=scores.dtype, device=scores.device) for fill in (0, -math.inf))
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores + torch.where(columns <= rows.unsqueeze(1), zero, hidden)
    if mask is None:
        return multiply(scores.softmax(-1), value)
    bias = torch.where(mask, zero, hidden) if mask.dtype == torch.bool else mask.to(scores.dtype)
    sees_any = bias.amax(-1, keepdim=True) != hidden
    weights = (scores + torch.where(sees_any, bias, zero)).softmax(-1)
    return multiply(weights, value) * sees_any.to(scores.dtype)


def _multiply_groups(x: Tensor, shared: Tensor) -> Tensor:
    """The heads of a group become rows of one product, so that keys and values are not repeated."""
    *batch, heads, rows, width = x.shape
    groups = shared.shape[-3]
    product = x.reshape(*batch, groups, heads // groups * rows, width) @ shared
    return product.reshape(*product.shape[:-3], heads, rows, shared.shape[-1])
