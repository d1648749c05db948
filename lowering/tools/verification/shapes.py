"""Which inputs a program accepts, and the same inputs at other sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

import torch

from lowering.bridge import tensors
from lowering.bridge.resizing import resize
from lowering.ir import acceptance
from lowering.ir.expressions import Dim, Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.types import ScalarType, TensorType

Inputs = dict[Value, Any]
Sizes = dict[str, int]


def sizes_of(inputs: Inputs) -> Sizes:
    return acceptance.sizes_of(tensors.types_of(inputs))


def size_at(size: Dim, sizes: Mapping[str, int], default: int) -> int:
    if not isinstance(size, Sym):
        return size
    return int(size.evaluate(sizes)) if size.symbols <= sizes.keys() else default


def count_elements(shape: Iterable[Dim], sizes: Mapping[str, int]) -> int:
    """A size that is not known counts as 1."""
    return prod(size_at(size, sizes, 1) for size in shape)


def number_at(value: Value, item: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(scalar := value.type, ScalarType) and scalar.kind == "int" and isinstance(scalar.value, Sym):
        return size_at(scalar.value, sizes, item)
    return item


def _shape_at(value: Value, item: torch.Tensor, sizes: Mapping[str, int]) -> list[int]:
    if not value.is_tensor or item.dim() != value.tensor.rank:
        return list(item.shape)
    pairs = zip(value.tensor.shape, item.shape, strict=True)
    return [max(size_at(size, sizes, now), 0) if isinstance(size, Sym) else now for size, now in pairs]


def resized(value: Value, item: Any, sizes: Mapping[str, int]) -> Any:
    if not isinstance(item, torch.Tensor):
        return number_at(value, item, sizes)
    return laid_out(value, resize(item, _shape_at(value, item, sizes)))


def laid_out(value: Value, item: Any) -> Any:
    """With its axes in memory in the order that the export saw, such as channels last: a `view` may rely on it."""
    if not (isinstance(item, torch.Tensor) and value.is_tensor and item.layout == torch.strided):
        return item
    tensor = value.tensor
    strides = [(stride.hint or 0) if isinstance(stride, Sym) else stride for stride in tensor.strides]
    if item.dim() != tensor.rank or not all(strides):
        return item
    order = sorted(range(tensor.rank), key=lambda dim: -strides[dim])
    return item.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.rank)])


def misfit(program: Program, inputs: Inputs) -> str:
    """Why the program does not accept these inputs; empty if it does."""
    return acceptance.misfit(program, tensors.types_of(inputs))


def accepts(program: Program, inputs: Inputs, change: Sizes) -> bool:
    """Whether the ranges and guards accept the inputs with some sizes changed."""
    sizes = sizes_of(inputs) | change
    types = {
        value: TensorType.dense(tensors.from_torch(item.dtype), _shape_at(value, item, sizes))
        if isinstance(item, torch.Tensor)
        else number_at(value, item, sizes)
        for value, item in inputs.items()
    }
    return min(change.values()) >= 2 and not acceptance.misfit(program, types)
