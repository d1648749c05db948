"""Decide which inputs to bind, and to what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from lowering.authoring.grids import definitions
from lowering.authoring.grids.geometry import Geometry, Grid, count_patches, read_grid, rows_of, spell
from lowering.bridge import tensors
from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir import naming
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.program import Data, Program
from lowering.ir.samples import Leaf
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import ScalarType
from lowering.passes.vision import record, roles
from lowering.passes.vision.followers import PATCHES_PER_ROW, Survey, Tower
from lowering.passes.vision.recipes import Recipes, find_family
from lowering.rewrite.folding import binding
from lowering.rewrite.folding.dependence import data_dependent_nodes

_COUNTED = {"cu_seqlens": "segments", "cu_window_seqlens": "windows"}
_AGAIN = "export the tower for this grid, as lowering.export_tower does"


class Request(NamedTuple):
    grids: Mapping[str, Grid]  # by modality
    geometry: Geometry
    inputs: Path | None
    bind: Sequence[str]
    keep: Sequence[str]


@dataclass
class Plan:
    grids: dict[str, Grid] = field(default_factory=dict)  # by the name of the input
    leaves: dict[Value, Leaf] = field(default_factory=dict)
    origins: dict[Value, str] = field(default_factory=dict)  # where each leaf is from, for the report
    sizes: dict[str, int] = field(default_factory=dict)  # the symbols of the pixels' rows
    table_bytes: int = 0  # a table with a row for each patch may be as large as the pixels or an output
    warnings: list[str] = field(default_factory=list)


def make(program: Program, request: Request) -> Plan:
    return _Planner(program, request).make()


class _Planner:
    def __init__(self, program: Program, request: Request) -> None:
        self._program, self._request, self._plan = program, request, Plan()
        self._recorded = record.read(program)
        self._survey = Survey(program, next(iter({**request.grids, **self._recorded}.values()), None))
        self._added, self._kept = (naming.find_inputs(program, names) for names in (request.bind, request.keep))
        if both := [value.name for value in self._added if value in self._kept]:
            raise BadInput(f"{both[0]} is named by both bind and keep")
        self._supplied: dict[Value, Leaf] = {}
        if request.inputs:
            self._supplied, strays = binding.read_leaves(program, request.inputs)
            if not self._supplied and not self._recorded:
                raise BadInput(f"{request.inputs} holds {', '.join(strays) or 'nothing'}, and the program takes none")

    def make(self) -> Plan:
        plan, survey = self._plan, self._survey
        asked = self._assign_grids()
        for value in self._added:
            if not survey.towers:
                raise BadInput(f"there is no grid for {value.name} to follow from", hint=f"-p fold:bind={value.name}")
            if value is not survey.tower_of(value).grid_input:
                survey.tower_of(value).followers.setdefault(value, "")
        for tower in survey.towers:
            self._bind(tower, asked.get(tower))
        order = self._program.user_inputs
        plan.leaves = {value: plan.leaves[value] for value in order if value in plan.leaves and value not in self._kept}
        for value in order:
            if value in self._supplied and value not in plan.origins:
                plan.warnings.append(f"{value.name} is supplied, but stays an input unless bind= names it")
            elif value in survey.others and value not in plan.leaves and value not in self._kept and survey.towers:
                is_text = roles.names_text(survey.labels[value])
                if survey.has_row_per_patch(survey.tower_of(value), value) and not is_text:
                    plan.warnings.append(f"{value.name} stays an input; if it follows from the grid, bind= binds it")
        return plan

    def _assign_grids(self) -> dict[Tower, Grid]:
        """The tower that each grid option is for. With one tower, `grid` is for it whatever its modality."""
        towers, grids = self._survey.towers, self._request.grids
        for grid in grids.values() if self._recorded else ():
            if grid not in self._recorded.values():
                now = ", ".join(map(spell, self._recorded.values()))
                raise CannotLower(f"the program is already static for the grid {now}", hint="start from the original")
        if not towers:
            if not self._recorded:
                self._check_gridless()
            return {}
        asked = {}
        for modality, grid in grids.items():
            alike = [tower for tower in towers if tower.modality == modality or len(towers) == len(grids) == 1]
            if len(alike) != 1:
                names = ", ".join(tower.name for tower in towers)
                hint = "supply each by its name with inputs=FILE.safetensors"
                raise BadInput(f"the program has {len(alike)} {modality} grids among {names}, not one", hint=hint)
            asked[alike[0]] = grid
        return asked

    def _check_gridless(self) -> None:
        names = ", ".join(value.name for value in self._program.user_inputs) or "none"
        if self._survey.named_followers():
            raise CannotLower("the program takes grid tensors but no grid_thw", hint="say which grid with grid=")
        if self._request.grids or data_dependent_nodes(self._program.graph):
            hint = "-p fold:bind=NAME binds any input"
            raise CannotLower(f"the program takes no image grid, such as grid_thw: its inputs are {names}", hint=hint)
        self._plan.warnings.append("the program takes no image grid, such as grid_thw")

    def _bind(self, tower: Tower, asked: Grid | None) -> None:
        plan, samples = self._plan, self._survey.samples
        grid = self._grid_of(tower, asked)
        plan.grids[tower.name] = grid
        if self._request.geometry.merge:
            self._request.geometry.merges(grid)
        supplied = self._find_usable(tower)
        is_sampled = grid == tower.sample_grid and tower.grid_input is not None
        pending = [value for value in tower.followers if value not in supplied and value not in self._kept]
        for value in pending:
            if value in samples and (is_sampled or self._is_inert(tower, value, grid)):
                self._set(value, samples[value], "the sample")
        for value in supplied:
            self._set(value, self._supplied[value], self._request.inputs.name if self._request.inputs else "")
        if tower.grid_input is not None:
            value = tower.grid_input
            rows = torch.tensor(rows_of(grid, value.tensor.sizes[-1]))
            rows = rows[0] if value.tensor.rank == len(grid) == 1 else rows
            self._set(value, _make_leaf(rows, value), "the sample" if is_sampled else "the grid given")
        try:
            self._compute(tower, grid, [value for value in pending if value not in plan.leaves])
        except CannotLower:
            self._check_fit(tower, grid)  # no size or file would help a grid that does not fit, so say that first
            raise
        self._check_fit(tower, grid)

    def _grid_of(self, tower: Tower, asked: Grid | None) -> Grid:
        if tower.grid_input in self._supplied and isinstance(data := self._supplied[tower.grid_input], Data):
            in_file = read_grid(tensors.to_tensor(data))
            if asked and asked != in_file:
                raise BadInput(f"{self._request.inputs} is for the grid {spell(in_file)}, not {spell(asked)}")
            return in_file
        if grid := asked or tower.sample_grid:
            return grid
        raise BadInput(f"the archive has no valid sample of {tower.name}", hint="give the grid, as in grid=1x32x32")

    def _find_usable(self, tower: Tower) -> list[Value]:
        given = {value: role for value, role in tower.followers.items() if value in self._supplied}
        absent = {name for pair in definitions.PAIRS for name in pair} - set(tower.followers.values())
        usable = definitions.usable({*given.values(), *absent})
        for value in (value for value, role in given.items() if role not in usable):
            self._plan.warnings.append(f"the supplied {value.name} is not used, since the other of its pair is missing")
        return [value for value, role in given.items() if role in usable]

    def _is_inert(self, tower: Tower, value: Value, grid: Grid) -> bool:
        """Whether an input's sample serves for a grid that no input of the program confirms as the sample's."""
        if self._survey.samples[value] is None:
            return True
        is_unread = value.is_tensor and value.tensor.is_static and not value.is_used
        return not tower.followers[value] and (is_unread or grid == tower.sample_grid)

    def _compute(self, tower: Tower, grid: Grid, inputs: list[Value]) -> None:
        if not inputs:
            return
        if unknown := [value.name for value in inputs if not tower.followers[value]]:
            raise CannotLower(
                f"cannot compute {', '.join(unknown)} for the grid {spell(grid)}",
                problems=[Problem("it is none of the known grid tensors, and the archive has no sample for this grid")],
                hint="supply it with inputs=FILE.safetensors, or leave it an input with keep=",
            )
        geometry = self._request.geometry
        geometry = geometry.of_family(geometry.family or find_family(self._program))
        recipes = Recipes(tower.sample_grid, geometry, self._survey.sides)
        wanted = {tower.followers[value]: self._survey.tensor(value) for value in inputs}
        if len(wanted) < len(inputs):
            names, hint = ", ".join(value.name for value in inputs), "supply them with inputs=FILE.safetensors"
            raise CannotLower(f"cannot tell apart {names} by their samples", hint=hint)
        made = recipes.compute(grid, wanted)
        for value in inputs:
            self._set(value, _make_leaf(torch.as_tensor(made[tower.followers[value]]), value), "computed")
        if tower.sample_grid is None:
            warning = "the archive has no samples to check the computed tensors' definitions against"
            self._plan.warnings.append(warning if geometry.family else f"{warning}; they are those of a Qwen tower")

    def _set(self, value: Value, leaf: Leaf, origin: str) -> None:
        self._plan.leaves[value], self._plan.origins[value] = leaf, origin

    def _check_fit(self, tower: Tower, grid: Grid) -> None:
        plan = self._plan
        problems = self._fit_pixels(tower, grid)
        inputs = (tower.grid_input, *tower.followers)
        is_read = any(value is not None and value.is_used for value in inputs)
        if not is_read and tower.sample_grid not in (None, grid):
            why = f"it reads neither {tower.name} nor a grid tensor, so {spell(tower.sample_grid or ())} is built in"
            problems.append(Problem(why))
        leaves = {value: leaf for value, leaf in plan.leaves.items() if value in inputs}
        sizes = binding.sizes_of(leaves) | plan.sizes
        for value, leaf in leaves.items():
            if why := binding.misfit(value, leaf, sizes):
                noun = "images" if value is tower.grid_input else _COUNTED.get(tower.followers[value])
                if noun and isinstance(leaf, Data) and leaf.type.rank == value.tensor.rank > 0:
                    was, now = (tensor.sizes[0] - (noun != "images") for tensor in (value.tensor, leaf.type))
                    why += f": the program's count of {noun} is {was}, and the grid's {now}" if was != now else ""
                problems.append(Problem(why))
        if problems:
            raise CannotLower(f"the program cannot take the grid {spell(grid)}", problems=problems, hint=_AGAIN)

    def _fit_pixels(self, tower: Tower, grid: Grid) -> list[Problem]:
        if tower.pixels is None:
            return []
        pixels, patches = tower.pixels.tensor, count_patches(grid)
        known = tower.patches or patches
        layouts = [(dim, merged) for merged in PATCHES_PER_ROW for dim in range(pixels.rank - 1)]
        dim, merged = next(((dim, merged) for dim, merged in layouts if pixels.sizes[dim] * merged == known), (None, 1))
        if dim is None and pixels.rank > 3 and pixels.sizes[0] == 1 and pixels.numel % known == 0 and patches == known:
            return []  # whole images, which the tower cuts into patches itself
        dim = int(pixels.rank > 2 and pixels.shape[0] == 1) if dim is None else dim
        size, rows = pixels.shape[dim], patches // merged
        if isinstance(size, Sym):
            self._plan.sizes |= (sizes := bind_sizes([(ScalarType("int", size), [rows])]))
            fits = not sizes or size.evaluate(sizes) == rows
        else:
            fits = size == rows
        outputs = [value.tensor for value in self._program.graph.sink.operands if value.is_tensor and value.tensor.rank]
        alike = [pixels, *(output for output in outputs if size in output.shape[:2])]
        widest = max(tensor.nbytes for tensor in alike) // max(pixels.sizes[dim], 1)
        self._plan.table_bytes = max(self._plan.table_bytes, widest * rows)
        return [] if fits else [Problem(f"it has {patches:,} patches, but {tower.pixels.name} has {size} rows")]


def _make_leaf(content: torch.Tensor, value: Value) -> Leaf:
    if not value.is_tensor:
        return content.item()
    return tensors.to_data(content.to(tensors.to_torch(value.tensor.dtype)), value.tensor.device)
