"""The grid tensors, from their definitions. Each function gives the tensors that belong together, by name.

A tower's rows are its patches: image by image, frame by frame, and within a frame by merge blocks in raster
order, with the patches of each block in raster order too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowering.authoring.grids.geometry import Geometry, Grid
from lowering.errors import BadInput

Array = np.ndarray[Any, Any]
Tensors = dict[str, Array]
Family = Callable[[Grid, Geometry], Tensors]

PAIRS = (
    ("window_index", "cu_window_seqlens"),
    ("interp_indices", "interp_weights"),
    ("bilinear_indices", "bilinear_weights"),
)
_KEYS_SLOPE = -0.75  # of the cubic convolution kernel, as in `torch.nn.functional.interpolate`


class _Patches(NamedTuple):
    """For each row of the tower: where its patch lies, and the sizes of its image."""

    image: Array
    frame: Array
    row: Array
    column: Array
    frames: Array
    height: Array
    width: Array


def _starts(lengths: Array) -> Array:
    return np.asarray(np.cumsum(lengths) - lengths)


def _boundaries(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _patches(sizes: Any, merges: Any = 1) -> _Patches:
    sizes = np.array(sizes, dtype=np.int64)
    counts = sizes.prod(axis=1)
    image = np.repeat(np.arange(len(sizes)), counts)
    frames, height, width = sizes[image].T
    merge = np.broadcast_to(merges, len(sizes))[image]
    frame, place = np.divmod(np.arange(len(image)) - _starts(counts)[image], height * width)
    block, inner = np.divmod(place, merge * merge)
    block_row, block_column = np.divmod(block, width // merge)
    row, column = block_row * merge + inner // merge, block_column * merge + inner % merge
    return _Patches(image, frame, row, column, frames, height, width)


def segments(grid: Grid, geometry: Geometry) -> Tensors:
    frames, height, width = np.array(grid, dtype=np.int64).T
    lengths = frames * height * width if geometry.whole_clips else np.repeat(height * width, frames)
    return {"cu_seqlens": _boundaries(lengths)}


def positions(grid: Grid, geometry: Geometry) -> Tensors:
    at = _patches(grid, geometry.merges(grid))
    axes = [at.frame, at.row, at.column] if geometry.time_axis else [at.row, at.column]
    return {"position_ids": np.stack(axes, axis=1)}


def windows(grid: Grid, geometry: Geometry) -> Tensors:
    """The merge blocks in the order of their windows. Windows at the edges are smaller, and none is empty."""
    merges = np.array(geometry.merges(grid))
    if not (geometry.window and geometry.patch):
        raise BadInput("the window and patch sizes are not known")
    spans = geometry.window // merges // geometry.patch
    if not spans.all():
        block = int(merges.max()) * geometry.patch
        raise BadInput(f"a window of {geometry.window} pixels is smaller than one merge block, of {block}")
    blocks = np.array(grid) // np.stack([np.ones_like(merges), merges, merges], axis=1)
    at = _patches(blocks)
    down, across = -(-blocks[:, 1:].T // spans)
    first, span = _starts(blocks[:, 0] * down * across)[at.image], spans[at.image]
    window = first + (at.frame * down[at.image] + at.row // span) * across[at.image] + at.column // span
    lengths = np.bincount(window, weights=merges[at.image] ** 2)
    return {"window_index": np.argsort(window, kind="stable"), "cu_window_seqlens": _boundaries(lengths)}


def resampling(grid: Grid, geometry: Geometry) -> Tensors:
    """For each patch, the entries of the flattened position table that it reads, and their weights."""
    if not geometry.side:
        raise BadInput("the side of the position table is not known")
    sizes = np.array(grid)[:, [0, 2, 1]] if geometry.transposed else grid
    at = _patches(sizes, geometry.merges(grid))
    rows, row_weights = _taps(at.row, at.height, geometry.side, geometry)
    columns, column_weights = _taps(at.column, at.width, geometry.side, geometry)
    indices = (rows[:, :, None] * geometry.side + columns[:, None]).reshape(len(rows), -1)
    weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(len(rows), -1)
    by_tap = {} if geometry.bicubic else {"bilinear_indices": indices.T.copy(), "bilinear_weights": weights.T.copy()}
    return {"interp_indices": indices, "interp_weights": weights, **by_tap}


def _taps(place: Array, length: Array, side: int, geometry: Geometry) -> tuple[Array, Array]:
    """Along one axis. In float32, since that is how a tower's own code places a patch on the table."""
    place, length = place.astype(np.float32), length.astype(np.float32)
    if geometry.align_corners:
        source = place * (side - 1) / np.maximum(length - 1, 1)
    else:
        source = (place + 0.5) * side / length - 0.5
    steps = np.arange(-1, 3) if geometry.bicubic else np.arange(2)
    below = np.floor(source)
    distance = np.abs((source - below)[:, None] - steps.astype(np.float32))
    weights = _cubic(distance) if geometry.bicubic else 1 - distance
    taps = below.astype(np.int64)[:, None] + steps
    inside = np.clip(taps, 0, side - 1)
    return inside, weights * (inside == taps) if geometry.zero_outside else weights


def _cubic(distance: Array) -> Array:
    x, a = distance.astype(np.float64), _KEYS_SLOPE
    return np.where(x <= 1, (x - 1) * ((a + 2) * x * x - x - 1), a * (x - 1) * (x - 2) ** 2).astype(np.float32)


def frames(grid: Grid, geometry: Geometry) -> Tensors:
    """Rows of a table of times: 0 for a still image, and from 1 on for the frames of a clip."""
    at = _patches(grid)
    return {"frame_index": at.frame + (at.frames > 1)}


def pooling(grid: Grid, geometry: Geometry) -> Tensors:
    """For a tower whose patches stay in raster order, and that gathers them into blocks at its end."""
    if not (pool := geometry.pool):
        raise BadInput("the size of the blocks that the tower merges is not known", hint="give config=FILE")
    at, ordered = _patches(grid), _patches(grid, replace(geometry, merge=(pool,)).merges(grid))
    count, height, width = np.array(grid, dtype=np.int64).T
    areas = height * width
    block = at.row // pool * (at.width // pool) + at.column // pool
    place = (block * pool + at.row % pool) * pool + at.column % pool
    frame_start = _starts(count * areas)[at.image] + at.frame * areas[at.image]
    return {
        "pixel_shuffle_index": frame_start + ordered.row * at.width + ordered.column,
        "temporal_merge_index.0": _starts(areas)[at.image] + place,
        "temporal_merge_index.1": 1 / at.frames.astype(np.float32),
        "temporal_merge_index.2": np.array(areas.sum() // pool**2),
    }


def standard(grid: Grid, geometry: Geometry) -> Tensors:
    """The tensors that the geometry has sizes for."""
    geometry.check_family()
    families = [segments, positions, *([windows] if geometry.window else []), *([resampling] if geometry.side else [])]
    return {name: array for family in families for name, array in family(grid, geometry).items()}


def usable(supplied: Collection[str]) -> list[str]:
    """Of the names of tensors that a caller supplies, those that are used: half a pair is not."""
    halves = {name for pair in PAIRS for name in pair if not all(half in supplied for half in pair)}
    return [name for name in supplied if name not in halves]
