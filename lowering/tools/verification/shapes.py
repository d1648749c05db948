"""Which inputs a program accepts, and the same inputs at other sizes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from lowering.bridge import tensors
from lowering.ir import acceptance
from lowering.ir.expressions import Dim, Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.types import ScalarType, TensorType

Inputs = dict[Value, Any]
Sizes = dict[str, int]

_REACH = 130  # how far from a size to look for another that the guards accept


def sizes_of(inputs: Inputs) -> Sizes:
    return acceptance.sizes_of(tensors.types_of(inputs))


def size_at(size: Dim, sizes: Mapping[str, int], default: int) -> int:
    if not isinstance(size, Sym):
        return size
    return int(size.evaluate(sizes)) if size.symbols <= sizes.keys() else default


def _number_at(value: Value, item: Any, sizes: Mapping[str, int]) -> Any:
    kind = value.type
    is_size = isinstance(kind, ScalarType) and kind.kind == "int" and isinstance(kind.value, Sym)
    return size_at(kind.value, sizes, item) if is_size else item  # type: ignore[union-attr,arg-type]


def _shape_at(value: Value, item: torch.Tensor, sizes: Mapping[str, int]) -> list[int]:
    if not value.is_tensor or item.dim() != value.tensor.rank:
        return list(item.shape)
    pairs = zip(value.tensor.shape, item.shape, strict=True)
    return [max(size_at(size, sizes, now), 0) if isinstance(size, Sym) else now for size, now in pairs]


def resized(value: Value, item: Any, sizes: Mapping[str, int]) -> Any:
    """The item at other sizes, made of its own elements so that it stays valid.

    Integers repeat in order, as indices and masks need. Other numbers are drawn at random: equal rows would hide
    a mix-up of rows.
    """
    if not isinstance(item, torch.Tensor):
        return _number_at(value, item, sizes)
    generator = torch.Generator().manual_seed(0)
    for dim, size in enumerate(_shape_at(value, item, sizes)):
        shape = [*item.shape[:dim], size - item.shape[dim], *item.shape[dim + 1 :]]
        if size <= item.shape[dim]:
            item = item if size == item.shape[dim] else item.narrow(dim, 0, size).contiguous()
        elif not item.numel():
            item = torch.cat([item, item.new_ones(shape)], dim)
        elif item.is_floating_point() or item.is_complex():
            item = torch.cat([item, item.flatten()[torch.randint(item.numel(), shape, generator=generator)]], dim)
        else:
            item = torch.cat([item] * -(-size // item.shape[dim]), dim).narrow(dim, 0, size).contiguous()
    return laid_out(value, item)


def laid_out(value: Value, item: Any) -> Any:
    """With its axes in memory in the order that the export saw, such as channels last: a `view` may rely on it."""
    if not (isinstance(item, torch.Tensor) and value.is_tensor and item.layout == torch.strided):
        return item
    kind = value.tensor
    strides = [(stride.hint or 0) if isinstance(stride, Sym) else stride for stride in kind.strides]
    if item.dim() != kind.rank or not all(strides):
        return item
    order = sorted(range(kind.rank), key=lambda dim: -strides[dim])
    return item.permute(order).contiguous().permute([order.index(dim) for dim in range(kind.rank)])


def misfit(program: Program, inputs: Inputs) -> str:
    """Why the program does not accept these inputs; empty if it does."""
    return acceptance.misfit(program, tensors.types_of(inputs))


def other_sizes(program: Program, inputs: Inputs, symbol: str, free: Collection[str]) -> Iterator[Sizes]:
    """Sizes that the ranges and guards accept, with another value for `symbol`.

    Where a guard ties it to others of the `free` symbols, those change with it.
    """
    sizes = sizes_of(inputs)
    now = sizes[symbol]
    low, high = program.ranges.get(symbol, (None, None))
    # An odd step comes first, so that a size of the other parity is tried. A model may divide a size by 2, 4, 8...
    near = [now + 3, now + 1, now * 2, now - 1, now + 2, now + 8, now // 2, now * 3, now * 4]
    near += (now + step * sign for step in range(2, _REACH) for sign in (1, -1))
    near += [low or 2] + [high] * (high is not None and high <= 16 * now)  # type: ignore[list-item]
    changes = [{symbol: size} for size in dict.fromkeys(near) if size >= 2 and size != now]
    # Equal sizes, such as the batches of ids and of their mask, may be tied though no guard says so.
    if len(equal := [it for it in free if sizes[it] == now]) > 1:
        changes[2:2] = [dict.fromkeys(equal, size) for size in near[:4]]
    for group in [*([symbol, other] for other in free if other != symbol), list(free)]:
        changes += ({it: sizes[it] + step for it in group} for step in (3, 1, 2, 4, 8, -1))
        changes += ({it: sizes[it] * factor for it in group} for factor in (2, 3))
    for change in changes:
        if change[symbol] != now and accepts(program, inputs, change):
            yield change


def accepts(program: Program, inputs: Inputs, change: Sizes) -> bool:
    """Whether the ranges and guards accept the inputs with some sizes changed."""
    sizes = sizes_of(inputs) | change
    types = {
        value: TensorType.dense(tensors.from_torch(item.dtype), _shape_at(value, item, sizes))
        if isinstance(item, torch.Tensor)
        else _number_at(value, item, sizes)
        for value, item in inputs.items()
    }
    return min(change.values()) >= 2 and not acceptance.misfit(program, types)
