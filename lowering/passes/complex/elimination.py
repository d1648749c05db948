"""Gaussian elimination on complex matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.passes.complex.number import Complex, where
from lowering.rewrite.elimination import Elimination


class ComplexElimination(Elimination):
    def map(self, linear: Callable[[Tensor], Tensor], a: Complex) -> Complex:
        return a.map(linear)

    def cat(self, blocks: Sequence[Complex], dim: int) -> Complex:
        return Complex(torch.cat([z.re for z in blocks], dim), torch.cat([z.im for z in blocks], dim))

    def where(self, condition: Tensor, a: Complex | float, b: Complex) -> Complex:
        return where(condition, a, b)

    def magnitude(self, a: Complex) -> Any:
        return a.re.abs() + a.im.abs()

    def is_zero(self, a: Complex) -> Any:
        return (a.re == 0) & (a.im == 0)

    def real_part(self, a: Complex) -> Any:
        return a.re

    def of_real(self, x: Tensor) -> Complex:
        return Complex(x)

    def conjugate(self, a: Complex) -> Complex:
        return a.conj()
