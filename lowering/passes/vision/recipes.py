"""Work out from a tower's sample inputs how it makes its grid tensors, and make them for another grid.

Towers differ in sizes and conventions that no archive states. So each possible geometry is tried on the
sample's grid, and only one that gives the sample's tensors is trusted with another grid.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import isqrt

import numpy as np
import torch

from lowering.authoring.grids import conventions, definitions
from lowering.authoring.grids.definitions import Array, Family, Tensors
from lowering.authoring.grids.geometry import MOST_PATCHES, Geometry, Grid, spell
from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir.graph import Value
from lowering.ir.program import Program

_BOTH = (False, True)
_CONVENTIONS = ("whole_clips", "time_axis", "bicubic", "align_corners", "zero_outside")
_MERGES = range(1, 9)
_PACKAGE = re.compile(r"transformers(?:\.models|_modules)\.([^.]+)\.")


def _segments(grid: Grid, geometry: Geometry) -> Tensors:
    made = definitions.segments(grid, geometry)
    lengths = np.diff(made["cu_seqlens"])
    return made | {"max_seqlen": lengths.max()} | {f"frame_lengths.{at}": size for at, size in enumerate(lengths)}


def _positions(grid: Grid, geometry: Geometry) -> Tensors:
    return {**definitions.positions(grid, geometry), "merge_sizes": np.array(geometry.merges(grid))}


def _windows(grid: Grid, geometry: Geometry) -> Tensors:
    made = definitions.windows(grid, geometry)
    return {**made, "max_window_seqlen": np.diff(made["cu_window_seqlens"]).max()}


_FAMILIES: dict[Family, tuple[str, ...]] = {
    _segments: ("cu_seqlens", "max_seqlen", "frame_lengths"),
    _positions: ("position_ids", "merge_sizes"),
    _windows: ("window_index", "cu_window_seqlens", "max_window_seqlen"),
    definitions.resampling: ("interp_indices", "interp_weights", "bilinear_indices", "bilinear_weights"),
    definitions.frames: ("frame_index",),
    definitions.pooling: ("temporal_merge_index", "pixel_shuffle_index"),
}
_DISTINCTIVE = (_segments, _positions, _windows, definitions.resampling)  # others can be all zeros or ones
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}
_SETTLED_BY: dict[Family, str] = {
    _positions: " or merge=",
    _windows: " or window= and patch=",
    definitions.resampling: " or side=",
}


def table_sides(program: Program) -> list[int]:
    """The sides that a square position table among the weights could have."""
    sides = set()
    for shape in {value.tensor.sizes for value in program.weight_inputs if value.is_tensor}:
        sides |= {isqrt(size) for size in shape[:-1] if isqrt(size) ** 2 == size}
        sides |= {a for a, b in zip(shape, shape[1:], strict=False) if a == b and len(shape) > 2}
    return sorted(sides - {0})


def find_family(program: Program) -> str:
    """The kind of tower, from the classes of the program's modules. Empty if they do not tell."""
    classes = {module.class_name for node in program.graph for module in node.modules}
    packages = {found[1] for name in classes if (found := _PACKAGE.match(name))}
    return " or ".join(sorted(packages & conventions.KNOWN.keys() or packages))


def _is_equal(array: Array | None, sample: torch.Tensor) -> bool:
    if array is None or array.shape != sample.shape or (array.dtype.kind == "f") != sample.is_floating_point():
        return False
    ours = torch.as_tensor(array).to(sample.dtype)
    if not ours.is_floating_point():
        return torch.equal(ours, sample)
    return torch.allclose(ours, sample, atol=2e-5, rtol=torch.finfo(sample.dtype).eps)


