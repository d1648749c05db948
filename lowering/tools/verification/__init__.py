"""Run two programs on the same inputs and compare them. Only `results` is free of torch."""
