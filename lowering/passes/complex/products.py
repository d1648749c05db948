"""Rules for matrix products and convolutions: four real ones, or two where an operand is real."""

from __future__ import annotations

from typing import Any

import torch

from lowering.ir.ops import families
from lowering.passes.complex.number import Complex, product
from lowering.passes.complex.table import current, rule

aten = torch.ops.aten


@rule(families.aten("matmul mm.default bmm.default mv dot linalg_cross"))
def multiply(a: Complex, b: Complex, **kwargs: Any) -> Complex:
    return product(lambda x, y: current().op(x, y, **kwargs), a, b)


@rule(aten.vdot)
def vdot(a: Complex, b: Complex) -> Complex:
    return product(torch.dot, a.conj(), b)


def _accumulate(start: Complex, term: Complex, beta: complex, alpha: complex) -> Complex:
    """With a beta of 0, PyTorch does not read the start at all."""
    return term * alpha if beta == 0 else start * beta + term * alpha


@rule(aten.addmm.default, aten.addmv, aten.baddbmm.default)
def addmm(start: Complex, a: Complex, b: Complex, beta: complex, alpha: complex) -> Complex:
    return _accumulate(start, a @ b, beta, alpha)


@rule(aten.addbmm)
def addbmm(start: Complex, a: Complex, b: Complex, beta: complex, alpha: complex) -> Complex:
    return _accumulate(start, (a @ b).map(lambda plane: plane.sum(0)), beta, alpha)


@rule(aten.addr)
def addr(start: Complex, a: Complex, b: Complex, beta: complex, alpha: complex) -> Complex:
    return _accumulate(start, a.map(lambda plane: plane.unsqueeze(1)) * b, beta, alpha)


@rule(aten.linear)
def linear(z: Complex, weight: Complex, bias: Complex | None) -> Complex:
    result = product(torch.nn.functional.linear, z, weight)
    return result if bias is None else result + bias


@rule(families.aten("convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"))
def convolution(z: Complex, weight: Complex, bias: Complex | None, *args: Any) -> Complex:
    result = product(lambda x, w: current().op(x, w, None, *args), z, weight)
    return result if bias is None else result + bias.map(lambda plane: plane.reshape(-1, *[1] * (weight.dim() - 2)))
