"""Find a program's grids, their pixels, and the inputs that follow from them."""

from __future__ import annotations

from dataclasses import dataclass, field
from os.path import commonprefix

import torch

from lowering.authoring.grids.geometry import Geometry, Grid, count_patches, read_grid
from lowering.bridge import tensors
from lowering.errors import BadInput
from lowering.ir import samples
from lowering.ir.graph import Value
from lowering.ir.program import Data, Program
from lowering.ir.types import FLOATING, LiteralType
from lowering.passes.vision import roles
from lowering.passes.vision.recipes import Recipes, table_sides

PATCHES_PER_ROW = (1, 4, 9, 16)  # before or after merging


@dataclass(eq=False)
class Tower:
    """One grid and the inputs that go with it. A whole model has one for images and one for videos."""

    name: str
    modality: str
    grid_input: Value | None
    sample_grid: Grid | None
    pixels: Value | None = None
    followers: dict[Value, str] = field(default_factory=dict)  # with its role, or "" if no definition is known

    @property
    def patches(self) -> int | None:
        """How many the sample has."""
        return count_patches(self.sample_grid) if self.sample_grid else None


class Survey:
    """`assumed` is the grid of a program that takes grid tensors but not the grid itself."""

    def __init__(self, program: Program, assumed: Grid | None) -> None:
        self.labels = roles.labels(program)
        self.samples = samples.read(program)
        self.samples |= {arg: arg.type.value for arg in program.user_inputs if isinstance(arg.type, LiteralType)}
        self.sides = table_sides(program)
        self._has_text = any(value.is_tensor and roles.names_text(label) for value, label in self.labels.items())
        grids = self._grid_inputs()
        self.towers = [Tower(value.name, self.labels[value].modality, value, self._read_grid(value)) for value in grids]
        if not self.towers and assumed and self.named_followers():
            self.towers = [Tower("grid_thw", roles.IMAGE, None, assumed if program.samples.size else None)]
        for tower in self.towers:
            tower.pixels = self._pixels_of(tower)
        taken = {value for tower in self.towers for value in (tower.grid_input, tower.pixels)}
        self.others = [value for value in program.user_inputs if value not in taken]
        for tower in self.towers:
            self._find_followers(tower, [value for value in self.others if self.tower_of(value) is tower])
        self.others = [value for value in self.others if not any(value in tower.followers for tower in self.towers)]

    def tensor(self, value: Value) -> torch.Tensor | None:
        sample = self.samples.get(value)
        if isinstance(sample, int | float):
            return torch.tensor(sample)
        return tensors.to_tensor(sample) if isinstance(sample, Data) else None

    def named_followers(self) -> list[Value]:
        labels = self.labels.items()
        named = [value for value, label in labels if label.role and label.is_of_vision and value.is_tensor]
        return named or [value for value, label in labels if label.role == "cu_seqlens" and not self._has_text]

    def tower_of(self, value: Value) -> Tower:
        """The tower of the input's modality, and of those the one that it is nested with."""
        label = self.labels[value]

        def nearness(tower: Tower) -> tuple[bool, int]:
            path = self.labels[tower.grid_input].path if tower.grid_input else ()
            return tower.modality == label.modality, len(commonprefix([[*map(str, path)], [*map(str, label.path)]]))

        return max(self.towers, key=nearness)

    def _grid_inputs(self) -> list[Value]:
        shaped = [
            value
            for value in self.labels
            if value.is_tensor and value.tensor.dtype in roles.INDICES
            if value.tensor.rank in (1, 2) and value.tensor.sizes[-1] in (2, 3)
        ]
        if named := [value for value in shaped if roles.is_grid(self.labels[value])]:
            return [value for value in named if value.tensor.sizes[-1] == 3] or named
        sizes = {size for value in self.labels if roles.holds_pixels(value) for size in value.tensor.sizes[:2]}
        roleless = (value for value in shaped if not self.labels[value].role)
        unnamed = (value for value in roleless if not roles.names_data(self.labels[value]))
        rows = (value for value in unnamed if value.tensor.sizes[1:] == (3,))
        return [value for value in rows if (grid := self._read_grid(value)) and count_patches(grid) in sizes]

    def _read_grid(self, value: Value) -> Grid | None:
        try:
            return None if (sample := self.tensor(value)) is None else read_grid(sample)
        except BadInput:
            return None

    def _pixels_of(self, tower: Tower) -> Value | None:
        """None where several inputs could be, as when each image is passed on its own."""
        possible = [
            value
            for value, label in self.labels.items()
            if roles.holds_pixels(value) and self.tower_of(value) is tower
            if not (label.role or roles.names_data(label) or roles.names_table(label))
        ]
        named = [value for value in possible if roles.names_pixels(self.labels[value])]
        if len(named) > 1 and tower.sample_grid:
            named = [value for value in named if tower.patches in value.tensor.sizes[:2]][:1] or named
        if named or not possible:
            return named[0] if len(named) == 1 else None
        return next((value for value in possible if tower.patches in value.tensor.sizes[:2]), possible[0])

    def _find_followers(self, tower: Tower, inputs: list[Value]) -> None:
        labels, found = self.labels, dict[Value, str]()
        inputs = [value for value in inputs if not roles.names_data(labels[value]) and not self._is_image(value)]
        for value in inputs:
            label = labels[value]
            if label.role and (label.is_of_vision or not self._has_text) and self._suits(tower, value):
                found[value] = label.role
            elif roles.is_grid(label) and isinstance(value.type, LiteralType):
                found[value] = ""  # the grid of a modality that this export leaves out
        sampled = {value: self.tensor(value) for value in inputs if value not in found and value.is_tensor}
        unnamed = {value: sample for value, sample in sampled.items() if sample is not None}
        found |= Recipes(tower.sample_grid, Geometry(), self.sides).recognise(unnamed)
        found |= {value: "" for value in inputs if value not in found and self._is_derived(tower, value)}
        # The items of one tuple go together, unless it holds what does not follow from the grid.
        parents = {labels[value].path[:-1] for value in found if isinstance(labels[value].path[-1], int)}
        parents -= {label.path[:-1] for value, label in labels.items() if value not in inputs}
        following = (value for value in inputs if value in found or labels[value].path[:-1] in parents)
        tower.followers = {value: found.get(value, "") for value in following}

    def _is_image(self, value: Value) -> bool:
        return roles.holds_pixels(value) and roles.names_pixels(self.labels[value])

    def _suits(self, tower: Tower, value: Value) -> bool:
        """A tower's own positions have a row for each patch; others belong to whatever follows it."""
        if self.labels[value].role != "position_ids" or not value.is_tensor or self.labels[value].is_of_vision:
            return True
        patches = tower.patches or (tower.pixels and tower.pixels.tensor.sizes[0])
        return value.tensor.sizes[:1] == (patches,)

    def _is_derived(self, tower: Tower, value: Value) -> bool:
        """For an input that is a model's own invention: sizes, or indices or positions of the grid's extent."""
        label = self.labels[value]
        if label.role or (self._has_text and not label.is_of_vision):
            return False
        if not value.is_tensor:
            return type(self.samples.get(value)) is int and roles.names_index(label)
        if value.tensor.dtype in FLOATING:
            return roles.names_table(label) and self.has_row_per_patch(tower, value)
        if value.tensor.dtype not in roles.INDICES:
            return False
        return roles.names_index(label) or self.has_row_per_patch(tower, value)

    def has_row_per_patch(self, tower: Tower, value: Value) -> bool:
        sizes = value.tensor.sizes[:2] if value.is_tensor else ()
        return any(size > 1 and size * merged == tower.patches for size in sizes for merged in PATCHES_PER_ROW)
