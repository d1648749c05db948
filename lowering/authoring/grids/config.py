"""Read a tower's geometry from a Hugging Face `config.json`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from math import isqrt
from pathlib import Path
from typing import Any

from lowering.authoring.grids import conventions
from lowering.authoring.grids.geometry import Geometry
from lowering.errors import BadInput
from lowering.support import userfiles

_TABLE_FROM_IMAGE_SIZE = ("ovis2_5", "paddleocr_vl")
_WINDOW_FROM_TABLE = ("muse_glimmer", "muse_spark")
_POOLING = ("kimi_k25", *_WINDOW_FROM_TABLE)
# A file of these alone describes no model: it stands for the flags.
_PLAIN_SIZES = {"spatial_merge_size", "window_size", "patch_size", "spatial_patch_size", "num_position_embeddings"}


def geometry_of(
    config: str | os.PathLike[str] | None,
    merge: int | Sequence[int] | None = None,
    window: int | None = None,
    patch: int | None = None,
    side: int | None = None,
) -> Geometry:
    """The sizes that are given take the place of the config's."""
    merges = None if merge is None else (merge,) if isinstance(merge, int) else tuple(merge)
    given = Geometry(merge=merges or None, window=window, patch=patch, side=side)
    geometry = given if config is None else _read(find_file(Path(config)), given)
    if geometry.window and not geometry.patch:
        raise BadInput("a window size is in pixels, and so needs the patch size too")
    return geometry


def find_file(config: Path) -> Path:
    return config / "config.json" if os.path.isdir(config) else config


def _read(path: Path, given: Geometry) -> Geometry:
    tower = userfiles.read_table(path)
    model_types = [tower.get("model_type")]
    for key in ("thinker_config", "vision_config"):
        if isinstance(tower.get(key), dict):
            tower = tower[key]
            model_types.append(tower.get("model_type"))
    # The outermost comes first, since a model of a known family builds its own tower whatever that is called.
    families = [conventions.find_family(str(model_type)) for model_type in model_types if model_type]
    unknown = families[-1] if families else "" if tower.keys() <= _PLAIN_SIZES else "a config with no model_type"
    family = next((family for family in families if family in conventions.KNOWN), unknown)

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

    merge = size("spatial_merge_size", "merge_size", "merge_kernel_size")
    patch = size("patch_size", "spatial_patch_size")
    if merge is None and patch is None:
        raise BadInput(
            f"{path}: it describes no vision tower",
            hint="it has no spatial_merge_size or patch_size, nor a vision_config",
        )
    patch, window, side = given.patch or patch, size("window_size"), size("pos_emb_height")
    if (entries := size("num_position_embeddings")) and (side := isqrt(entries)) ** 2 != entries:
        raise BadInput(f"{userfiles.locate(path, 'num_position_embeddings')}: {entries} entries are not a square table")
    if family in _TABLE_FROM_IMAGE_SIZE and patch and (pixels := size("image_size")):
        side = pixels // patch
    side = given.side or side
    if family in _WINDOW_FROM_TABLE and side and patch:
        window = side * patch
    sizes: dict[str, Any] = {"window": given.window or window, "patch": patch, "side": side}
    merges = given.merge or ((merge,) if merge else None)
    return replace(given, **sizes, merge=merges, pool=merge if family in _POOLING else None).of_family(family)
