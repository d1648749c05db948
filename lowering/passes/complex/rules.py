"""Importing this fills the table."""

from lowering.passes.complex import (
    elementwise,
    factories,
    linear,
    products,
    reductions,
    solve,
    spectral,
    transcendental,
    views,
)

__all__ = [
    "elementwise",
    "factories",
    "linear",
    "products",
    "reductions",
    "solve",
    "spectral",
    "transcendental",
    "views",
]
