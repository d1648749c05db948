"""`reduce`: shrink a program while it still fails in the same way."""
