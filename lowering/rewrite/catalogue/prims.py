"""From the `prims` ops, in which many of PyTorch's decompositions end and which no back end has, back to ATen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, special

from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import is_integer, negate_where, scalar
from lowering.rewrite.rules import require

_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh digamma
    eq erf erfc exp exp2 expm1 floor fmax fmin fmod frexp gcd ge gt hypot igamma igammac isfinite le lgamma log log10
    log1p log2 lt maximum minimum mul ne neg nextafter reciprocal remainder round rsqrt sign signbit sin sinh sqrt sub
    tan tanh trunc
""".split()
_ELEMENTWISE: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _SAME_NAME} | {
    "bessel_i0": torch.i0,
    "bessel_i0e": special.i0e,
    "bessel_i1": special.i1,
    "bessel_i1e": special.i1e,
    "bessel_j0": special.bessel_j0,
    "bessel_j1": special.bessel_j1,
    "cbrt": lambda x: negate_where(x < 0, x.abs() ** (1 / 3)),
    "div": lambda a, b: torch.div(a, b, rounding_mode="trunc") if is_integer(a) else a / b,
    "erf_inv": torch.erfinv,
    "erfcx": special.erfcx,
    "ndtri": special.ndtri,
    "shift_left": torch.bitwise_left_shift,
    "shift_right_arithmetic": torch.bitwise_right_shift,
    "spherical_bessel_j0": special.spherical_bessel_j0,
    "zeta": special.zeta,
}


def _as_tensors(*operands: Any) -> list[Tensor]:
    """The operands of a prim have one dtype, and any may be a number."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    require(tensors, "PyTorch's decomposition of it computes on plain numbers")
    return [scalar(operand, tensors[0]) for operand in operands]


def _declare_elementwise(name: str, function: Callable[..., Any]) -> None:
    @rule(f"prims.{name}")
    def as_aten(*operands: Any) -> Any:
        return function(*_as_tensors(*operands))


def _declare_reduction(name: str, function: Callable[..., Tensor]) -> None:
    @rule(f"prims.{name}")
    def as_aten(x: Tensor, dims: Sequence[int]) -> Tensor:
        return function(x, list(dims)) if dims else x.clone()


def _multiply_along(x: Tensor, dims: list[int]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim)
    return x


for _name, _function in _ELEMENTWISE.items():
    _declare_elementwise(_name, _function)
_declare_reduction("sum", torch.sum)
_declare_reduction("amax", torch.amax)
_declare_reduction("amin", torch.amin)
_declare_reduction("prod", _multiply_along)


@rule("prims.pow")
def as_pow(base: Any, exponent: Any) -> Tensor:
    return torch.pow(base, exponent)


@rule("prims.where")
def as_where(condition: Tensor, a: Any, b: Any, *, result_dtype: torch.dtype) -> Tensor:
    like = condition.new_empty((), dtype=result_dtype)
    return torch.where(condition, scalar(a, like), scalar(b, like))


@rule("prims.var")
def as_var(x: Tensor, dims: Sequence[int], correction: float | None = 1) -> Tensor:
    return torch.var(x, list(dims) or None, correction=correction)


@rule("prims.fill")
def as_full_like(x: Tensor, value: Any) -> Tensor:
    return torch.full_like(x, value)


@rule("prims.iota")
def as_arange(length: int, *, start: int, step: int, dtype: torch.dtype, device: Any, requires_grad: bool) -> Tensor:
    return torch.arange(start, start + length * step, step, dtype=dtype, device=device)


@rule("prims.clone", "prims.view_of")
def as_clone(x: Tensor) -> Tensor:
    return x.clone()


@rule("prims.reshape", "prims.collapse", "prims.collapse_view", "prims.split_dim", "prims.squeeze")
def as_reshape(x: Tensor, *_: Any, result_shape: Sequence[int]) -> Tensor:
    return x.reshape(result_shape)


@rule("prims.transpose")
def as_permute(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute([*order])


@rule("prims.rev")
def as_flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.flip([*dims])


@rule("prims.cat")
def as_cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim)


@rule("prims.as_strided")
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    return x.as_strided(size, stride, offset)
