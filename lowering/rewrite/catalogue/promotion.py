"""Casts, and ops computed in another dtype where that gives the same result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import is_certain
from lowering.ir import ops
from lowering.ir.graph import Node, values_in
from lowering.ir.leaves import map_leaves
from lowering.ir.ops import effects, families
from lowering.ir.ops.families import aten
from lowering.ir.types import DType
from lowering.rewrite.catalogue import general
from lowering.rewrite.catalogue.operands import COMPARISONS, fits
from lowering.rewrite.catalogue.ranks import Arguments
from lowering.rewrite.rules import Match, adjustment, match_of, require

_CASTS = families.CASTS | aten("type_as")
_INDICES = ("index", "indices")
_SELECTORS = ("condition", "mask", *_INDICES)
_INDEXING = aten("index index_put index_select index_add embedding gather scatter scatter_add scatter_reduce")
_HALVES = (DType.float16, DType.bfloat16)
_SMALL = (DType.bool, DType.uint8, DType.int8, DType.int16)
# For a dtype, those whose every value it holds.
_HOLDS = {DType.int32: _SMALL, DType.float32: _SMALL, DType.int64: (*_SMALL, DType.int32)}
# Ops that compute no new value, or only compare.
_CHOOSING = (
    COMPARISONS | families.MOVES | aten("maximum minimum amax amin max min argmax argmin sort argsort topk clamp")
)
# On integers these give the same low bits in any wider integer dtype; on booleans, the first five give the same truth.
_TRUTHFUL = aten("add mul bitwise_and bitwise_or bitwise_xor")
_WRAPPING = _TRUTHFUL | aten("sub rsub neg abs bitwise_not matmul mm bmm floor_divide remainder fmod")
_NEED_THEIR_BITS = aten("nextafter frexp view view_copy histc")


def as_plain_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def as_copying_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.aten._to_copy(x, dtype=dtype)  # type: ignore[no-any-return]


def as_choice_or_test(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return x != 0
    require(x.dtype == torch.bool, "")
    one, zero = (torch.full((), number, dtype=dtype, device=x.device) for number in (1, 0))
    return torch.where(x, one, zero)


def as_two_casts(x: Tensor, dtype: torch.dtype) -> Tensor:
    is_small = x.dtype.itemsize < 4
    middle = torch.float32 if x.dtype.is_floating_point else torch.int32
    require(is_small and middle != dtype, "")
    return x.to(middle).to(dtype)


def _match_cast(function: Any, node: Node, memory: Memory) -> Match | None:
    if node.packet not in _CASTS:
        return None
    was, now = node.operands[0].tensor, node.result.tensor
    if was.dtype is now.dtype or (was.device, was.layout) != (now.device, now.layout):
        return None
    return match_of(function, node, (node.operands[0], now.dtype), {})._replace(adjusts=True)


for _function in (as_plain_cast, as_copying_cast, as_choice_or_test, as_two_casts):
    general(order=5)(partial(_match_cast, _function))


def in_another_dtype(op: str, given: Arguments, names: Sequence[str], old: torch.dtype, new: torch.dtype) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(new) if leaf.dtype == old else leaf
        return new if leaf is old else leaf

    for name in given.keys() & {"other", "min", "max", "value"}:
        if not isinstance(number := given[name], Tensor | None):
            is_compared = op.rpartition(".")[0] in COMPARISONS
            require(fits(number, old) and not (is_compared and old.is_floating_point), "")  # it is rounded to `old`
    return operators.call(op, (), given | {name: map_leaves(given[name], convert) for name in names})


def _find_data(node: Node) -> tuple[tuple[str, ...], set[DType]]:
    """The names of the arguments that do not just select, and the dtypes of the tensors among them."""
    data = {argument.name: argument.value for argument in node.arguments if argument.name not in _SELECTORS}
    return tuple(data), {value.tensor.dtype for value in values_in(data) if value.is_tensor}


def _match_holder(holder: DType, node: Node, memory: Memory) -> Match | None:
    names, dtypes = _find_data(node)
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HOLDS[holder] or not effects.is_pure(node):
        return None
    if node.op in families.BITCASTS or node.arg("accumulate", False) or node.arg("reduce", None):
        return None
    if node.packet == "aten.clamp" and node.result.tensor.dtype is not dtype:
        return None
    wrapping = _TRUTHFUL if dtype is DType.bool else () if holder is DType.float32 else _WRAPPING
    if dtype is DType.bool and ("alpha" in names or (holder is DType.float32 and "bitwise" in node.op)):
        return None
    if node.packet in _CHOOSING or node.packet in wrapping:
        return adjustment(in_another_dtype, node, names, dtype, holder)
    if node.packet in ("aten.sum", "aten.cumsum") and dtype is DType.bool and holder is not DType.int64:
        return adjustment(as_count, node, holder)
    return None


def _match_moving_holder(holder: DType, node: Node, memory: Memory) -> Match | None:
    """Two casts cost less than another way to move the elements."""
    return _match_holder(holder, node, memory) if node.packet in families.MOVES else None


def as_count(op: str, given: Arguments, holder: torch.dtype) -> Any:
    x, dim = given["self"], given.get("dim")
    count = prod(x.shape[axis] for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim()))) if x.dim() else 1
    require(is_certain(count <= (2**24 if holder.is_floating_point else 2**31 - 1)), "")
    return operators.call(op, (), given | {"self": x.to(holder), "dtype": None if holder.is_floating_point else holder})


for _holder in _HOLDS:
    general(order=-2)(partial(_match_moving_holder, _holder))
    general(order=60)(partial(_match_holder, _holder))


@general(order=48)
def compute_halves_in_float32(node: Node, memory: Memory) -> Match | None:
    """Before PyTorch's decompositions, whose every step would round."""
    halves = {value.tensor.dtype for value in (*node.operands, *node.results) if value.is_tensor}.intersection(_HALVES)
    if len(halves) != 1 or not node.op.startswith("aten.") or not effects.is_pure(node) or effects.reads_layout(node):
        return None
    schema = ops.schema(node.op)
    if node.packet in _NEED_THEIR_BITS or node.packet in _CASTS or schema is None or len(_find_data(node)[1]) > 1:
        return None
    if node.packet == "aten.nan_to_num" or (node.packet == "aten.rms_norm" and node.arg("eps") is None):
        return None  # their defaults depend on the dtype
    return adjustment(in_another_dtype, node, _find_data(node)[0], halves.pop(), DType.float32)


