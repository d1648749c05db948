"""Made-up inputs that a program is likely to accept: token ids in range, masks that hide nothing."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from lowering.bridge import tensors
from lowering.errors import CannotLower
from lowering.ir import subgraphs
from lowering.ir.expressions import Sym
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.types import ScalarType, TensorType
from lowering.tools.verification.memory import check_fits
from lowering.tools.verification.shapes import number_at, size_at

# From the most telling to the safest: any numbers; numbers in (0, 1) with indices 0 and 1; the same with only 0s.
STYLES = (WIDE, MILD, FLAT) = range(3)

_UNCONSTRAINED = 8  # integers that index nothing are below this
_KEEP_ELEMENTS = families.aten("_to_copy clone cat stack repeat flip roll where masked_fill clamp_min")


def make_up(value: Value, sizes: Mapping[str, int], style: int, generator: torch.Generator) -> Any:
    value_type = value.type
    if isinstance(value_type, ScalarType):
        hint = value_type.value.hint if isinstance(value_type.value, Sym) else value_type.value
        number = {"int": 2, "float": 0.5, "bool": True}[value_type.kind] if hint is None else hint
        return number_at(value, number, sizes)
    if not isinstance(value_type, TensorType):
        raise CannotLower(f"the input {value.name} is an object, which cannot be made up")
    dtype = tensors.to_torch(value_type.dtype)
    shape = [size_at(size, sizes, hint) for size, hint in zip(value_type.shape, value_type.sizes, strict=True)]
    check_fits(prod(shape) * max(dtype.itemsize, 4), f"the input {value.name}")
    if dtype.is_floating_point or dtype.is_complex:
        wide = {torch.float64: dtype, torch.complex128: dtype}.get(dtype, torch.cfloat if dtype.is_complex else None)
        if style == WIDE:
            return torch.randn(shape, generator=generator, dtype=wide).to(dtype)
        return (0.05 + 0.9 * torch.rand(shape, generator=generator, dtype=wide)).to(dtype)
    if dtype == torch.bool and style == WIDE:
        return torch.rand(shape, generator=generator) < 0.8
    limit = _index_limit(value)
    if dtype == torch.bool or (limit is None and "mask" in value.name):
        return torch.ones(shape, dtype=dtype)
    if limit is None:  # it may be a divisor or a length, so 0 is left out
        numbers = torch.randint(1, _UNCONSTRAINED if style == WIDE else 2, shape, generator=generator).to(dtype)
        return torch.zeros_like(numbers) if style == FLAT else numbers
    high = min(limit, (torch.iinfo(dtype).max, 2, 1)[style])
    return torch.randint(max(high, 1), shape, generator=generator).to(dtype)


def _index_limit(value: Value) -> int | None:
    """The length of the shortest table that the value's elements index, in subgraphs too."""
    limits, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        for node in current.uses:
            following: list[Value] = []
            if (limit := _table_length(node, current)) is not None:
                limits.append(limit)
            elif node.subgraphs:
                following = [inner for inner, outer in subgraphs.bindings(node) if outer is current]
            elif node.packet in _KEEP_ELEMENTS or current in effects.aliased_by(node):
                following = node.results
            pending += (found for found in following if found not in seen)
            seen.update(following)
    return min(limits, default=None)


def _table_length(node: Node, indices: Value) -> int | None:
    table = node.operands[0]
    if not table.is_tensor:
        return None
    sizes, given = table.tensor.sizes, [argument.value for argument in node.arguments]
    if node.packet in families.EMBEDDINGS and node.arg("indices", None) is indices:
        return sizes[0] if sizes else None
    if node.packet in ("aten.cross_entropy_loss", "aten.nll_loss_nd", "aten.nll_loss") and table is not indices:
        return sizes[min(1, len(sizes) - 1)] if sizes else None
    if node.packet == "aten.one_hot":
        return classes if type(classes := node.arg("num_classes")) is int and classes > 0 else None
    dim = node.arg("dim", None)
    if node.arg("index", None) is indices and type(dim) is int and -len(sizes) <= dim < len(sizes):
        return sizes[dim]  # gather, scatter, index_select, index_add and their kin
    if node.op.startswith("aten.index") and len(given) > 1 and type(given[1]) is tuple and indices in given[1]:
        return min((size for size, index in zip(sizes, given[1], strict=False) if index is indices), default=None)
    return None
