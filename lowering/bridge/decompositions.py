"""PyTorch's own decompositions, as rules that take one op a step down, or all the way."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import _decomp
from torch.export._trace import _ignore_backend_decomps
from torch.export.decomp_utils import PRESERVED_ATEN_CIA_OPS

from lowering.bridge import operators, recurrent
from lowering.bridge.expansion import Definition, Expansion
from lowering.bridge.operators import Overload
from lowering.bridge.recorder import avoid_writes, trusted
from lowering.errors import CannotLower
from lowering.ir.leaves import map_leaves
from lowering.ir.ops import families, is_core

aten, prims = torch.ops.aten, torch.ops.prims
Level = Callable[[Overload], Definition | None]

_QUERIES = ("aten.sym_", "aten.size.", "aten.stride.", "aten.is_", "aten.dim.", "aten.numel.", "prim.")
_CORE_YET_TAKEN_APART = "aten.slice_scatter.default"  # so that `decompose` writes what it always has


def _stays_as_core(op: Overload) -> bool:
    return is_core(str(op)) and str(op) != _CORE_YET_TAKEN_APART


def _composite(op: Overload) -> Definition | None:
    """Quantization stays whole, since back ends match it."""
    if str(op).startswith((*_QUERIES, *families.QUANTIZING_PREFIXES)) or not operators.is_composite(op):
        return None

    def definition(*args: Any, **kwargs: Any) -> Any:
        with trusted():  # export ran this same definition, and has guarded what it asks about sizes
            if str(op.overloadpacket) in families.RECURRENT:
                return recurrent.decompose_by_layer(op, *args, **kwargs)
            return op.decompose(*args, **kwargs)

    return definition


@cache
def aliasing(op: Overload) -> Definition | None:
    """Any composite op, so that what is left says in its schema which memory it shares."""
    return _composite(op)


@cache
def functional(op: Overload) -> Definition | None:
    """The composite ops that may write to an operand or return one, such as `reshape` and `batch_norm`."""
    shares = any(formal.alias_info for formal in operators.schema_of(op).arguments)
    return _composite(op) if shares or _decomp._should_decompose_because_unsafe_op(op) else None


@cache
def _core_table() -> dict[Any, Definition]:
    return {
        **_decomp._core_aten_decompositions_post_autograd(),
        aten._unsafe_view.default: torch.reshape,  # an earlier decomposition may have changed the operand's strides
        aten.lift_fresh_copy.default: torch.clone,
        aten.diagonal_scatter.default: _diagonal_scatter,  # PyTorch's writes through a diagonal, which is this op again
        aten.empty_permuted.default: _empty_permuted,
        aten.max.default: torch.amax,
        aten.min.default: torch.amin,
        aten.exp2.default: lambda a: torch.pow(2.0, a),
        aten.var_mean.correction: _var_mean,
        aten.rand_like.default: partial(_drawn_like, torch.rand),
        aten.randn_like.default: partial(_drawn_like, torch.randn),
        prims.fmax.default: lambda a, b: torch.where((a > b) | (b != b), a, b),
        prims.fmin.default: lambda a, b: torch.where((a < b) | (b != b), a, b),
        prims.copy_to.default: lambda a, b: a.copy_(b),
        prims.convert_element_type.default: lambda a, dtype: a.to(dtype),
        prims.broadcast_in_dim.default: _broadcast_in_dim,
    }


def _diagonal_scatter(a: torch.Tensor, src: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    steps = torch.arange(src.shape[-1], device=a.device)
    places = (steps + max(-offset, 0), steps + max(offset, 0))
    written = a.movedim((dim1, dim2), (0, 1)).index_put(places, src.movedim(-1, 0).to(a.dtype))
    return written.movedim((0, 1), (dim1, dim2))


def _empty_permuted(size: list[int], physical_layout: list[int], **options: Any) -> torch.Tensor:
    stored = torch.empty([size[dim] for dim in physical_layout], **options)
    return stored.permute([physical_layout.index(dim) for dim in range(len(size))])


def _var_mean(a: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return aten.var.correction(a, dim, correction=correction, keepdim=keepdim), a.mean(dim, keepdim)


def _drawn_like(draw: Definition, a: torch.Tensor, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or a.dtype
    if not (dtype.is_floating_point or dtype.is_complex):  # as `geometric` asks for whole numbers
        raise CannotLower(f"PyTorch's decomposition of it cannot draw {dtype}")
    return draw(a.shape, dtype=dtype, device=device or a.device)


def _broadcast_in_dim(a: torch.Tensor, shape: list[int], broadcast_dimensions: list[int]) -> torch.Tensor:
    for dim in sorted(set(range(len(shape))).difference(broadcast_dimensions)):
        a = a.unsqueeze(dim)
    return a.expand(shape)


@cache
def core(op: Overload) -> Definition | None:
    """What `run_decompositions()` applies to ops outside Core ATen. A write waits until it is made functional."""
    if operators.schema_of(op).is_mutable and op.namespace != "prims":
        return _composite(op)
    if _stays_as_core(op) and (op in PRESERVED_ATEN_CIA_OPS or not _composite(op)):
        return None
    return _core_table().get(op) or _composite(op)


@cache
def further(op: Overload) -> Definition | None:
    """For an op that the default table leaves: PyTorch's other decompositions, as long as they end in Core ATen."""
    name = str(op)
    if (found := core(op)) or _stays_as_core(op) or name.startswith(_QUERIES) or operators.schema_of(op).is_mutable:
        return found

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise CannotLower(f"PyTorch has no decomposition of {name} to Core ATen")

    return _decomp.decomposition_table.get(op, refuse) if op.namespace == "aten" else refuse


