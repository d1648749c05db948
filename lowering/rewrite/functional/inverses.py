"""Rules that carry a write through a view: from the viewed tensor and the view's new contents, its own."""

from __future__ import annotations

from typing import Any

import torch

from lowering.ir.ops import families
from lowering.ir.views import inverse

aten = torch.ops.aten

INVERTIBLE = (
    families.SQUEEZES
    | families.ALIASES
    | families.aten("view _unsafe_view lift_fresh select slice diagonal unbind split split_with_sizes")
    | families.aten("permute transpose t view_as_real view_as_complex _conj _neg_view")
)


def write_back(op: str, whole: torch.Tensor, new: torch.Tensor, index: int, given: dict[str, Any]) -> Any:
    """`new` stands for result `index` of the view `op(whole, **given)`."""
    dim = given.get("dim", 0)
    match op.split(".")[1]:
        case "select":
            return aten.select_scatter(whole, new, dim, given["index"])
        case "unbind":
            return aten.select_scatter(whole, new, dim, index)
        case "slice":
            return aten.slice_scatter(whole, new, dim, given.get("start"), given.get("end"), given.get("step", 1))
        case "split" | "split_with_sizes":
            start = index * given["split_size"] if "split_size" in given else sum(given["split_sizes"][:index])
            return aten.slice_scatter(whole, new, dim, start, start + new.shape[dim])
        case "diagonal":
            return aten.diagonal_scatter(whole, new, **given)
        case "permute":
            return new.permute(sorted(range(new.dim()), key=lambda axis: given["dims"][axis] % new.dim()))
        case "transpose" | "t" | "_conj" | "_neg_view" as own_inverse:
            return getattr(aten, own_inverse)(new, **given)
        case "view_as_real":
            return torch.view_as_complex(new.clone(memory_format=torch.contiguous_format))
        case "view_as_complex":
            return torch.view_as_real(new.resolve_conj())
        case "view" if "dtype" in given:
            return new.contiguous().view(whole.dtype)
        case "alias" | "detach" | "lift_fresh":
            return new
    return new.reshape(whole.shape)


def write_at(
    base: torch.Tensor, new: torch.Tensor, order: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> torch.Tensor:
    """For any other view of a dense base, whose axes lie in `order`: write to the places that its strides reach."""
    stored = base.permute(order)
    places = torch.full((), offset, dtype=torch.int64, device=base.device)
    for size, stride in zip(new.shape, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=base.device) * stride
    flat = stored.reshape(-1).index_put((places.reshape(-1),), new.reshape(-1))
    return flat.reshape(stored.shape).permute(inverse(order))
