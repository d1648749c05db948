"""`lowering.export_tower`."""

from __future__ import annotations

from typing import Any

import torch

from lowering.authoring.grids.geometry import count_patches, read_grid, rows_of, spell
from lowering.bridge import towers


def export_tower(
    tower: torch.nn.Module, grid: Any, pixels: torch.Tensor | None = None, **constants: Any
) -> torch.export.ExportedProgram:
    """Export a Hugging Face vision tower for one grid, ready for the `vision` pass.

    The program takes the pixels and `grid_thw`, and fails on another grid. `pixels` is a sample, needed only
    where their shape does not follow from the patch embedding. `constants` are further arguments of the tower.
    """
    images = read_grid(grid)
    if not isinstance(tower, torch.nn.Module):
        raise TypeError(f"expected a vision tower, which is a torch.nn.Module, not {type(tower).__name__}")
    name = towers.grid_parameter(tower)
    rows = rows_of(images, 2 if name.endswith(("_hw", "_hws", "_sizes")) else 3)
    samples = towers.likely_pixels(tower, count_patches(images)) if pixels is None else [pixels]
    return towers.export(tower, torch.tensor(rows), spell(images), samples, constants)