class Recipes:
    """`given` holds the sizes that the user stated. `grid` is that of the samples, or None if there are none."""

    def __init__(self, grid: Grid | None, given: Geometry, sides: list[int]) -> None:
        self._grid, self._given, self._sides = grid, given, sides

    def recognise(self, samples: Mapping[Value, torch.Tensor]) -> dict[Value, str]:
        """The role of each sample that equals a grid tensor of some geometry."""
        found: dict[Value, str] = {}
        for family, merge in product(_DISTINCTIVE, self._merges({})):
            if len(found) == len(samples):
                break
            for _, made in self._try_variants(family, merge):
                for value, sample in samples.items():
                    if role := next((role for role in made if made[role].ndim and _is_equal(made[role], sample)), None):
                        found.setdefault(value, role)
        return {value: role for value, role in found.items() if role != "merge_sizes"}

    def compute(self, grid: Grid, wanted: Mapping[str, torch.Tensor | None]) -> Tensors:
        """The tensors of these roles for `grid`. Each role comes with its sample."""
        families: dict[Family, dict[str, torch.Tensor | None]] = {}
        for role, sample in wanted.items():
            families.setdefault(_FAMILY_OF[role.partition(".")[0]], {})[role] = sample
        if self._grid is None:
            self._given.check_family()
            choices = {family: [self._given] for family in families}
        else:
            choices = self._explain(families, self._merges(wanted))
        made = (_compute_if_agreed(family, choices[family], grid, [*roles]) for family, roles in families.items())
        return {role: array for tensors in made for role, array in tensors.items()}

    def _explain(
        self, families: Mapping[Family, Mapping[str, torch.Tensor | None]], merges: list[tuple[int, ...]]
    ) -> dict[Family, list[Geometry]]:
        """For each family, the geometries that give its samples. One merge size must serve them all."""

        def fitting(family: Family, merge: tuple[int, ...]) -> list[Geometry]:
            samples = [(role, sample) for role, sample in families[family].items() if sample is not None]
            attempts = self._try_variants(family, merge)
            fits = [fit for fit, made in attempts if all(_is_equal(made.get(role), sample) for role, sample in samples)]
            return _prefer_known(fits, self._given)

        trials = [{family: fitting(family, merge) for family in families} for merge in merges]
        if whole := [trial for trial in trials if all(trial.values())]:
            return {family: [fit for trial in whole for fit in trial[family]] for family in families}
        best = max(trials, key=lambda trial: sum(map(bool, trial.values())), default={})
        names = ", ".join(role for family, roles in families.items() if not best.get(family) for role in roles)
        stated = "with the sizes given" if self._given != Geometry().of_family(self._given.family) else "with any sizes"
        raise CannotLower(
            f"cannot compute {names}",
            problems=[Problem(f"{stated}, the usual definition does not give the archive's sample for its grid")],
            hint="check the sizes, or supply the tensors with inputs=FILE.safetensors",
        )

    def _merges(self, samples: Mapping[str, torch.Tensor | None]) -> list[tuple[int, ...]]:
        if self._given.merge:
            return [self._given.merge]
        if (sizes := samples.get("merge_sizes")) is not None:
            return [tuple(sizes.flatten().tolist())]
        return [(merge,) for merge in _MERGES]

    def _try_variants(self, family: Family, merge: tuple[int, ...]) -> Iterator[tuple[Geometry, Tensors]]:
        for geometry in self._variants(family, replace(self._given, merge=merge)) if self._grid else ():
            try:
                yield geometry, family(self._grid or (), geometry)
            except BadInput:
                continue  # these sizes do not divide the sample's grid

    def _variants(self, family: Family, base: Geometry) -> list[Geometry]:
        assert self._grid is not None and base.merge
        if family is _segments:
            return [replace(base, whole_clips=flag) for flag in _BOTH]
        if family is _positions:
            return [replace(base, time_axis=flag) for flag in _BOTH]
        if family is _windows and not base.window:  # the last stands for all that are larger than the sample
            merge, longest = base.merge[0], max(size for image in self._grid for size in image[1:])
            windows = (*range(merge, longest + 1, merge), MOST_PATCHES - 1)
            return [replace(base, window=window, patch=1) for window in windows]
        if family is definitions.resampling:
            options = product([base.side] if base.side else self._sides, _BOTH, _BOTH, _BOTH)
            return [replace(base, side=a, bicubic=b, align_corners=c, zero_outside=d) for a, b, c, d in options]
        if family is definitions.pooling and not base.pool:
            return [replace(base, pool=pool) for pool in _MERGES]
        return [base]


def _prefer_known(fits: list[Geometry], given: Geometry) -> list[Geometry]:
    """Where a sample leaves a convention open, as a still image does for clips, a known family settles it."""
    stated = [fit for fit in fits if all(getattr(fit, name) == getattr(given, name) for name in _CONVENTIONS)]
    return stated if stated and given.family in conventions.KNOWN else fits


def _compute_if_agreed(family: Family, geometries: list[Geometry], grid: Grid, roles: list[str]) -> Tensors:
    """The tensors for a grid, provided that every geometry that is still possible gives the same."""
    outcomes: list[Tensors] = []
    refusals: list[BadInput] = []
    for geometry in geometries:
        try:
            outcomes.append(family(grid, geometry))
        except BadInput as error:
            refusals.append(error)
    if not outcomes:
        refusals[0].message = f"cannot compute {', '.join(roles)}: {refusals[0].message}"
        raise refusals[0]
    if missing := [role for role in roles if role not in outcomes[0]]:
        raise CannotLower(f"the grid {spell(grid)} has no {missing[0]}, which the program takes")
    first = {role: torch.as_tensor(outcomes[0][role]) for role in roles}
    if refusals or not all(_is_equal(other.get(role), first[role]) for other in outcomes[1:] for role in roles):
        sizes = _SETTLED_BY.get(family, "")
        raise CannotLower(
            f"cannot compute {', '.join(roles)} for the grid {spell(grid)}",
            problems=[Problem("the archive's sample fits several geometries, which differ on this grid")],
            hint=f"give config=FILE{sizes}, or supply the tensors with inputs=FILE.safetensors",
        )
    return {role: outcomes[0][role] for role in roles}
