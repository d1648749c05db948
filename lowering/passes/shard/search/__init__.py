"""Choose a strategy for every step along one axis, with an integer program."""
