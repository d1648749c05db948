"""The grids that a program was made static for, as it records them."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.authoring.grids.geometry import Grid, read_grid
from lowering.errors import BadInput
from lowering.ir.program import Program

_KEY = "vision"


def as_json(grids: Mapping[str, Grid]) -> dict[str, list[list[int]]]:
    return {name: [list(image) for image in grid] for name, grid in grids.items()}


def write(program: Program, grids: Mapping[str, Grid]) -> None:
    if grids:
        program.annotate(_KEY, {"grids": as_json({**read(program), **grids})})


def read(program: Program) -> dict[str, Grid]:
    """By the name of the input that each grid was."""
    try:
        match program.annotations.get(_KEY, {"grids": {}}):
            case {"grids": dict(grids)}:
                return {name: read_grid(rows) for name, rows in grids.items()}
    except BadInput:
        pass
    raise BadInput(f"{program.label}: its record of the image grid is damaged")
