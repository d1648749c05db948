"""Bind inputs and fold constants, for the passes `fold` and `vision`. `dependence` and `naming` need no torch."""
