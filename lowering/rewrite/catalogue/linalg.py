"""Real linear systems of a small static size, unrolled, since back ends have no solver.

No error is raised for a matrix that is singular, or not positive definite: the results are then not finite, and
`info` says so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import constant, is_certain, trusted
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import rule
from lowering.rewrite.catalogue.numerics import choose, negate_where, widen
from lowering.rewrite.elimination import Elimination, narrow_to_batch
from lowering.rewrite.rules import require

LARGEST = 32  # each row costs about 25 nodes
LARGEST_TRIANGLE = 128  # and here about 6
_SQUARINGS = 32
_unrolled = Elimination()


def _require_small(a: Tensor, largest: int = LARGEST) -> None:
    require(a.is_floating_point(), "its rule is for real matrices: run -p complex first")
    is_small = all(isinstance(size, int) and size <= largest for size in a.shape[-2:])
    require(is_small, f"its rule unrolls only a static size up to {largest} × {largest}")


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-2], dtype=a.dtype, device=a.device)


def _no_info(a: Tensor) -> Tensor:
    return a.new_zeros(a.shape[:-2], dtype=torch.int32)


def _in_one_batch(a: Tensor, b: Tensor) -> list[Tensor]:
    with trusted():
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [x.expand(*batch, *x.shape[-2:]) for x in (a, b)]


def _solve(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The solution of a @ x = b, and `info`."""
    _require_small(a)
    if not (n := a.shape[-1]):
        return _in_one_batch(a, b)[1].clone(), _no_info(a)
    rows, _, pivots = _unrolled.eliminate(_unrolled.join(_in_one_batch(a, b), -1))
    x = _unrolled.substitute(rows[..., :n], rows[..., n:], upper=True)
    return x, narrow_to_batch(_unrolled.find_first_zero(pivots), a.shape[:-2])


