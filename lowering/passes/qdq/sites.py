"""The tensors of codes that have one fixed scale, and the moves that join them. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.types import DType
from lowering.passes.qdq import flow, stored
from lowering.passes.qdq.analysis import Analysis


class Grid(NamedTuple):
    """In the order of the arguments of a per-tensor op."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: DType

    @property
    def span(self) -> tuple[float, float]:
        return (self.quant_min - self.zero_point) * self.scale, (self.quant_max - self.zero_point) * self.scale

    def __str__(self) -> str:
        return f"{self.scale:.4g}" + (f" at {self.zero_point}" if self.zero_point else "")


def cover(grids: Iterable[Grid]) -> Grid:
    """The finest grid that clips nothing of any, and holds zero. They have the same codes."""
    grids = list(grids)
    least, most = min(0, *(grid.span[0] for grid in grids)), max(0, *(grid.span[1] for grid in grids))
    low, high = grids[0].quant_min, grids[0].quant_max

    def at(zero: int) -> Grid:
        sides = (-least, zero - low), (most, high - zero)
        scale = max(0 if not reach else reach / steps if steps else float("inf") for reach, steps in sides)
        return grids[0]._replace(scale=scale, zero_point=zero)

    whole = [grid for grid in grids if grid.span == (least, most)]
    middle = low + int(-least / (most - least) * (high - low))
    return whole[0] if whole else min(map(at, {middle, min(middle + 1, high)}))


@dataclass(eq=False)
class Site:
    """A Q with its DQs, or stored codes with theirs."""

    codes: Value
    grid: Grid

    @property
    def nodes(self) -> list[Node]:
        return [*filter(None, [self.codes.producer]), *self.codes.uses]


class Sites:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.by_codes: dict[Value, Site] = {}
        for node in analysis.calls:
            codes = node.arg(0)
            if node.op in families.DEQUANTIZE and codes not in self.by_codes and (site := self._read(codes)):
                self.by_codes[codes] = site
        self._origins: dict[Value, list[Site]] = {}
        for node in analysis.program.graph.walk():
            self._follow(node)

    def _read(self, codes: Value) -> Site | None:
        analysis, maker = self._analysis, codes.producer
        is_stored = codes in analysis.weights and (weight := analysis.program.weight_of(codes)) and weight.data
        if not (is_stored or (maker and maker.op in families.QUANTIZE)) or analysis.memory.is_changed(codes):
            return None
        if not all(user.op in families.DEQUANTIZE and user.arg(0) is codes for user in codes.uses):
            return None
        grids = {self._grid_of(node) for node in filter(None, [maker, *codes.uses])}
        return Site(codes, grid) if len(grids) == 1 and (grid := grids.pop()) else None

    def _grid_of(self, node: Node) -> Grid | None:
        params = self._analysis.calls.get(node)
        if params is None or "_per_tensor" not in node.op or params.dtype.name.startswith("float"):
            return None
        parts = params.scale, params.zero_point, params.quant_min, params.quant_max
        numbers = [found[0] for part in parts if (found := stored.numbers(self._analysis.program, params, part))]
        if len(numbers) < len(parts):
            return None
        return Grid(float(numbers[0]), int(numbers[1]), int(numbers[2]), int(numbers[3]), params.dtype)

    def _follow(self, node: Node) -> None:
        if node.op in families.DEQUANTIZE and (site := self.by_codes.get(node.arg(0))):
            found, results = [site], node.results
        else:
            each = [self.origins(value) for value in flow.chosen_from(node)]
            found = list(dict.fromkeys(site for sites in each for site in sites)) if all(each) else []
            results = node.results[:1] if node.packet in flow.MAX_POOLS else node.results
        self._origins |= {value: found for value in results if not self._analysis.memory.is_changed(value)}

    def origins(self, value: Value) -> list[Site]:
        """The sites from which a float value has all its elements, with only moves between; or none."""
        return self._origins.get(value, [])

    def targets(self, value: Value) -> list[Site]:
        """The sites that a float value is quantized to."""
        made = (node.result for node in value.uses if node.op in families.QUANTIZE and node.arg(0) is value)
        return [self.by_codes[codes] for codes in made if codes in self.by_codes]
