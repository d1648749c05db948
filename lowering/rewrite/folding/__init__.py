"""Bind inputs and fold constants, for the passes `fold` and `vision`. `dependence` needs no torch."""
