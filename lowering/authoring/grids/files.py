"""Write a grid's tensors to a safetensors file, without torch."""

from __future__ import annotations

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from lowering.archive.staging import staged_file
from lowering.authoring.grids import definitions
from lowering.authoring.grids.config import geometry_of
from lowering.authoring.grids.geometry import USUAL_MERGE, count_patches, read_grid, spell
from lowering.errors import BadInput
from lowering.support.sections import Section, Table

VERSION = 1


def write(
    path: Path,
    text: str,
    config: Path | None,
    merge: str | None,
    window: int | None,
    patch: int | None,
    side: int | None,
) -> Section:
    grid = read_grid(text)
    if merge is not None and not re.fullmatch(r"\s*[0-9]{1,8}(\s*\+\s*[0-9]{1,8})*\s*", merge):
        raise BadInput(f"--merge takes a whole number, or one for each image joined with +, not {merge!r}")
    merges = [int(size) for size in merge.split("+")] if merge else None if config else [USUAL_MERGE]
    geometry = geometry_of(config, merges, window, patch, side)
    geometry.check_family()
    if not geometry.merge:
        raise BadInput(f"{config}: it has no spatial_merge_size", hint="give the merge size with --merge")
    arrays = {"grid_thw": np.array(grid, dtype=np.int64), **definitions.standard(grid, geometry)}
    sizes = {"merge": list(geometry.merge), "window": geometry.window, "patch": geometry.patch, "side": geometry.side}
    header = {"version": VERSION, "grid": spell(grid), **sizes}
    with staged_file(path) as draft:  # one key, since safetensors writes several in any order
        draft.write_bytes(save(arrays, {"lower_model": json.dumps(header)}))
    shown = {**sizes, "merge": "+".join(map(str, geometry.merge))}
    line = ", ".join([f"{count_patches(grid):,} patches", *(f"{name} {size}" for name, size in shown.items() if size)])
    rows = [(name, f"{array.dtype}{list(array.shape)}") for name, array in arrays.items()]
    tensors = {name: {"dtype": str(array.dtype), "shape": list(array.shape)} for name, array in arrays.items()}
    data = {**header, "output": str(path), "tensors": tensors}
    return Section(f"Wrote {path}", [f"grid {spell(grid)}: {line}"], [Table("", ("tensor", "type"), rows)], data)
