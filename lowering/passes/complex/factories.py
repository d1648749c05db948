"""Rules for ops that make a tensor from sizes and numbers."""

from __future__ import annotations

import math
from typing import Any

import torch

from lowering.errors import CannotLower
from lowering.ir.ops import families
from lowering.passes.complex.linear import each_part
from lowering.passes.complex.number import Complex
from lowering.passes.complex.table import current, rule
from lowering.passes.complex.transcendental import power

aten = torch.ops.aten


def _make_result(make: Any, like: Any, options: dict[str, Any], *, pairs: bool = False) -> Any:
    """Call `make(shape, dtype=, device=)` for the result: one plane, or with `pairs` both if it is complex."""
    wanted = current().wanted[0]
    assert wanted is not None
    if options.get("layout") not in (None, torch.strided):
        raise CannotLower(f"it has no real form with the layout {options['layout']}")
    device = options.get("device") or getattr(like, "device", None)
    if pairs and wanted.dtype.is_complex:
        return Complex.of_pairs(make((*wanted.shape, 2), dtype=wanted.dtype.to_real(), device=device))
    return make(wanted.shape, dtype=wanted.dtype.to_real(), device=device)


@rule(families.aten("zeros zeros_like new_zeros zero _efficientzerotensor"))
def zeros(like: Any, *_: Any, **options: Any) -> Any:
    return _make_result(torch.zeros, like, options, pairs=True)


@rule(families.aten("empty empty_like new_empty empty_strided new_empty_strided empty_permuted"))
def empty(like: Any, *_: Any, **options: Any) -> Any:
    return _make_result(torch.empty, like, options, pairs=True)


@rule(families.aten("ones ones_like new_ones"))
def ones(like: Any, *_: Any, **options: Any) -> Any:
    return _make_result(torch.ones, like, options)


@rule(families.aten("full full_like new_full scalar_tensor"))
def full(*args: Any, **options: Any) -> Any:
    def plane(number: Any) -> Any:
        return _make_result(lambda shape, **kwargs: torch.full(shape, number, **kwargs), args[0], options)

    value = Complex.of(args[-1])
    return plane(value.re) if value.is_real else Complex(plane(value.re), plane(value.im))


@rule(aten.eye)
def eye(*_: Any, **options: Any) -> Any:
    return _make_result(lambda shape, **kwargs: torch.eye(*shape, **kwargs), None, options)


@rule(aten.linspace)
def linspace(start: Complex, end: Complex, steps: int, **options: Any) -> Any:
    return each_part(torch.linspace, start, end, steps, dtype=current().dtype, device=options["device"])


@rule(aten.logspace)
def logspace(start: Complex, end: Complex, steps: int, base: Complex, **options: Any) -> Any:
    return power(base, linspace(start, end, steps, **options))


# PyTorch draws a complex tensor as its pairs, so these take the same numbers from the generator.


@rule(aten.rand.default, aten.rand_like.default)
def rand(like: Any, **options: Any) -> Any:
    return _make_result(torch.rand, like, options, pairs=True)


@rule(aten.randn.default, aten.randn_like.default)
def randn(like: Any, **options: Any) -> Any:
    drawn = _make_result(torch.randn, like, options, pairs=True)
    return Complex.of_pairs(drawn.pairs * math.sqrt(0.5)) if isinstance(drawn, Complex) else drawn


@rule(aten.uniform)
def uniform(z: Complex, low: float, high: float, generator: None) -> Complex:
    return Complex.of_pairs(rand(z).pairs * (high - low) + low)


@rule(aten.normal_functional)
def normal(z: Complex, mean: float, std: float, generator: None) -> Complex:
    return Complex.of_pairs(randn(z).pairs * std + mean)
