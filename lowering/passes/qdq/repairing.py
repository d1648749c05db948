"""Mend what the findings name, so that an integer back end takes the model."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lowering.analysis import liveness
from lowering.analysis.groups import Groups
from lowering.bridge import tensors
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Argument, Node, Value
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.passes.qdq import converting, findings, flow, listing, ops
from lowering.passes.qdq.analysis import Analysis
from lowering.passes.qdq.sites import Grid, Site, Sites, cover
from lowering.rewrite.editor import Editor
from lowering.rewrite.quantizing import round_trip
from lowering.support.sections import plural

_FATAL = ("bad_scale", "bad_range", "zero_point_out_of_range")
# Rounding to a grid of n steps adds a relative error of about this over n, if a tensor's norm is an eighth of its span.
_NOISE = 8 / math.sqrt(12)
_MARGIN = 3


class Repair(NamedTuple):
    module: str
    tensor: str
    change: str
    steps: float = 0  # how far an element may move, in its old steps
    noise: float = 0  # the relative error that it is expected to add


def bound_error(repairs: list[Repair]) -> float:
    return _MARGIN * math.hypot(*(repair.noise for repair in repairs))


class Repairer:
    def __init__(self, program: Program, selected: Callable[[Node], bool]) -> None:
        self._program, self._selected = program, selected
        self.repairs: list[Repair] = []

    def run(self, *, may_requantize: bool) -> list[Problem]:
        """Return the findings that are left."""
        program = self._program
        dead, idle = set(liveness.dead_nodes(program)), set(liveness.unused_weights(program))
        with Editor(program) as editor:
            editor.may_go = lambda node: node not in dead
            for node in [node for node in program.graph.walk() if ops.is_fake_quantize(node) and self._selected(node)]:
                module, name = listing.module_of(node), node.operands[0].name
                if converting.convert(editor, node):
                    self.repairs.append(Repair(module, name, "fake quantization became Q and DQ"))
            self._mend_empty_channels()
            self._mend_numbers()
            if may_requantize:
                self._requantize_before_joins(editor)
                self._requantize_after_moves(editor)
            self._share()
            editor.forget_memory()
            self._drop_repeats(editor)
        program.remove_weights(value for value in liveness.unused_weights(program) if value not in idle)
        left = [finding for finding in findings.find(Analysis(program)) if self._selected(finding.node)]
        if fatal := [Problem(finding.text, finding.node.site) for finding in left if finding.kind in _FATAL]:
            hint = "the right numbers cannot be told from the file: calibrate the model again"
            raise CannotLower(f"cannot repair {plural(len(fatal), 'finding')}", problems=fatal, hint=hint)
        return [Problem(finding.text, finding.node.site) for finding in left]

    def _find_sites(self) -> Sites:
        return Sites(Analysis(self._program))

    def _is_chosen(self, site: Site) -> bool:
        readers = [user for node in site.codes.uses for user in node.result.uses if user.module]
        return all(map(self._selected, readers or site.nodes))

    def _note(self, site: Site, change: str, steps: float = 0, noise: float = 0) -> None:
        first = site.nodes[0]
        self.repairs.append(Repair(listing.module_of(first), first.arg(0).name, change, steps, noise))

    def _mend_empty_channels(self) -> None:
        """A zero scale makes stored codes zeros. So does any other scale, once the codes are their zero points."""
        program = self._program
        for node, params in Analysis(program).calls.items():
            codes, held = node.arg(0), [part.value for part in params.held]
            is_own = all(program.weight_of(value) and list(value.uses) == [node] for value in (codes, *held[:1]))
            if node.op not in families.DEQUANTIZE or params.axis is None or not is_own or not self._selected(node):
                continue
            if not all((weight := program.weight_of(value)) and weight.data for value in (codes, *held)):
                continue
            scales, *zeros = (tensors.to_tensor(program.data_of(value)) for value in held)
            if (is_empty := scales == 0).any():
                shape = [-1 if axis == params.axis else 1 for axis in range(codes.tensor.rank)]
                old = tensors.to_tensor(program.data_of(codes))
                centres = (zeros[0] if zeros else torch.zeros_like(scales)).to(old.dtype).reshape(shape)
                self._store(codes, torch.empty_like(old).copy_(torch.where(is_empty.reshape(shape), centres, old)))
                self._store(held[0], scales.masked_fill(is_empty, float(scales.max()) or 1.0))
                change = f"{plural(int(is_empty.sum()), 'zero scale')} became positive, over codes for zero"
                self.repairs.append(Repair(listing.module_of(node), codes.name, change))

    def _store(self, weight: Value, contents: torch.Tensor) -> None:
        self._program.set_weight(weight, tensors.to_data(contents, weight.tensor.device))

    def _mend_numbers(self) -> None:
        for site in filter(self._is_chosen, self._find_sites().by_codes.values()):
            grid = site.grid
            least, most = map(int, ops.RANGES[grid.dtype])
            low, high = max(grid.quant_min, least), min(grid.quant_max, most)
            if low >= high:
                continue
            if grid.scale == 0 and site.codes.producer is None:
                self._set_grid(site, Grid(1.0, min(max(0, low), high), low, high, grid.dtype))
                self._note(site, "its zero scale became 1, over codes for zero")
            elif 0 < grid.scale < math.inf and (low, high) == grid[2:4] and not low <= grid.zero_point <= high:
                self._regrid(site, cover([grid]), "to hold zero")

    def _requantize_before_joins(self, editor: Editor) -> None:
        """Rounding commutes with moving, so a join's inputs can be given the parameters of its output."""
        sites = self._find_sites()
        for node in filter(flow.is_join, filter(self._selected, list(self._program.graph.walk()))):
            targets = sites.targets(node.result)
            if len(targets) != len(node.result.uses) or len({site.grid for site in targets}) != 1:
                continue
            for value in dict.fromkeys(flow.carried_by(node)):
                if (origins := sites.origins(value)) and any(site.grid != targets[0].grid for site in origins):
                    _add_pair(editor, value, targets[0].grid, node)
                    self._note(origins[0], f"is requantized to {targets[0].grid} before {node.site.op}")

    def _requantize_after_moves(self, editor: Editor) -> None:
        """A moved value is still on the grid that it came from, so a pair with that grid changes nothing."""
        sites = self._find_sites()
        for site in filter(self._is_chosen, sites.by_codes.values()):
            if (node := site.codes.producer) and _is_moved(value := node.arg(0)):
                grids = {origin.grid for origin in sites.origins(value)}
                if len(grids) == 1 and (grid := grids.pop()) != site.grid:
                    self._note(site, f"keeps {grid} as it moves, and is then requantized to {site.grid}")
                    _add_pair(editor, value, grid, node)

    def _share(self) -> None:
        sites, groups = self._find_sites(), Groups[Site]()
        for node in self._program.graph.walk():
            for value in filter(_is_moved, node.results):
                if origins := sites.origins(value):
                    for site in (*origins, *sites.targets(value)):
                        groups.join(origins[0], site)
        for group in groups.split(sites.by_codes.values()):
            grids = {site.grid for site in group}
            are_sound = len({grid[2:] for grid in grids}) == 1 and all(0 < grid.scale < math.inf for grid in grids)
            if len(grids) > 1 and are_sound and all(map(self._is_chosen, group)):
                shared = cover(site.grid for site in group)
                for site in (site for site in group if site.grid != shared):
                    self._regrid(site, shared, "to share it")

    def _regrid(self, site: Site, grid: Grid, why: str) -> None:
        old = site.grid
        coarser = grid.scale / old.scale
        noise = _NOISE * coarser / (old.quant_max - old.quant_min)
        self._note(site, f"scale {old} became {grid}, {why}", (coarser + bool(site.codes.producer)) / 2, noise)
        self._set_grid(site, grid)

    def _set_grid(self, site: Site, grid: Grid) -> None:
        if site.codes.producer is None:
            old = tensors.to_tensor(self._program.data_of(site.codes))
            steps = (old.double() - site.grid.zero_point) * site.grid.scale / grid.scale
            codes = (steps.round() + grid.zero_point).clamp(grid.quant_min, grid.quant_max)
            self._store(site.codes, torch.empty_like(old).copy_(codes))
        for node in site.nodes:
            options = [argument for argument in node.arguments if argument.name == "out_dtype"]
            dialect = node.target.removesuffix(node.op)
            node.retarget(f"{node.packet}.default", [*_spell(node.arg(0), grid), *options])
            node.target = dialect + node.op
        site.grid = grid

    def _drop_repeats(self, editor: Editor) -> None:
        """From the end, so that each operand is still the one whose origin is known."""
        sites = self._find_sites()
        for site in filter(self._is_chosen, reversed(sites.by_codes.values())):
            if not (node := site.codes.producer) or _is_moved(value := node.arg(0)):
                continue
            earlier, readers = sites.origins(value), list(site.codes.uses)
            is_alike = all(reader.result.tensor.dtype is value.tensor.dtype for reader in readers)
            if [origin.grid for origin in earlier] == [site.grid] and is_alike:
                self._note(site, "a pair that repeats the one before it went")
                for reader in readers:
                    editor.replace(reader, value, heir=None)


def _is_moved(value: Value) -> bool:
    return value.producer is not None and bool(flow.chosen_from(value.producer))


def _spell(value: Value, grid: Grid) -> list[Argument]:
    return [Argument("input", value), *map(Argument, grid._fields, grid)]


def _add_pair(editor: Editor, value: Value, grid: Grid, reader: Node) -> None:
    rounded = editor.call(round_trip, value, *grid, before=reader)
    editor.note_strides(rounded, value.tensor)
    reader.replace_operand(value, rounded)
