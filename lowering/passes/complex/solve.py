"""Rules for linear systems. Small static ones are unrolled, since back ends have no solver, even a real one.

A larger one becomes the real system of twice the size. An unrolled one raises no error for a singular
matrix: its results are then not finite, and `info` says so.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import note, trusted
from lowering.errors import CannotLower
from lowering.passes.complex.elimination import ComplexElimination
from lowering.passes.complex.number import Complex, broadcast, where
from lowering.passes.complex.table import current, rule
from lowering.rewrite.elimination import Eliminated, narrow_to_batch

aten = torch.ops.aten
UNROLLED = 16  # the largest size; each row costs about a hundred nodes
_unrolled = ComplexElimination()


def is_unrolled(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) and 0 < size <= UNROLLED for size in shape[-2:])


def _transpose(z: Complex) -> Complex:
    return z.map(lambda plane: plane.transpose(-1, -2))


def _identity(a: Complex) -> Complex:
    places = torch.arange(a.shape[-1], device=a.device)
    return Complex((places.unsqueeze(1) == places).to(a.dtype))


def _broadcast_batch(a: Complex, b: Complex) -> Sequence[Any]:
    with trusted():
        return tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))


def _with_batch(z: Complex, batch: Sequence[Any]) -> Complex:
    return z.map(lambda plane: broadcast(plane, (*batch, *z.shape[-2:])))


def _to_blocks(a: Complex) -> Tensor:
    """Each entry becomes a 2 × 2 block, so that a triangle of blocks stays one."""
    blocks = torch.stack([torch.stack([a.re, -a.im], -1), torch.stack([a.im, a.re], -1)], -3)
    return blocks.flatten(-2).flatten(-3, -2)


def _to_real_matrix(a: Complex) -> Tensor:
    note(f"a matrix that is dynamic, or larger than {UNROLLED} × {UNROLLED}, needs a back end with a real solver")
    return _to_blocks(a)


def _of_real_columns(x: Tensor) -> Complex:
    return Complex(x[..., 0::2, :], x[..., 1::2, :])


def _solve(a: Complex, b: Complex, *, check: bool) -> tuple[Complex, Tensor]:
    """The solution of a @ x = b, and `info`."""
    batch, n = _broadcast_batch(a, b), a.shape[-1]
    b = _with_batch(b, batch)
    if not is_unrolled(a.shape):
        matrix, sides = _to_real_matrix(_with_batch(a, batch)), torch.stack([b.re, b.im], -2).flatten(-3, -2)
        x, info = torch.linalg.solve_ex(matrix, sides, check_errors=check)
        return _of_real_columns(x), narrow_to_batch((info + 1) // 2, a.shape[:-2])
    rows, _, pivots = _unrolled.eliminate(_unrolled.join([_with_batch(a, batch), b], -1))
    triangle, reduced = _unrolled.part(rows, columns=slice(n)), _unrolled.part(rows, columns=slice(n, None))
    x = _unrolled.substitute(triangle, reduced, upper=True)
    return x, narrow_to_batch(_unrolled.find_first_zero(pivots), a.shape[:-2])


@rule(aten.linalg_solve_ex)
def solve_ex(a: Complex, b: Complex, *, left: bool, check_errors: bool) -> tuple[Complex, Tensor]:
    with trusted():
        is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    if is_vector:
        x, info = _solve(a if left else _transpose(a), b.map(lambda plane: plane.unsqueeze(-1)), check=check_errors)
        return x.map(lambda plane: plane.squeeze(-1)), info
    if left:
        return _solve(a, b, check=check_errors)
    x, info = _solve(_transpose(a), _transpose(b), check=check_errors)
    return _transpose(x), info


@rule(aten.linalg_solve)
def solve(a: Complex, b: Complex, *, left: bool) -> Complex:
    return solve_ex(a, b, left=left, check_errors=True)[0]


@rule(aten._linalg_solve_ex)
def solve_with_factors(a: Complex, b: Complex, *, left: bool, check_errors: bool) -> Any:
    x, info = solve_ex(a, b, left=left, check_errors=check_errors)
    return x, *_unread_factors(a, 1), info


def _unread_factors(a: Complex, position: int) -> tuple[Complex, Tensor]:
    """Stand-ins for the LU factors and pivots, which these ops return for the sake of their gradients."""
    if any(result and result.is_used for result in current().wanted[position : position + 2]):
        raise CannotLower("its LU factors are read, and they have no real form")
    return a, torch.zeros((), dtype=torch.int32, device=a.device)


@rule(aten.linalg_inv_ex)
def inv_ex(a: Complex, *, check_errors: bool) -> tuple[Complex, Tensor]:
    return _solve(a, _identity(a), check=check_errors)


@rule(aten.linalg_inv, aten.inverse)
def inv(a: Complex) -> Complex:
    return inv_ex(a, check_errors=True)[0]


@rule(aten.linalg_solve_triangular)
def solve_triangular(a: Complex, b: Complex, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Complex:
    if not left:
        return _transpose(solve_triangular(_transpose(a), _transpose(b), upper=not upper, unitriangular=unitriangular))
    b = _with_batch(b, _broadcast_batch(a, b))
    if is_unrolled(a.shape):
        x: Complex = _unrolled.substitute(a, b, upper=upper, unit=unitriangular)
        return x
    if not unitriangular:  # a complex diagonal would reach across the real matrix's
        diagonal = a.map(lambda plane: plane.diagonal(0, -2, -1).unsqueeze(-1))
        a, b = a / diagonal, b / diagonal
    strict = _to_real_matrix(a.map(lambda plane: plane.triu(1) if upper else plane.tril(-1)))
    sides = torch.stack([b.re, b.im], -2).flatten(-3, -2)
    return _of_real_columns(torch.linalg.solve_triangular(strict, sides, upper=upper, unitriangular=True))


@rule(aten.triangular_solve)
def triangular_solve(b: Complex, a: Complex, upper: bool, transpose: bool, unit: bool) -> tuple[Complex, Complex]:
    return solve_triangular(_transpose(a) if transpose else a, b, upper=upper != transpose, unitriangular=unit), a


def _of_real_matrix(blocks: Tensor) -> Complex:
    return _of_real_columns(blocks[..., 0::2])


@rule(aten.linalg_cholesky_ex)
def cholesky_ex(a: Complex, *, upper: bool, check_errors: bool) -> tuple[Complex, Tensor]:
    """As in LAPACK, only one triangle is read, and of the diagonal only the real part."""
    if upper:
        lower, info = cholesky_ex(_transpose(a), upper=False, check_errors=check_errors)
        return _transpose(lower), info
    if is_unrolled(a.shape):
        return _unrolled.factor_hermitian(a)
    blocks, info = torch.linalg.cholesky_ex(_to_real_matrix(Complex(a.re, a.im.tril(-1))), check_errors=check_errors)
    return _of_real_matrix(blocks), (info + 1) // 2


@rule("aten.cholesky")  # by name, since PyTorch 2.14 no longer has it
def cholesky(a: Complex, upper: bool) -> Complex:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@rule(aten.linalg_cholesky)
def linalg_cholesky(a: Complex, *, upper: bool) -> Complex:
    return cholesky(a, upper)


@rule(aten.linalg_matrix_exp)
def matrix_exp(a: Complex) -> Complex:
    return _of_real_matrix(torch.linalg.matrix_exp(_to_blocks(a)))


@rule(aten.cholesky_solve)
def cholesky_solve(b: Complex, factor: Complex, upper: bool) -> Complex:
    lower = _transpose(factor).conj() if upper else factor
    return solve_triangular(_transpose(lower).conj(), solve_triangular(lower, b, upper=False), upper=True)


@rule(aten.cholesky_inverse)
def cholesky_inverse(factor: Complex, upper: bool) -> Complex:
    return cholesky_solve(_identity(factor), factor, upper)


def _eliminate(a: Complex) -> Eliminated:
    if type(a.shape[-1]) is int and not a.shape[-1]:  # the empty matrix has the determinant of the identity
        a = Complex(a.re.new_ones((*a.shape[:-2], 1, 1)))
    if not is_unrolled(a.shape):
        raise CannotLower(f"a determinant has a real form only for a static size up to {UNROLLED}")
    return _unrolled.eliminate(a)


def _signed_product(factors: Complex, swaps: Tensor) -> Complex:
    signed = where(swaps == 0, factors, -factors)
    return reduce(mul, map(Complex, signed.re.unbind(-1), signed.im.unbind(-1)))


@rule(aten._linalg_det)
def det(a: Complex) -> Any:
    _, swaps, pivots = _eliminate(a)
    return _signed_product(pivots, swaps), *_unread_factors(a, 1)


@rule(aten._linalg_slogdet)
def slogdet(a: Complex) -> Any:
    _, swaps, pivots = _eliminate(a)
    scale = torch.maximum(pivots.re.abs(), pivots.im.abs())
    scaled = pivots / Complex(torch.where(scale == 0, 1.0, scale))
    norm = (scaled.re * scaled.re + scaled.im * scaled.im).sqrt()
    sign = _signed_product(scaled / Complex(norm.clamp(min=1)), swaps)
    return sign, (scale.log() + norm.log()).sum(-1), *_unread_factors(a, 2)