def with_other_indices(op: str, given: Arguments, dtype: torch.dtype) -> Any:
    """An index that is valid is smaller than an axis of the operand."""
    source = given["self" if "self" in given else "weight"]
    limit = torch.iinfo(dtype).max
    require(dtype == torch.int64 or all(is_certain(size <= limit) for size in source.shape), "")

    def convert(index: Tensor | None) -> Tensor | None:
        return index.to(dtype) if index is not None and index.dtype in (torch.int32, torch.int64) else index

    return operators.call(
        op, (), given | {name: map_leaves(given[name], convert) for name in _INDICES if name in given}
    )


def _match_indices(old: DType, new: DType, node: Node) -> Match | None:
    if node.packet not in _INDEXING or effects.written_by(node):
        return None
    dtypes = {value.tensor.dtype for name in _INDICES for value in values_in(node.arg(name, None))}
    return adjustment(with_other_indices, node, new) if old in dtypes else None


@general(order=-3)
def narrow_indices(node: Node, memory: Memory) -> Match | None:
    return _match_indices(DType.int64, DType.int32, node)


@general(order=35)
def widen_indices(node: Node, memory: Memory) -> Match | None:
    """After the op's own rules, or it would undo the narrowing of a program that is to have no int64."""
    return _match_indices(DType.int32, DType.int64, node)
