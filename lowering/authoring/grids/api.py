"""`lowering.grid_tensors`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from lowering.authoring.grids import definitions
from lowering.authoring.grids.config import geometry_of
from lowering.authoring.grids.geometry import USUAL_MERGE, read_grid
from lowering.errors import BadInput, suggestion

_NAMES = ("cu_seqlens", "position_ids", *(name for pair in definitions.PAIRS for name in pair))


def grid_tensors(
    grid: Any,
    *,
    merge: int | Sequence[int] | torch.Tensor | None = None,
    window: int | None = None,
    patch: int | None = None,
    side: int | None = None,
    config: str | os.PathLike[str] | None = None,
    **supplied: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """The index tensors of a grid, such as "1x6x10+2x4x4" or a `grid_thw` tensor, by name.

    The sizes come from the arguments, and then from a Hugging Face `config.json`. The window's tensors need
    `window` and `patch`, and those of the position table `side`. A tensor that is supplied by its name is
    returned as it is; of a pair both must be, or both are computed.
    """
    if unknown := [name for name in supplied if name not in _NAMES]:
        raise BadInput(f"there is no grid tensor {unknown[0]}", hint=suggestion(unknown[0], _NAMES))
    merges: Any = merge.tolist() if isinstance(merge, torch.Tensor) else merge
    geometry = geometry_of(config, USUAL_MERGE if merges is None and config is None else merges, window, patch, side)
    device = grid.device if isinstance(grid, torch.Tensor) else None
    arrays = definitions.standard(read_grid(grid), geometry)
    given = {name: tensor for name, tensor in supplied.items() if tensor is not None}
    computed = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return computed | {name: given[name] for name in definitions.usable(given)}
