"""The model as its author sees it: modules, their kinds, and stacks of blocks. No torch."""
