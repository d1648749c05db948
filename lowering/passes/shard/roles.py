"""What each axis of the mesh is for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from lowering.analysis.sharding.mesh import Mesh
from lowering.errors import BadInput, suggestion

_BATCH_AXES = ("dp", "data", "batch")
_MODEL_AXES = ("tp", "model", "tensor")


class Roles(NamedTuple):
    """Axes by their positions."""

    batch: list[int]
    model: int | None  # which styles and the search split
    experts: int | None = None
    context: int | None = None
    pipeline: int | None = None


def assign(mesh: Mesh, given: Mapping[str, str]) -> Roles:
    """`given` has the name of an axis for some roles. Any other axis goes by its name."""
    taken: dict[str, str] = {}
    for role, name in given.items():
        if name.lower() not in mesh.names:
            hint = suggestion(name, mesh.names) or f"add it, as in mesh={name}2+{mesh}"
            raise BadInput(f"{role}={name}: the mesh {mesh} has no such axis", hint=hint)
        if (other := taken.setdefault(name.lower(), role)) != role:
            raise BadInput(f"the axis {name} cannot be for both {other} and {role}", hint="give each role an axis")
    free = [name for name in mesh.names if name not in taken]
    model = [name for name in free if name in _MODEL_AXES] or [name for name in free if name not in _BATCH_AXES]
    batch = [mesh.names.index(name) for name in free if name in _BATCH_AXES]
    named = {role: mesh.names.index(name) for name, role in taken.items()}
    return Roles(batch, mesh.names.index(model[-1]) if model else None, **named)
