"""Rules for ops that are linear over the reals: the same op on each plane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lowering.errors import CannotLower
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.ops import families
from lowering.passes.complex.number import Complex, is_zero
from lowering.passes.complex.table import current, rule

aten = torch.ops.aten

# The schema names of the arguments that hold data, and not indices or sizes.
_DATA = "self input src source values value tensors sequences padding_value fill grad_in prepend append".split()


def each_part(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function on the real planes of its `Complex` arguments, and on the imaginary ones."""
    operands = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Complex)]

    def on(plane: str) -> Any:
        def real_form(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return leaf.to_real()
            return getattr(leaf, plane) if isinstance(leaf, Complex) else leaf

        return function(*map_leaves(args, real_form), **map_leaves(kwargs, real_form))

    if all(z.is_real for z in operands):
        return map_leaves(on("re"), Complex)
    if all(z.stored is None and is_zero(z.parts[0]) for z in operands):
        return map_leaves(on("im"), lambda plane: Complex(0, plane))
    re, im = on("re"), on("im")
    return list(map(Complex, re, im)) if isinstance(re, list | tuple) else Complex(re, im)


@rule(
    families.aten("""
        stack _chunk_cat block_diag repeat tile roll rot90 tril triu diag_embed trace take gather put
        repeat_interleave.self_int repeat_interleave.self_Tensor index_copy index_fill index_put _unsafe_index_put
        masked_fill masked_scatter scatter.src scatter.value scatter_add select_scatter slice_scatter
        diagonal_scatter _unsafe_masked_index _unsafe_masked_index_put_accumulate pad constant_pad_nd pad_sequence
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        im2col col2im unfold_backward pixel_shuffle pixel_unshuffle channel_shuffle fill sum mean cumsum
    """),
    promote=_DATA,
)
def on_each_part(*args: Any, **kwargs: Any) -> Any:
    return each_part(current().op, *args, **kwargs)


@rule(aten.embedding)
def embedding(table: Complex, *args: Any) -> Complex:
    return table.map(lambda plane: aten.embedding(plane, *args))


@rule(aten.index_add.default)
def index_add(z: Complex, dim: int, index: torch.Tensor, source: Complex, alpha: Any) -> Any:
    return each_part(torch.index_add, z, dim, index, source * alpha)


@rule(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two, promote=_DATA)
def scatter_reduce(*args: Any, **kwargs: Any) -> Any:
    if (how := kwargs.get("reduce") or args[-1]) not in ("add", "sum", "mean"):
        raise CannotLower(f"it has no real form with reduce={how}")
    return each_part(current().op, *args, **kwargs)