@rule(aten("linalg_solve_ex"))
def solve_with_info(a: Tensor, b: Tensor, *, left: bool, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    with trusted():
        is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    if is_vector:
        x, info = _solve(a if left else a.mT, b.unsqueeze(-1))
        return x.squeeze(-1), info
    x, info = _solve(a, b) if left else _solve(a.mT, b.mT)
    return x if left else x.mT, info


@rule(aten("linalg_solve"))
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    return solve_with_info(a, b, left=left)[0]


@rule(aten("_linalg_solve_ex"))
def solve_with_factors(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> tuple[Tensor, ...]:
    x, info = solve_with_info(a, b, left=left)
    return x, *factor(a), info


@rule(aten("linalg_inv_ex"))
def invert_with_info(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    _require_small(a)
    return _solve(a, _identity(a))


@rule(aten("linalg_inv inverse"))
def invert(a: Tensor) -> Tensor:
    return invert_with_info(a)[0]


@rule(aten("linalg_solve_triangular"))
def substitute(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return substitute(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    _require_small(a, LARGEST_TRIANGLE)
    b = _in_one_batch(a, b)[1]
    return _unrolled.substitute(a, b, upper=upper, unit=unitriangular) if a.shape[-1] else b.clone()


@rule(aten("triangular_solve.default"))
def substitute_and_copy(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = substitute(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, _in_one_batch(a, b)[0].clone()


@rule(aten("linalg_cholesky_ex"))
def cholesky_with_info(a: Tensor, *, upper: bool, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    _require_small(a)
    lower, info = _unrolled.factor_hermitian(a.mT if upper else a) if a.shape[-1] else (a.clone(), _no_info(a))
    return lower.mT if upper else lower, info


@rule(aten("linalg_cholesky"))
def cholesky(a: Tensor, *, upper: bool) -> Tensor:
    return cholesky_with_info(a, upper=upper)[0]


@rule(aten("cholesky"))
def cholesky_by_position(a: Tensor, upper: bool) -> Tensor:
    return cholesky(a, upper=upper)


@rule(aten("cholesky_solve"))
def substitute_twice(b: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    lower = triangle.mT if upper else triangle
    return substitute(lower.mT, substitute(lower, b, upper=False), upper=True)


@rule(aten("cholesky_inverse"))
def invert_from_cholesky(triangle: Tensor, upper: bool) -> Tensor:
    return substitute_twice(_identity(triangle), triangle, upper)


@rule(aten("linalg_lu_factor_ex"))
def factor_with_info(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """L and U in one matrix, the rows that were swapped in, counted from 1, and `info`."""
    _require_small(a)
    height, width = a.shape[-2:]
    if not (steps := min(height, width)):
        return a.clone(), a.new_zeros((*a.shape[:-2], 0), dtype=torch.int32), _no_info(a)
    rows, swaps, pivots = _unrolled.eliminate(torch.constant_pad_nd(a, (0, height - width)) if height > width else a)
    swapped = swaps[..., :steps] + torch.arange(1, steps + 1, device=a.device)
    return rows[..., :width], swapped, _unrolled.find_first_zero(pivots[..., :steps])


@rule(aten("linalg_lu_factor"))
def factor(a: Tensor) -> tuple[Tensor, Tensor]:
    return factor_with_info(a)[:2]


def _permutation(packed: Tensor, swapped: Tensor) -> Tensor:
    """The matrix P of A = P @ L @ U."""
    _require_small(packed)
    places = torch.arange(packed.shape[-2], dtype=torch.float32, device=packed.device)
    moved = places.expand(*swapped.shape[:-1], -1)  # where each row of A has got to
    for step in range(swapped.shape[-1]):
        other = swapped[..., step : step + 1].float() - 1
        moved = torch.where(moved == step, other, choose(moved == other, step, moved))
    return (moved.unsqueeze(-1) == places).to(packed.dtype)


@rule(aten("lu_unpack"))
def unpack_factors(packed: Tensor, swapped: Tensor, data: bool = True, pivots: bool = True) -> Sequence[Tensor]:
    _require_small(packed)
    steps = min(packed.shape[-2:])
    lower, upper = packed[..., :steps].tril(-1) + _identity(packed)[:, :steps], packed[..., :steps, :].triu()
    permutation = _permutation(packed, swapped) if pivots else packed.new_zeros(0)
    return (permutation, lower, upper) if data else (permutation, packed.new_zeros(0), packed.new_zeros(0))


@rule(aten("linalg_lu"))
def factor_and_unpack(a: Tensor) -> Sequence[Tensor]:
    return unpack_factors(*factor(a))


@rule(aten("linalg_lu_solve"))
def solve_from_factors(packed: Tensor, swapped: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    if not left:
        return solve_from_factors(packed, swapped, b.mT, left=True, adjoint=not adjoint).mT
    permutation = _permutation(packed, swapped)
    if adjoint:
        return permutation @ substitute(
            packed.mT, substitute(packed.mT, b, upper=False), upper=True, unitriangular=True
        )
    return substitute(packed, substitute(packed, permutation.mT @ b, upper=False, unitriangular=True), upper=True)


def _signed_pivots(a: Tensor) -> Any:
    """Numbers whose product is the determinant."""
    _require_small(a)
    if not a.shape[-1]:
        return a.new_ones((*a.shape[:-2], 1))
    _, swaps, pivots = _unrolled.eliminate(a)
    return negate_where(swaps != 0, pivots)


@rule(aten("linalg_det det"))
def multiply_the_pivots(a: Tensor) -> Any:
    return _signed_pivots(a).prod(-1)


@rule(aten("linalg_slogdet slogdet"))
def sum_the_logs_of_the_pivots(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _signed_pivots(a)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@rule(aten("_linalg_det"))
def determinant_with_factors(a: Tensor) -> tuple[Tensor, ...]:
    return multiply_the_pivots(a), *factor(a)


@rule(aten("_linalg_slogdet"))
def log_determinant_with_factors(a: Tensor) -> tuple[Tensor, ...]:
    return *sum_the_logs_of_the_pivots(a), *factor(a)


def _list_powers_of_two(dtype: torch.dtype) -> Tensor:
    return torch.tensor([2.0**k for k in range(_SQUARINGS)], dtype=dtype)


@rule(aten("linalg_matrix_exp"))
def scale_and_square(a: Tensor) -> Tensor:
    """Halve until the norm is at most 1, sum the series, and square as often. A norm over 2 ** 32 gives NaN."""
    require(a.is_floating_point(), "its rule is for real matrices: run -p complex first")
    if is_certain(a.numel() == 0):
        return a.clone()
    a, identity = widen(a), _identity(widen(a))
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    powers = constant("powers_of_two", _list_powers_of_two, a.dtype, device=a.device)
    small = a / choose(norm > powers, powers * 2, 1.0).amax(-1, keepdim=True)
    total = identity
    for k in range(18 if a.dtype == torch.float64 else 10, 0, -1):
        total = small @ total / k + identity
    for k in range(_SQUARINGS):
        total = torch.where(norm > 2.0**k, total @ total, total)
    return choose(norm > 2.0**_SQUARINGS, math.nan, total)
