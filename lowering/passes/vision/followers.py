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

_MERGED = (1, 4, 9, 16)  # patches to a row, before or after merging


@dataclass(eq=False)
class Tower:
    """One grid and the inputs that go with it. A whole model has one for images and one for videos."""

    name: str
    modality: str
    grid_input: Value | None
    sample_grid: Grid | None
    pixels: Value | None = None
    followers: dict[Value, str] = field(default_factory=dict)  # with its role, or "" if no definition is known


class Survey:
    """`assumed` is the grid of a program that takes grid tensors but not the grid itself."""

    def __init__(self, program: Program, assumed: Grid | None) -> None:
        self.labels = roles.labels(program)
        self.samples = samples.read(program)
        self.samples |= {it: it.type.value for it in program.user_inputs if isinstance(it.type, LiteralType)}
        self.sides = table_sides(program)
        self._has_text = any(value.is_tensor and roles.names_text(label) for value, label in self.labels.items())
        self.towers = [self._tower(value) for value in self._grid_inputs()]
        if not self.towers and assumed and self.named_followers():
            self.towers = [Tower("grid_thw", roles.IMAGE, None, assumed if program.samples.size else None)]
        for tower in self.towers:
            tower.pixels = self._pixels_of(tower)
        taken = {value for tower in self.towers for value in (tower.grid_input, tower.pixels)}
        self.others = [value for value in program.user_inputs if value not in taken]
        for tower in self.towers:
            self._follow(tower, [value for value in self.others if self.tower_of(value) is tower])
        self.others = [value for value in self.others if not any(value in it.followers for it in self.towers)]

    def tensor(self, value: Value) -> torch.Tensor | None:
        sample = self.samples.get(value)
        if isinstance(sample, int | float):
            return torch.tensor(sample)
        return tensors.to_tensor(sample) if isinstance(sample, Data) else None

    def named_followers(self) -> list[Value]:
        return [it for it, label in self.labels.items() if label.role and label.is_of_vision and it.is_tensor] or [
            it for it, label in self.labels.items() if label.role == "cu_seqlens" and not self._has_text
        ]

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
        unnamed = (it for it in shaped if not self.labels[it].role and not roles.names_data(self.labels[it]))
        rows = (it for it in unnamed if it.tensor.sizes[1:] == (3,))
        return [it for it in rows if (grid := self._grid(it)) and count_patches(grid) in sizes]

    def _grid(self, value: Value) -> Grid | None:
        try:
            return None if (sample := self.tensor(value)) is None else read_grid(sample)
        except BadInput:
            return None

    def _tower(self, value: Value) -> Tower:
        return Tower(value.name, self.labels[value].modality, value, self._grid(value))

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
            named = [it for it in named if count_patches(tower.sample_grid) in it.tensor.sizes[:2]][:1] or named
        if named or not possible:
            return named[0] if len(named) == 1 else None
        patches = count_patches(tower.sample_grid) if tower.sample_grid else None
        return next((value for value in possible if patches in value.tensor.sizes[:2]), possible[0])

    def _follow(self, tower: Tower, inputs: list[Value]) -> None:
        labels, found = self.labels, dict[Value, str]()
        inputs = [it for it in inputs if not roles.names_data(labels[it]) and not self._is_image(it)]
        for value in inputs:
            label = labels[value]
            if label.role and (label.is_of_vision or not self._has_text) and self._suits(tower, value):
                found[value] = label.role
            elif roles.is_grid(label) and isinstance(value.type, LiteralType):
                found[value] = ""  # the grid of a modality that this export leaves out
        unnamed = {
            it: sample for it in inputs if it not in found and it.is_tensor and (sample := self.tensor(it)) is not None
        }
        found |= Recipes(tower.sample_grid, Geometry(), self.sides).recognise(unnamed)
        found |= {value: "" for value in inputs if value not in found and self._is_derived(tower, value)}
        # The items of one tuple go together, unless it holds what does not follow from the grid.
        parents = {labels[value].path[:-1] for value in found if isinstance(labels[value].path[-1], int)}
        parents -= {label.path[:-1] for value, label in labels.items() if value not in inputs}
        tower.followers = {it: found.get(it, "") for it in inputs if it in found or labels[it].path[:-1] in parents}

    def _is_image(self, value: Value) -> bool:
        return roles.holds_pixels(value) and roles.names_pixels(self.labels[value])

    def _suits(self, tower: Tower, value: Value) -> bool:
        """A tower's own positions have a row for each patch; others belong to whatever follows it."""
        if self.labels[value].role != "position_ids" or not value.is_tensor or self.labels[value].is_of_vision:
            return True
        patches = (
            count_patches(tower.sample_grid) if tower.sample_grid else tower.pixels and tower.pixels.tensor.sizes[0]
        )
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
        patches = count_patches(tower.sample_grid) if tower.sample_grid else 0
        sizes = value.tensor.sizes[:2] if value.is_tensor else ()
        return any(size > 1 and size * merged == patches for size in sizes for merged in _MERGED)
