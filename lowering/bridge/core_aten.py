"""Which ops make up Core ATen, by PyTorch's own tags."""

from __future__ import annotations

from functools import cache

import torch

from lowering.bridge import operators

# What `torch.export` leaves in a Core ATen program besides the tagged ops: checks, sizes and control flow.
_BESIDES = (
    "aten._assert_", "aten.sym_constrain_range", "aten.sym_size.", "_operator.", "math.", "torch.sym_", "torch._sym_",
    "higher_order.cond", "higher_order.while_loop", "higher_order.map_impl", "higher_order.scan",
)  # fmt: skip


@cache
def is_core(op: str) -> bool:
    if op.startswith(_BESIDES):
        return True
    if not op.startswith("aten."):
        return False
    try:
        tags = operators.resolve(op).tags
    except operators.Unavailable:
        return False
    if torch.Tag.view_copy in tags:  # as ExecuTorch's Edge dialect spells a view
        return op.replace("_copy.", ".") != op and is_core(op.replace("_copy.", "."))
    return torch.Tag.core in tags
