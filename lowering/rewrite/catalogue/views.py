"""Ops that only move elements, each by the others; and ops that do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.layouts import has_strides_of_a_kernel, swaps_like_axes_of_a_product
from lowering.analysis.makers import find_unexpanded_operand
from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import is_certain
from lowering.ir import ops, views
from lowering.ir.graph import Node
from lowering.ir.ops import effects, families
from lowering.rewrite.catalogue import general, rule
from lowering.rewrite.rules import Match, match_of, require

aten = torch.ops.aten
Shape = Sequence[Any]

_RELABELLINGS = families.RESHAPES | families.IMPLIED_RESHAPES | families.SQUEEZES
_RESHAPES = families.functional_overloads(families.with_copies(_RELABELLINGS)) - families.BITCASTS
_EXPANSIONS = families.with_copies(families.EXPANSIONS)
_ALIASES = families.with_copies(families.ALIASES) | families.aten("lift_fresh lift positive")
_COPIES = families.CLONES | families.aten("lift_fresh_copy")
_MOST_PIECES = 64


def has_shape(x: Tensor, shape: Shape) -> bool:
    return x.dim() == len(shape) and all(is_certain(a == b) for a, b in zip(x.shape, shape, strict=True))


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`reshape`, with no node if there is nothing to do."""
    return x if has_shape(x, shape) else x.reshape(list(shape))


def keep_operand(x: Tensor) -> Tensor:
    return x


def drop_check() -> list[Tensor]:
    return []


def is_check(node: Node) -> bool:
    return node.op.startswith(families.CHECK_PREFIXES) and not node.results


@general(order=-20)
def drop_what_does_nothing(node: Node, memory: Memory) -> Match | None:
    if is_check(node):
        return match_of(drop_check, node, (), {})
    is_idle = node.packet in _ALIASES or (node.packet in families.DROPOUTS and not effects.is_random(node))
    if node.packet in _COPIES or (node.packet in families.CASTS | {"aten.type_as"} and _keeps_type(node)):
        is_seen = memory.is_leaving(node.result) or any(map(memory.is_pinned, (node.operands[0], node.result)))
        is_idle = not is_seen or bool(effects.aliased_by(node))
    return match_of(keep_operand, node, node.operands[:1], {}) if is_idle else None


def _keeps_type(node: Node) -> bool:
    was, now = node.operands[0].tensor, node.result.tensor
    return (was.dtype, was.device, was.layout) == (now.dtype, now.device, now.layout)


@rule(_COPIES - families.aten("clone"))
def as_clone(x: Tensor) -> Tensor:
    return x.clone()


@rule(aten.clone)
def as_plain_clone(x: Tensor, memory_format: Any) -> Tensor:
    require(memory_format is not None, "")
    return x.clone()


@rule(aten.clone)
def as_neutral_op(x: Tensor) -> Tensor:
    return torch.logical_or(x, x) if x.dtype == torch.bool else x * 1


@rule(_RESHAPES)
def as_reshape(x: Tensor, *_: Any, result_shape: Shape) -> Tensor:
    return reshaped(x, result_shape)


@rule(_RESHAPES)
def as_view(x: Tensor, *_: Any, result_shape: Shape) -> Tensor:
    return x.contiguous().view(list(result_shape))


@rule(_RESHAPES)
def as_view_of_a_copy(x: Tensor, *_: Any, result_shape: Shape) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(list(result_shape))


@general(order=-1)
def _copy_before_fragile_reshapes(node: Node, memory: Memory) -> Match | None:
    """A converter may take a reshape for a view, and then change the strides under it."""
    if node.op != "aten.reshape.default" or not has_strides_of_a_kernel(node.operands[0]):
        return None
    return match_of(as_view_of_a_copy, node, node.operands[:1], {"result_shape": node.result.tensor.shape})


def swap_by_gathering(x: Tensor) -> Tensor:
    places = torch.arange(x.shape[1], device=x.device)
    order = (places * x.shape[1] + places.unsqueeze(1)).reshape(-1)
    return x.reshape(x.shape[0], -1, x.shape[3]).index_select(1, order).reshape(x.shape)


@general(order=-1)
def _hide_square_transposes(node: Node, memory: Memory) -> Match | None:
    return match_of(swap_by_gathering, node, node.operands[:1], {}) if swaps_like_axes_of_a_product(node) else None


