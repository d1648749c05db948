"""Placements as users write them: for each dim, the mesh axes that split it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering.analysis.sharding.extents import product, quotient
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import REPLICATED, Placement, split_of
from lowering.errors import BadInput, suggestion
from lowering.ir.expressions import Dim

_NO_AXIS = ("", "-", "_", "*", "none", "null", "replicate", "replicated")  # TOML has no null


def axes_by_dim(entries: Sequence[Any], rank: int, mesh: Mesh) -> list[list[str]]:
    if len(entries) != rank:
        raise BadInput(f"the tensor has {rank} dims, but the placement has {len(entries)} entries")
    named: list[list[str]] = []
    for entry in entries:
        words = entry if isinstance(entry, list) else entry.split("+") if isinstance(entry, str) else [entry]
        named.append([])
        for word in words:
            name = "" if word is None else word.strip().lower() if isinstance(word, str) else repr(word)
            if name in mesh.names:
                if any(name in names for names in named):
                    raise BadInput(f"the axis {name} is named twice")
                named[-1].append(name)
            elif name not in _NO_AXIS:
                raise BadInput(f"the mesh {mesh} has no axis {name}", hint=suggestion(name, mesh.names))
    return named


def placements_of(entries: Sequence[Any], shape: Sequence[Dim], mesh: Mesh) -> dict[str, Placement]:
    """A placement for each axis. Of two axes on one dim, the first takes the longer runs."""
    placements: dict[str, Placement] = dict.fromkeys(mesh.names, REPLICATED)
    for dim, names in enumerate(axes_by_dim(entries, len(shape), mesh)):
        sizes = {name: mesh.axes[name] for name in names if mesh.axes[name] > 1}
        groups: Dim = 1
        for name, size in sizes.items():
            shard = split_of(shape, dim, size, groups)
            if shard is None or (len(sizes) > 1 and not quotient(shape[dim], product(sizes.values()))):
                ranks = product(sizes.values())
                raise BadInput(
                    f"dim {dim}, of size {shape[dim]}, cannot be split over the {ranks} ranks of {'+'.join(sizes)}",
                    hint="several axes can share only a dim that is known to be a multiple of their ranks"
                    if len(sizes) > 1
                    else "a split dim needs an entry for each rank, and a length that does not depend on data",
                )
            placements[name], groups = shard, product((groups, size))
    return placements
