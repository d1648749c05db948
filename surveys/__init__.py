"""Measurements of the real back ends: what they take as it is, and what they take after `run --target`."""