@cache
def _step(op: Overload) -> Definition | None:
    if op.namespace == "prims":
        return _core_table().get(op)
    if op.namespace != "aten" or str(op).startswith(_QUERIES) or operators.schema_of(op).is_mutable:
        return _composite(op)
    return _composite(op) or _core_table().get(op) or _decomp.decomposition_table.get(op)


def has_step(op: str) -> bool:
    """Whether PyTorch defines the op by others. `one_step` may still decline some arguments."""
    found = operators.find_overload(op)
    return found is not None and _step(found) is not None


def one_step(op: str, args: Any, kwargs: Any) -> Any:
    """A rule: the op's own definition, with the ATen ops in that left whole."""
    avoid_writes()  # as `cosine_similarity` makes to its norms
    layout_stays = op.startswith(("aten.as_strided", "aten._reshape_alias"))  # the op means the layout that it is given
    return _decompose(op, _step, _step_of_prim, args, kwargs, layout_stays)


def _step_of_prim(op: Overload) -> Definition | None:
    return _step(op) if op.namespace == "prims" else None


def expanded(op: str, level: str, args: Any, kwargs: Any, layout_stays: bool) -> Any:
    """A rule: the op, with all that the named level decomposes taken apart."""
    return _decompose(op, LEVELS[level], LEVELS[level], args, kwargs, layout_stays)


def _decompose(op: str, outer: Level, inner: Level, args: Any, kwargs: Any, layout_stays: bool) -> Any:
    """A decomposition that uses `as_strided` gets copies of its operands, unless their layout is sure to stay."""
    expansion = Expansion(lambda func, _args, _kwargs, depth: inner(func) if depth else outer(func))
    with _ignore_backend_decomps(), expansion:
        result = operators.call(op, args, kwargs)
    if not expansion.has_decomposed:
        raise CannotLower("PyTorch does not decompose it for these arguments")
    if expansion.reads_layout and not layout_stays:
        return _decompose(op, outer, inner, map_leaves(args, _dense_copy), kwargs, True)
    return result


def _dense_copy(leaf: Any) -> Any:
    return leaf.clone(memory_format=torch.contiguous_format) if isinstance(leaf, torch.Tensor) else leaf


LEVELS: dict[str, Level] = {level.__name__: level for level in (aliasing, functional, core, further)}
