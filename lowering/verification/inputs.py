"""Inputs that a program accepts: given, sampled at export, or seeded; and the same at other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowering.bridge import tensors
from lowering.errors import BadInput, CannotLower, suggestion
from lowering.ir import effects, samples, signature
from lowering.ir.expressions import Sym, evaluate, parse, symbols_of
from lowering.ir.graph import Value
from lowering.ir.program import Data, Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import LiteralType, ScalarType, TensorType

Inputs = dict[Value, Any]


def of_leaf(leaf: samples.Leaf) -> Any:
    return tensors.to_tensor(leaf) if isinstance(leaf, Data) else leaf


def first_inputs(program: Program, given: Mapping[str, Any]) -> tuple[str, Inputs]:
    """What to call the inputs, and the inputs: the given ones, then samples, then seeded ones."""
    by_name = {value.name: value for value in program.user_inputs}
    for name in given.keys() - by_name.keys():
        hint = suggestion(name, by_name) or f"its inputs are {', '.join(by_name)}"
        raise BadInput(f"{program.label} has no input {name}", hint=hint)
    inputs = {by_name[name]: _as_input(by_name[name], item) for name, item in given.items()}
    sizes = sizes_of(inputs)
    stored = samples.read(program)
    generator = torch.Generator().manual_seed(0)
    label = "the given inputs" if given else "the sample inputs"
    for value in program.user_inputs:
        if isinstance(value.type, LiteralType):
            inputs[value] = value.type.value
        elif value not in inputs and value in stored:
            inputs[value] = resized(value, of_leaf(stored[value]), sizes)
        elif value not in inputs:
            inputs[value] = resized(value, _seeded(value, generator), sizes)
            label = label if given else "seeded inputs"
    return label, inputs


def _as_input(value: Value, item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    if not value.is_tensor:
        return item.item()
    if value.is_complex and not item.is_complex() and item.shape[-1:] == (2,):
        return torch.view_as_complex(item.contiguous())
    return item


def _seeded(value: Value, generator: torch.Generator) -> Any:
    kind = value.type
    if isinstance(kind, ScalarType):
        return kind.value.hint if isinstance(kind.value, Sym) else kind.value
    if not isinstance(kind, TensorType):
        raise CannotLower(f"the input {value.name} is an object, which cannot be made up")
    dtype = tensors.to_torch(kind.dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(kind.sizes, generator=generator, dtype=torch.cfloat if dtype.is_complex else None).to(dtype)
    if dtype == torch.bool or "mask" in value.name:
        return torch.ones(kind.sizes, dtype=dtype)
    return torch.randint(_index_limit(value), kind.sizes, generator=generator).to(dtype)


def _index_limit(value: Value) -> int:
    """The length of the shortest table that the value, or a view of it, indexes; 2 if it indexes none."""
    limits, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        for node in current.uses:
            if node.packet == "aten.embedding":
                limits.append(node.arg(0).tensor.sizes[0])
            elif node.packet in ("aten.index_select", "aten.gather") and node.arg(2) is current:
                limits.append(node.arg(0).tensor.sizes[node.arg(1)])
            elif node.packet == "aten.index" and current in node.arg(1):
                limits.append(node.arg(0).tensor.sizes[node.arg(1).index(current)])
            elif current in effects.aliased_by(node) or node.packet in ("aten._to_copy", "aten.clone"):
                pending += (result for result in node.results if result not in seen)
                seen.update(node.results)
    return max(1, min(limits, default=2))


def sizes_of(inputs: Inputs) -> dict[str, int]:
    pairs = []
    for value, item in inputs.items():
        if isinstance(item, torch.Tensor) and value.is_tensor and item.dim() == value.tensor.rank:
            pairs.append((value.type, tuple(item.shape)))
        elif isinstance(item, int) and not value.is_tensor:
            pairs.append((value.type, (item,)))
    return bind_sizes(pairs)


def resized(value: Value, item: Any, sizes: Mapping[str, int]) -> Any:
    """The item at other sizes. Its own entries are repeated, so that indices and masks stay valid."""
    kind = value.type
    if isinstance(kind, ScalarType) and isinstance(kind.value, Sym) and kind.value.symbols <= sizes.keys():
        return kind.value.evaluate(sizes)
    if isinstance(kind, TensorType) and isinstance(item, torch.Tensor) and item.dim() == kind.rank:
        for dim, size in enumerate(kind.shape):
            if isinstance(size, Sym) and size.symbols <= sizes.keys() and item.shape[dim]:
                item = item.index_select(dim, torch.arange(int(size.evaluate(sizes))) % item.shape[dim])
    return item


def misfit(program: Program, inputs: Inputs) -> str:
    """Why the program does not accept these inputs; empty if it does."""
    sizes, types = sizes_of(inputs), {}
    for value, item in inputs.items():
        types[value] = tensors.type_of(item) if isinstance(item, torch.Tensor) else item
        if not _fits(value, types[value], sizes):
            return f"its input {value.name} is {value.type}, not {types[value]}"
    for key, (low, high) in program.ranges.items():
        if symbols_of(parse(key)) <= sizes.keys():
            size = evaluate(parse(key), sizes)
            if (low is not None and low > 2 and size < low) or (high is not None and size > high):
                return f"the size {key} = {size} is outside its range, {low} to {high}"
    return next((f"its guard {guard} fails" for guard in signature.failed_guards(program, types)), "")


def _fits(value: Value, actual: Any, sizes: Mapping[str, int]) -> bool:
    kind = value.type
    if isinstance(kind, LiteralType):
        return repr(kind.value) == repr(actual)
    if not isinstance(kind, TensorType):
        return not isinstance(actual, TensorType)
    if not isinstance(actual, TensorType) or (actual.dtype, actual.rank) != (kind.dtype, kind.rank):
        return False
    known = (it.evaluate(sizes) if isinstance(it, Sym) and it.symbols <= sizes.keys() else it for it in kind.shape)
    return all(isinstance(size, Sym) or size == found for size, found in zip(known, actual.shape, strict=True))


def at_other_sizes(program: Program, inputs: Inputs, symbol: str) -> Iterator[tuple[int, Inputs]]:
    """The inputs with one dynamic size changed, for each of some other values that the program accepts."""
    sizes = sizes_of(inputs)
    now = sizes[symbol]
    near = [now + 3, now + 1, now + 2, now - 1, now - 2, now + 4, now + 8, now * 2, now // 2, now * 4]
    for size in dict.fromkeys(size for size in near if size >= 2 and size != now):
        other = {value: resized(value, item, sizes | {symbol: size}) for value, item in inputs.items()}
        if not misfit(program, other):
            yield size, other
