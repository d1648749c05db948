"""A sample at another size, made of its own elements so that it stays valid."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Positions that count up go on counting. Other integers repeat in order, as token ids and masks need.

    Other numbers are drawn at random: equal rows would hide a mix-up of rows.
    """
    generator = torch.Generator().manual_seed(0)
    for dim, size in enumerate(shape):
        length = tensor.shape[dim]
        added = [*tensor.shape[:dim], size - length, *tensor.shape[dim + 1 :]]
        if size <= length:
            tensor = tensor if size == length else tensor.narrow(dim, 0, size).contiguous()
        elif not tensor.numel():
            tensor = torch.cat([tensor, tensor.new_ones(added)], dim)
        elif tensor.is_floating_point() or tensor.is_complex():
            tensor = torch.cat(
                [tensor, tensor.flatten()[torch.randint(tensor.numel(), added, generator=generator)]], dim
            )
        elif _counts_up(tensor, dim):
            tensor = (tensor[..., :1] + torch.arange(size)).to(tensor.dtype)
        else:
            tensor = torch.cat([tensor] * -(-size // length), dim).narrow(dim, 0, size).contiguous()
    return tensor


def _counts_up(tensor: torch.Tensor, dim: int) -> bool:
    is_index = tensor.dtype in (torch.int32, torch.int64) and dim == tensor.dim() - 1 and tensor.shape[dim] > 1
    return is_index and bool((tensor.diff() == 1).all())
