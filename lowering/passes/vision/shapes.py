"""Reshape within a rule, in the ops of the program's own dialect."""

from __future__ import annotations

import torch


def reshaped(x: torch.Tensor, shape: tuple[int, ...], core: bool) -> torch.Tensor:
    """With `core`, only by Core ATen ops, where a view needs strides that allow it."""
    if not core:
        return x.reshape(shape)
    return (x if x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)).view(shape)
