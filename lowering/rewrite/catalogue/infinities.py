"""Forms that keep an infinity, for back ends that would turn it into the largest finite number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.makers import is_masked
from lowering.analysis.memory import Memory
from lowering.bridge import tensors
from lowering.ir.graph import Node
from lowering.ir.types import FLOATING
from lowering.rewrite.catalogue import general
from lowering.rewrite.catalogue.numerics import choose
from lowering.rewrite.catalogue.sorting import find_first_maximum, find_first_minimum
from lowering.rewrite.rules import Match, match_of

_SEARCHES = {"aten.argmax.default": find_first_maximum, "aten.argmin.default": find_first_minimum}
_SIGNS = {"aten.amax.default": -1, "aten.max.default": -1, "aten.amin.default": 1, "aten.min.default": 1}


def as_infinite_fill(shape: Sequence[int], number: float, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.full(shape, number, dtype=dtype, device=device)


@general(order=-21)
def _spell_out_infinities(node: Node, memory: Memory) -> Match | None:
    """`torch.tensor(-inf)` is exported as a stored constant, and `torch.full` as a number."""
    if node.packet != "aten.lift_fresh_copy" or (result := node.result.tensor).dtype not in FLOATING:
        return None
    weight = memory.program.weight_of(node.operands[0])
    if weight is None or result.numel != 1 or weight.blob.size < result.nbytes:
        return None
    number = tensors.to_tensor(memory.program.data_of(node.operands[0])).item()
    arguments = result.shape, number, result.dtype, result.device
    return match_of(as_infinite_fill, node, arguments, {}) if math.isinf(number) else None


def with_masked_lanes_refilled(x: Tensor, dims: Sequence[int], keepdim: bool, sign: int) -> Tensor:
    """`sign` is that of the infinity which the reduction gives only where it finds nothing else."""
    axes, largest = list(dims or range(x.dim())), torch.finfo(x.dtype).max
    if sign < 0:
        extreme, is_lost = x.clamp(min=-largest).amax(axes, keepdim), x < -largest
    else:
        extreme, is_lost = x.clamp(max=largest).amin(axes, keepdim), x > largest
    return choose(is_lost.logical_not().any(axes, keepdim), extreme, sign * math.inf)


@general(order=-12)
def _refill_masked_lanes(node: Node, memory: Memory) -> Match | None:
    if node.op not in _SIGNS or not is_masked(x := node.operands[0]):
        return None
    if x.tensor.dtype not in FLOATING or not x.tensor.rank:
        return None
    arguments = x, node.arg("dim", ()), node.arg("keepdim", False), _SIGNS[node.op]
    return match_of(with_masked_lanes_refilled, node, arguments, {})


@general(order=-12)
def _search_masked_lanes(node: Node, memory: Memory) -> Match | None:
    """A kernel may give any place in a lane of infinities alone, where PyTorch gives the first."""
    if node.op not in _SEARCHES or not is_masked(x := node.operands[0]):
        return None
    arguments = x, node.arg("dim"), node.arg("keepdim")
    return match_of(_SEARCHES[node.op], node, arguments, {"result_shape": node.result.tensor.shape})
