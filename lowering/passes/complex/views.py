"""Rules for views and copies. On pairs a view stays a view, so that writes through it land where they did.

A copy is written as the value itself: the rewriter copies where memory is written, and nowhere else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.bridge import operators
from lowering.ir.leaves import map_leaves
from lowering.ir.ops import families
from lowering.passes.complex.linear import each_part
from lowering.passes.complex.number import Complex
from lowering.passes.complex.table import current, rule

aten = torch.ops.aten
_DIMS = {"dim", "dims", "dim0", "dim1", "dim2", "axis0", "axis1", "start_dim", "end_dim", "dimension"}


def _with_copies(names: str) -> families.Family:
    return families.with_copies(families.aten(names))


def _view(z: Complex, on_pairs: Callable[[Tensor], Tensor], on_plane: Callable[[Tensor], Tensor]) -> Complex:
    return z.map(on_plane) if z.stored is None else Complex.of_pairs(on_pairs(z.stored), z.is_conj)


def _normalize_dims(args: Sequence[Any], rank: int) -> list[Any]:
    """The arguments with each dim counted from the front, where the last axis of 2 does not move it."""
    formals = operators.schema_of(current().op).arguments
    pairs = zip(args, formals, strict=False)
    return [map_leaves(arg, lambda dim: dim % rank) if formal.name in _DIMS else arg for arg, formal in pairs]


@rule(_with_copies("select slice narrow squeeze transpose split split_with_sizes unbind"))
@rule(families.aten("swapaxes swapdims tensor_split flatten unflatten unsafe_split index_select flip"))
def along_dims(z: Complex, *args: Any, **kwargs: Any) -> Any:
    op = current().op
    if z.stored is not None and not z.dim() and op.overloadpacket is not aten.index_select:
        return Complex.of_pairs(z.stored.unsqueeze(0), z.is_conj) if op.overloadpacket is aten.flatten else z
    if z.stored is None or not z.dim():
        return each_part(op, z, *args, **kwargs)
    result = op(*_normalize_dims((z.stored, *args), z.dim()), **kwargs)
    return map_leaves(result, lambda pairs: Complex.of_pairs(pairs, z.is_conj))


@rule(aten.chunk, aten.unsafe_chunk)
def chunk(z: Complex, chunks: int, dim: int) -> list[Complex]:
    """How many there are follows from the size, which may be dynamic; export has guarded the number that it saw."""
    dim, length = dim % z.dim(), z.shape[dim]
    each, whole = (length + chunks - 1) // chunks, len(current().wanted) - 1
    sizes = [*[each] * whole, length - each * whole]
    if z.stored is not None:
        return [Complex.of_pairs(pairs, z.is_conj) for pairs in z.stored.split_with_sizes(sizes, dim)]
    pieces: list[Complex] = each_part(aten.split_with_sizes, z, sizes, dim)
    return pieces


@rule(_with_copies("unsqueeze"))
def unsqueeze(z: Complex, dim: int) -> Complex:
    dim %= z.dim() + 1
    return _view(z, lambda x: x.unsqueeze(dim), lambda x: x.unsqueeze(dim))


@rule(_with_copies("unfold diagonal"))
def with_a_new_last_axis(z: Complex, *args: Any) -> Any:
    op = current().op
    if z.stored is None:
        return each_part(op, z, *args)
    if not z.dim():  # `unfold` gives a window of one element, or of none
        return Complex.of_pairs(z.stored.unsqueeze(0)[: args[1]], z.is_conj)
    return Complex.of_pairs(op(*_normalize_dims((z.stored, *args), z.dim())).transpose(-1, -2), z.is_conj)


@rule(_with_copies("permute"))
def permute(z: Complex, dims: list[int]) -> Complex:
    rank = z.dim()
    return _view(z, lambda x: x.permute([*(dim % rank for dim in dims), rank]), lambda x: x.permute(dims))


@rule(_with_copies("t"))
def t(z: Complex) -> Complex:
    return permute(z, [1, 0]) if z.dim() == 2 else z


@rule(_with_copies("view"), families.aten("reshape _unsafe_view _reshape_alias _reshape_copy"))
def reshape(z: Complex, shape: list[Any], *_: Any) -> Complex:
    return _view(z, lambda x: x.reshape([*shape, 2]), lambda x: x.reshape(shape))


@rule(_with_copies("expand"))
def expand(z: Complex, shape: list[Any], implicit: bool = False) -> Complex:
    return _view(z, lambda x: x.expand([*shape, 2]), lambda x: x.expand(shape))


@rule(_with_copies("as_strided"))
def as_strided(z: Complex, shape: list[Any], strides: list[Any], offset: Any) -> Complex:
    assert z.stored is not None, "a value whose layout is read is held as pairs"
    return Complex.of_pairs(z.stored.as_strided(*_double_layout(shape, strides, offset)), z.is_conj)


@rule(aten.as_strided_scatter)
def as_strided_scatter(z: Complex, source: Complex, shape: list[Any], strides: list[Any], offset: Any) -> Complex:
    return Complex.of_pairs(z.pairs.as_strided_scatter(source.pairs, *_double_layout(shape, strides, offset)))


def _double_layout(shape: list[Any], strides: list[Any], offset: Any) -> tuple[Any, Any, Any]:
    return [*shape, 2], [*(2 * stride for stride in strides), 1], None if offset is None else 2 * offset


@rule(families.BITCASTS)
def reinterpret(x: Any, dtype: torch.dtype) -> Any:
    flat = x
    if isinstance(x, Complex):
        flat = x.pairs.flatten(-2) if x.dim() else x.pairs
    if flat.dtype != dtype.to_real():
        flat = flat.view(dtype.to_real())
    if dtype.is_complex:
        return Complex.of_pairs(flat.unflatten(-1, (-1, 2)) if x.dim() else flat)
    return flat if x.dim() else flat.reshape(())


@rule(aten.cat)
def cat(tensors: Sequence[Complex], dim: int) -> Any:
    rank = max(z.dim() for z in tensors)
    tensors = [z for z in tensors if z.dim() == rank]  # `cat` skips an empty vector
    if all(z.stored is not None for z in tensors):
        return Complex.of_pairs(torch.cat([z.pairs for z in tensors], dim % rank))
    return each_part(torch.cat, tensors, dim)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(z: Complex, indices: list[Tensor | None]) -> Complex:
    return _view(z, lambda x: aten.index(x, indices), lambda x: aten.index(x, indices))


@rule(aten.masked_select)
def masked_select(z: Complex, mask: Tensor) -> Complex:
    re, im, mask = torch.broadcast_tensors(z.re, z.im, mask)
    return Complex.of_pairs(torch.stack([re, im], -1).reshape(-1, 2)[mask.reshape(-1)])


@rule(_with_copies("view_as_complex"))
def view_as_complex(pairs: Tensor) -> Complex:
    return Complex.of_pairs(pairs)


@rule(_with_copies("view_as_real"))
def view_as_real(z: Complex) -> Tensor:
    return z.pairs


@rule(aten.real)
def real(z: Complex) -> Any:
    return z.re


@rule(aten.imag)
def imag(z: Complex) -> Any:
    return z.im


@rule(_with_copies("_conj"), aten.conj, aten._conj_physical)
def conj(z: Complex) -> Complex:
    return Complex(z.re, -z.im) if z.is_real else z.conj()  # -0 is on the other side of a branch cut


@rule(aten.resolve_conj)
def resolve_conj(z: Complex) -> Complex:
    return Complex(*z.parts) if z.is_conj else z


@rule(_with_copies("alias detach lift_fresh"), families.aten("clone lift resolve_neg positive"))
def same(z: Complex, **_: Any) -> Complex:
    return z


@rule(aten.contiguous)
def contiguous(z: Complex, *, memory_format: Any) -> Complex:
    """Whether it copies may depend on a dynamic size, so the pairs are left to decide."""
    if z.stored is None:
        return z
    if memory_format not in (torch.channels_last, torch.channels_last_3d):
        return Complex.of_pairs(z.stored.contiguous(), z.is_conj)
    return Complex.of_pairs(z.stored.movedim(1, -2).contiguous().movedim(-2, 1), z.is_conj)


@rule(aten._to_copy)
def cast(z: Complex, *, device: torch.device | None, layout: Any, **_: Any) -> Complex:
    if device is None or device == z.device:
        return z
    return _view(z, lambda x: x.to(device), lambda x: x.to(device))


@rule(aten.copy.default)
def copy(target: Any, source: Complex, non_blocking: bool) -> Complex:
    return cast(source, device=target.device, layout=None)


@rule(aten.copy_.default)
def copy_(target: Any, source: Complex, non_blocking: bool) -> Any:
    if not isinstance(target, Complex):
        return target.copy_((source.re != 0) | (source.im != 0) if target.dtype == torch.bool else source.re)
    assert target.stored is not None, "a value that is written to is held as pairs"
    written = target.stored.copy_((source.conj() if target.is_conj else source).pairs)
    return Complex.of_pairs(written, target.is_conj)


@rule(aten._assert_tensor_metadata)
def assert_metadata(*_: Any, **__: Any) -> None:
    """Export has checked it, and the value that it spoke of is gone."""


@rule(aten.sym_numel)
def numel(z: Complex) -> Any:
    return z.re.numel()


@rule("lowering.shard_tensor")
def shard_tensor(z: Complex, axes: Sequence[str], sizes: Sequence[int], placements: Sequence[str]) -> Complex:
    """The mark moves to the real form, whose last axis is never split."""
    op = current().op
    return _view(
        z, lambda pairs: op(pairs, axes, sizes, [*placements, ""]), lambda plane: op(plane, axes, sizes, placements)
    )
