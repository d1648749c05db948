"""A grid of patches, and the sizes and conventions of the tower that reads it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lowering.authoring.grids import conventions
from lowering.errors import BadInput

MOST_PATCHES = 1 << 24
USUAL_MERGE = 2
_ENTRY = re.compile(r"(?:([0-9]{1,9})x)?([0-9]{1,9})x([0-9]{1,9})")
_HOW = "write FRAMESxHEIGHTxWIDTH in patches, and join images with +, as in 1x6x10+2x4x4"


class Image(NamedTuple):
    """An image or a clip, in patches."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"


Grid = tuple[Image, ...]


def read_grid(given: Any) -> Grid:
    """A grid from text, or from a tensor or list with a row of frames (optional), height and width for each image."""
    if isinstance(given, str):
        entries = [_ENTRY.fullmatch(re.sub("[X×]", "x", entry.strip())) for entry in given.split("+")]
        if not all(entries):
            raise BadInput(f"{given!r} is not a grid", hint=_HOW)
        given = [[int(number) for number in entry.groups("1")] for entry in entries if entry]
    rows = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(rows, list | tuple) and rows and type(rows[0]) is int:
        rows = [rows]
    if not isinstance(rows, list | tuple) or not rows or not all(map(_is_row, rows)):
        raise BadInput("a grid has a row of three whole numbers for each image: frames, height and width", hint=_HOW)
    grid = tuple(Image(*(1, *row)[-3:]) for row in rows)
    if any(min(image) < 1 for image in grid):
        raise BadInput(f"the grid {spell(grid)} has a size below 1")
    if count_patches(grid) > MOST_PATCHES:
        raise BadInput(f"the grid {spell(grid)} has over {MOST_PATCHES:,} patches", hint=_HOW)
    return grid


def _is_row(row: Any) -> bool:
    return isinstance(row, list | tuple) and len(row) in (2, 3) and all(type(number) is int for number in row)


def rows_of(grid: Grid, columns: int) -> list[list[int]]:
    """As a tower takes it: some take heights and widths alone."""
    if columns == 2 and any(image.frames > 1 for image in grid):
        raise BadInput(f"the grid {spell(grid)} has a clip, and the tower takes only heights and widths")
    return [list(image[-columns:]) for image in grid]


def spell(grid: Grid) -> str:
    return "+".join(map(str, grid))


def count_patches(grid: Grid) -> int:
    return sum(frames * height * width for frames, height, width in grid)


@dataclass(frozen=True)
class Geometry:
    """The defaults are the conventions of the Qwen towers."""

    merge: tuple[int, ...] | None = None  # the side of a merge block in patches: one, or one for each image
    window: int | None = None  # the side of an attention window, in pixels
    patch: int | None = None  # the side of a patch, in pixels
    side: int | None = None  # of the square table of position embeddings
    bicubic: bool = False
    align_corners: bool = True
    zero_outside: bool = False  # a tap beyond the table weighs nothing, where otherwise it reads the border
    transposed: bool = False  # the table is read as if heights and widths had changed places
    whole_clips: bool = False  # attention spans all frames of a clip
    time_axis: bool = False  # positions start with the frame
    pool: int | None = None  # the side of the blocks that a tower with patches in raster order merges at its end
    family: str = ""  # the kind of tower, where something tells it

    def __post_init__(self) -> None:
        sizes = [("merge", size) for size in self.merge or ()]
        for name, size in (*sizes, *((name, getattr(self, name)) for name in ("window", "patch", "side", "pool"))):
            if size is not None and (type(size) is not int or not 0 < size < 1 << 24):
                raise BadInput(f"the {name} size must be a whole number from 1 up, not {size!r}")

    def of_family(self, family: str) -> Geometry:
        """With the conventions of that kind of tower, if they are known."""
        return replace(self, family=family, **conventions.KNOWN.get(family, {}))

    def check_family(self) -> None:
        """For tensors that no sample confirms: the conventions of one tower are no guess at another's."""
        if self.family and self.family not in conventions.KNOWN:
            raise BadInput(
                f"the conventions of the tower of {self.family} are not known",
                hint="take the grid tensors from the model's own code, or export it with lowering.export_tower; "
                "sizes without a config give the tensors of a Qwen tower",
            )

    def merges(self, grid: Grid) -> tuple[int, ...]:
        """The merge size of each image, which must divide it."""
        if not self.merge:
            raise BadInput("the merge size is not known")
        if len(self.merge) not in (1, len(grid)):
            raise BadInput(f"there are {len(self.merge)} merge sizes for the {len(grid)} images of {spell(grid)}")
        merges = self.merge * (len(grid) // len(self.merge))
        for image, merge in zip(grid, merges, strict=True):
            if image.height % merge or image.width % merge:
                raise BadInput(
                    f"the grid {image} does not divide by the merge size {merge}",
                    hint=f"its height and width count patches, and must be multiples of {merge}",
                )
        return merges
