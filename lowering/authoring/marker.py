"""`lowering.shard_tensor`, and the op that stands for it in an exported program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowering.analysis.sharding.layouts import axes_by_dim
from lowering.analysis.sharding.mesh import Mesh
from lowering.errors import BadInput


def _copy(x: torch.Tensor, axes: Sequence[str], sizes: Sequence[int], placements: Sequence[str]) -> torch.Tensor:
    """PyTorch cannot functionalize a custom op that returns its operand, so this one returns a copy."""
    try:
        axes_by_dim(placements, x.dim(), Mesh.of(zip(axes, sizes, strict=True)))
    except BadInput as error:
        raise ValueError(f"shard_tensor: {error}") from None
    return x.clone()


_library = torch.library.Library("lowering", "FRAGMENT")
_library.define("shard_tensor(Tensor x, str[] axes, int[] sizes, str[] placements) -> Tensor")
_library.impl("shard_tensor", _copy, "CompositeExplicitAutograd")
torch.library.register_autograd("lowering::shard_tensor", lambda _, grad: (grad, None, None, None), lib=_library)


def shard_tensor(
    x: torch.Tensor, mesh: Mapping[str, int] | Any, placements: Sequence[str | Sequence[str] | None]
) -> torch.Tensor:
    """Return a tensor equal to `x`, marked for the `shard` pass.

    `mesh` gives each axis its size, as in `{"dp": 2, "tp": 2}`, or is a `DeviceMesh` with named dims.
    `placements` has an entry for each dim of `x`: the axis that splits it, a tuple of axes, or None.
    The tensor is replicated along the axes that no entry names.
    """
    if not isinstance(mesh, Mapping):
        if not getattr(mesh, "mesh_dim_names", None):
            raise TypeError(f'shard_tensor: the mesh must name its axes, as {{"tp": 2}} does, not be {mesh!r}')
        mesh = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    if not all(isinstance(name, str) and isinstance(size, int) for name, size in mesh.items()):
        raise TypeError(f'shard_tensor: the mesh must give each name a size, as {{"tp": 2}} does, not be {mesh!r}')
    if not isinstance(placements, tuple | list):
        raise TypeError(f'shard_tensor: give a list with an entry for each dim, as in [None, "tp"], not {placements!r}')
    groups = (entry if isinstance(entry, tuple | list) else [] if entry is None else [entry] for entry in placements)
    entries = ["+".join(map(str, axes)) for axes in groups]
    marked: torch.Tensor = torch.ops.lowering.shard_tensor(x, list(mesh), list(mesh.values()), entries)
    return marked