@rule(aten.reshape.default)
def as_squeezes(x: Tensor, *_: Any, result_shape: Shape) -> Tensor:
    for axis in reversed(range(x.dim())):
        x = x.squeeze(axis) if is_certain(x.shape[axis] == 1) else x
    sizes = [size for size in result_shape if not is_certain(size == 1)]
    if not has_shape(x, sizes):
        x = x.flatten().unflatten(0, sizes) if len(sizes) > 1 else x.flatten()
    for axis, size in enumerate(result_shape):
        x = x.unsqueeze(axis) if is_certain(size == 1) else x
    return x


def as_permute(x: Tensor, order: tuple[int, ...]) -> Tensor:
    moved = [axis for axis in order if not is_certain(x.shape[axis] == 1)]
    return reshaped(x, [x.shape[axis] for axis in order]) if moved == sorted(moved) else x.permute(order)


def permute_before_expanding(x: Tensor, order: tuple[int, ...], shape: Shape) -> Tensor:
    return as_plain_expand(as_permute(_with_rank(x, len(order)), order), None, result_shape=shape)


@general(order=-1)
def _expand_last(node: Node, memory: Memory) -> Match | None:
    source, order = find_unexpanded_operand(node), views.permutation_of(node)
    if source is None or order is None or source.tensor.device != node.result.tensor.device:
        return None
    if memory.is_written(source) or memory.is_written(node.result):
        return None
    return match_of(permute_before_expanding, node, (source, order, node.result.tensor.shape), {})


def as_transposes(x: Tensor, order: tuple[int, ...]) -> Tensor:
    axes = list(range(x.dim()))
    for place, axis in enumerate(order):
        if (other := axes.index(axis)) != place:
            x, axes[place], axes[other] = x.transpose(place, other), axis, axes[place]
    return x


@general(order=5)
def permute_in_one_step(node: Node, memory: Memory) -> Match | None:
    order = views.permutation_of(node)
    return None if order is None else match_of(as_permute, node, (node.operands[0], order), {})._replace(adjusts=True)


@general(order=45)
def permute_by_pairs(node: Node, memory: Memory) -> Match | None:
    order = views.permutation_of(node)
    return None if order is None else match_of(as_transposes, node, (node.operands[0], order), {})


@rule(families.with_copies(families.aten("select")))
def as_slice_of_one(x: Tensor, dim: int, index: int, *, result_shape: Shape) -> Tensor:
    start = index + x.shape[dim] if index < 0 else index
    return reshaped(aten.slice(x, dim % x.dim(), start, start + 1), result_shape)


