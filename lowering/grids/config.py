"""Read a tower's geometry from a Hugging Face `config.json`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from math import isqrt
from pathlib import Path
from typing import Any

from lowering import userfiles
from lowering.errors import BadInput
from lowering.grids.geometry import Geometry

# What a config does not say, since the model's code fixes it; by the start of the model type.
_CONVENTIONS: dict[str, dict[str, Any]] = {
    "kimi_k25": {"merge": (1,), "bicubic": True, "align_corners": False, "whole_clips": True},
    "minimax_m3_vl": {"whole_clips": True, "time_axis": True},
    "muse_": {"merge": (1,), "align_corners": False, "zero_outside": True},
    "ovis2_5": {"bicubic": True, "align_corners": False},
    "paddleocr_vl": {"merge": (1,), "align_corners": False},
}
_TABLE_FROM_IMAGE_SIZE = ("ovis2_5", "paddleocr_vl")


def geometry_of(
    config: str | os.PathLike[str] | None,
    merge: int | Sequence[int] | None = None,
    window: int | None = None,
    patch: int | None = None,
    side: int | None = None,
) -> Geometry:
    """The sizes that are given take the place of the config's."""
    merges = None if merge is None else (merge,) if isinstance(merge, int) else tuple(merge)
    given: dict[str, Any] = {"merge": merges or None, "window": window, "patch": patch, "side": side}
    base = Geometry() if config is None else _read(Path(config))
    geometry = replace(base, **{name: size for name, size in given.items() if size is not None})
    if geometry.window and not geometry.patch:
        raise BadInput("a window size is in pixels, and so needs the patch size too")
    return geometry


def _read(path: Path) -> Geometry:
    path = path / "config.json" if path.is_dir() else path
    tower = userfiles.read_table(path)
    kinds = [tower.get("model_type")]
    for key in ("thinker_config", "vision_config"):
        if isinstance(tower.get(key), dict):
            tower = tower[key]
            kinds.append(tower.get("model_type"))
    kind = next((start for start in _CONVENTIONS if any(str(it).startswith(start) for it in kinds)), "")

    def size(*keys: str) -> int | None:
        key = next((key for key in keys if tower.get(key) is not None), None)
        if key is None:
            return None
        number = tower[key]
        if isinstance(number, list) and len(number) == 2 and number[0] == number[1]:
            number = number[0]
        if type(number) is not int or number < 1:
            raise BadInput(f"{userfiles.locate(path, key)}: {key} must be a whole number from 1 up, not {number!r}")
        return number

    merge, patch = (
        size("spatial_merge_size", "merge_size", "merge_kernel_size"),
        size("patch_size", "spatial_patch_size"),
    )
    window, side = size("window_size"), size("pos_emb_height")
    if (entries := size("num_position_embeddings")) and (side := isqrt(entries)) ** 2 != entries:
        raise BadInput(f"{userfiles.locate(path, 'num_position_embeddings')}: {entries} entries are not a square table")
    if kind in _TABLE_FROM_IMAGE_SIZE and patch and (pixels := size("image_size")):
        side = pixels // patch
    if kind == "muse_" and side and patch:
        window = side * patch
    if merge is None and patch is None:
        raise BadInput(
            f"{path}: it describes no vision tower",
            hint="it has no spatial_merge_size or patch_size, nor a vision_config",
        )
    geometry = Geometry(merge=(merge,) if merge else None, window=window, patch=patch, side=side, is_from_config=True)
    return replace(geometry, **_CONVENTIONS.get(kind, {}), pool=merge if kind in ("kimi_k25", "muse_") else None)
