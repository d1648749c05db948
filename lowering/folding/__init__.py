"""Bind inputs and fold constants: what the passes `fold` and `vision` share. `dependence` and `naming` need no torch."""
