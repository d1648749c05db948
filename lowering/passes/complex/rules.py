"""Importing this fills the table."""

from lowering.passes.complex import elementwise, factories, linear, products, reductions, transcendental, views

__all__ = ["elementwise", "factories", "linear", "products", "reductions", "transcendental", "views"]