def _bounds_of_slice(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    def clip(place: Any) -> Any:
        if place < 0:
            return torch.sym_max(place + size, 0)
        is_beyond = isinstance(place, int) and place >= 2**62
        return size if is_beyond else torch.sym_min(place, size)

    return clip(0 if start is None else start), size if end is None else clip(end)


@rule(aten.slice.Tensor)
def as_plain_slice(x: Tensor, dim: int, start: Any, end: Any, step: int, *, result_shape: Shape) -> Tensor:
    if has_shape(x, result_shape):
        return x
    return aten.slice(x, dim % x.dim(), *_bounds_of_slice(x.shape[dim], start, end), step)  # type: ignore[no-any-return]


@rule(aten.slice.Tensor)
def as_chosen_rows(x: Tensor, dim: int, start: Any, end: Any, step: int, *, result_shape: Shape) -> Tensor:
    first, _ = _bounds_of_slice(x.shape[dim], start, end)
    return x.index_select(dim % x.dim(), torch.arange(first, first + result_shape[dim] * step, step, device=x.device))


@rule(aten.slice.Tensor)
def as_piece_of_split(x: Tensor, dim: int, start: Any, end: Any, *, result_shape: Shape) -> Tensor:
    first, length = _bounds_of_slice(x.shape[dim], start, end)[0], result_shape[dim]
    return x.split_with_sizes([first, length, x.shape[dim] - first - length], dim)[1]


def as_slices(x: Tensor, dim: int, shapes: Sequence[Shape]) -> list[Tensor]:
    lengths = [shape[dim] if len(shape) == x.dim() else 1 for shape in shapes]
    pieces = (
        aten.slice(x, dim % x.dim(), end - length, end)
        for end, length in zip(accumulate(lengths), lengths, strict=True)
    )
    return [reshaped(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]


_SPLITS = families.with_copies(families.aten("split split_with_sizes chunk unbind")) | families.UNSAFE_SPLITS


@general(order=45)
def split_by_slices(node: Node, memory: Memory) -> Match | None:
    if node.packet not in _SPLITS or effects.written_by(node):
        return None
    shapes = tuple(value.tensor.shape for value in node.results)
    return match_of(as_slices, node, (node.operands[0], node.arg("dim"), shapes), {})


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return reshaped(x, [*[1] * (rank - x.dim()), *x.shape])


@rule(_EXPANSIONS)
def as_plain_expand(x: Tensor, _: Any, *, result_shape: Shape) -> Tensor:
    x = _with_rank(x, len(result_shape))
    return x if has_shape(x, result_shape) else x.expand(list(result_shape))


@rule(_EXPANSIONS)
def as_repeat(x: Tensor, _: Any, *, result_shape: Shape) -> Tensor:
    x = _with_rank(x, len(result_shape))
    return x.repeat([new if is_certain(old == 1) else 1 for old, new in zip(x.shape, result_shape, strict=True)])


@rule(_EXPANSIONS)
def as_first_row_again(x: Tensor, _: Any, *, result_shape: Shape) -> Tensor:
    x = _with_rank(x, len(result_shape))
    for axis, size in enumerate(result_shape):
        if not is_certain(x.shape[axis] == size):
            x = x.index_select(axis, torch.full([size], 0, dtype=torch.int64, device=x.device))
    return x


@rule(aten.repeat.default)
def as_expansions(x: Tensor, repeats: Shape) -> Tensor:
    x = _with_rank(x, len(repeats))
    for axis, count in enumerate(repeats):
        if not is_certain(count == 1):
            before, after = prod(x.shape[:axis]), prod(x.shape[axis:])
            shape = [*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]]
            x = x.reshape(before, 1, after).expand(before, count, after).reshape(shape)
    return x


@rule(aten.repeat.default)
def as_joined_copies(x: Tensor, repeats: Shape) -> Tensor:
    require(all(isinstance(count, int) and 0 < count <= _MOST_PIECES for count in repeats), "it has too many copies")
    x = _with_rank(x, len(repeats))
    for axis, count in enumerate(repeats):
        x = torch.cat([x] * count, axis) if count > 1 else x
    return x


def _places_again(length: Any, count: Any, device: torch.device) -> Tensor:
    if is_certain(length == 1):
        return torch.full([count], 0, dtype=torch.int64, device=device)
    return torch.arange(length, device=device).repeat(count)


@rule(aten.repeat.default)
def as_rows_again(x: Tensor, repeats: Shape) -> Tensor:
    x = _with_rank(x, len(repeats))
    for axis, count in enumerate(repeats):
        if not is_certain(count == 1):
            x = x.index_select(axis, _places_again(x.shape[axis], count, x.device))
    return x


@rule(aten.stack.default)
def as_cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim % (tensors[0].dim() + 1))


@rule(families.functional_overloads(families.CONCATENATIONS))
def as_plain_cat(tensors: Sequence[Tensor], dim: int, *, result_dtype: torch.dtype) -> Tensor:
    kept = [x.to(result_dtype) for x in tensors if not is_certain(x.numel() == 0)]
    require(kept, "")
    return torch.cat(kept, dim % kept[0].dim()) if len(kept) > 1 else kept[0]


@rule(aten.cat.default)
def as_stack(tensors: Sequence[Tensor], dim: int, *, result_shape: Shape) -> Tensor:
    require(all(has_shape(x, tensors[0].shape) for x in tensors), "its operands differ in shape")
    return torch.stack(list(tensors), dim % len(result_shape)).reshape(list(result_shape))


def as_other_form(op: str, args: Any, kwargs: Any) -> Any:
    return operators.call(op, args, kwargs)


@general(order=4)
def view_for_copy(node: Node, memory: Memory) -> Match | None:
    schema, view = ops.schema(node.op), node.op.replace("_copy.", ".")
    if schema is None or "view_copy" not in schema.tags or schema.is_mutable or not ops.schema(view):
        return None
    return match_of(as_other_form, node, (view, node.args, node.kwargs), {})


@general(order=55)
def copy_for_view(node: Node, memory: Memory) -> Match | None:
    schema = ops.schema(node.op.replace(node.packet, f"{node.packet}_copy"))
    if schema is None or "view_copy" not in schema.tags:
        return None
    return match_of(as_other_form, node, (schema.op, node.args, node.kwargs), {})._replace(adjusts=True)
