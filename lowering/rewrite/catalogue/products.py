"""Matrix products, each by the others. PyTorch's decompositions cover `einsum`, `matmul`, `mv`, `dot` and `outer`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lowering.bridge.recorder import is_certain
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import is_integer
from lowering.rewrite.rules import require

_MOST_TERMS = 2**24  # of a product that is written out


def _add_scaled(bias: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With a `beta` of 0 the bias is not read, so a NaN in it does not spread."""
    if is_integer(product):
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule(aten("addmm.default baddbmm.default addmv.default"))
def multiply_then_add(bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    return _add_scaled(bias, a @ b, beta, alpha)


@rule(aten("addbmm.default"))
def sum_the_batch(bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    return _add_scaled(bias, (a @ b).sum(0), beta, alpha)


@rule(aten("mm.default bmm.default"))
def as_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule(aten("mm.default"))
def as_batch_of_one(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a.unsqueeze(0), b.unsqueeze(0)).squeeze(0)


@rule(aten("_int_mm.default"))
def multiply_bytes_as_floats(a: Tensor, b: Tensor) -> Tensor:
    """Sums of 512 products of bytes stay below 2 ** 24, so float32 holds them exactly."""
    require(isinstance(a.shape[1], int), "its rule needs a static inner size")
    parts: list[Tensor] = [(x @ y).int() for x, y in zip(a.float().split(512, 1), b.float().split(512, 0), strict=True)]
    return sum(parts[1:], parts[0])


@rule(aten("mm.default bmm.default"))
def sum_integer_terms(a: Tensor, b: Tensor) -> Tensor:
    require(is_integer(a), "")
    terms = a.unsqueeze(-1) * b.unsqueeze(-3)
    require(not is_certain(terms.numel() > _MOST_TERMS), "it has too many terms to write out")
    return terms.sum(-2)


@rule(aten("bilinear"))
def multiply_twice(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, left, right = weight.shape
    rows = a.shape[:-1].numel() if all(isinstance(size, int) for size in a.shape) else -1
    half = a.reshape(rows, left) @ weight.permute(1, 0, 2).reshape(left, outputs * right)
    result = (half.reshape(rows, outputs, right) * b.reshape(rows, 1, right)).sum(-1).reshape(*a.shape[:-1], outputs)
    return result if bias is None else result + bias


@rule(aten("_trilinear"))
def as_einsum(
    a: Tensor, b: Tensor, c: Tensor, new_a: list[int], new_b: list[int], new_c: list[int], summed: list[int], _: int
) -> Tensor:
    rank = a.dim() + len(new_a)

    def letters_but(dims: Sequence[int]) -> str:
        return "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in {dim % rank for dim in dims})

    return torch.einsum(
        f"{letters_but(new_a)},{letters_but(new_b)},{letters_but(new_c)}->{letters_but(summed)}", a, b, c
    )
