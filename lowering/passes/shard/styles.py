"""Turn the entries of a plan into marks."""

from __future__ import annotations

from typing import NamedTuple

from lowering.analysis.sharding.completion import add_alias
from lowering.analysis.sharding.flow import Flow
from lowering.analysis.sharding.layouts import placements_of
from lowering.analysis.sharding.placements import REPLICATED, Shard, split_of
from lowering.analysis.sharding.propagation import Propagation
from lowering.analysis.sharding.rules.kinds import Shape
from lowering.errors import BadInput, Problem
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.passes.shard import edges
from lowering.passes.shard.layers import Layer, Layers
from lowering.passes.shard.marks import Marks
from lowering.passes.shard.megatron import Megatron
from lowering.passes.shard.paths import Named, Paths
from lowering.passes.shard.plan_file import Entry, Style


class _Styled(NamedTuple):
    entry: Entry
    style: Style
    node: Node


class Matches:
    """What each entry names. Making this adds the nodes at which outputs are gathered, so it precedes completion."""

    def __init__(self, program: Program, entries: list[Entry], *, skip_unmatched: bool) -> None:
        self._paths = Paths(program, Layers(Flow(program)))
        self._layers: list[_Styled] = []
        self._tensors: list[tuple[Entry, Value]] = []
        self._edges: list[tuple[Entry, Node]] = []
        matched = [(entry, self._paths.matching(entry.path)) for entry in entries]
        self._unmatched = [entry for entry, found in matched if not found]
        may_skip = len(self._unmatched) < len(entries)
        if self._unmatched and not (skip_unmatched and may_skip):
            entry = self._unmatched[0]
            hints = [self._paths.near(entry.path), "unmatched=skip passes over such patterns" if may_skip else ""]
            raise entry.error("no module, weight or input has such a path", " Or ".join(filter(None, hints)))
        for entry, found in matched:
            if entry.edge:
                self._edges += ((entry, node) for named in found for node in edges.expose(program, named.path, entry))
            elif found and not [named for named in found if self._add(entry, named)]:
                what = "layer or weight to split" if isinstance(entry.setting, Style) else "weight of its own"
                raise entry.error(f"{'.'.join(found[0].path)} has no {what}", "name a module or a weight inside it")
        self.gathers = [(entry, add_alias(node.results[0])) for entry, style, node in self._layers if style.gathers]
        self.aliases = [node for _, node in (*self.gathers, *self._edges)]

    def _add(self, entry: Entry, named: Named) -> bool:
        style = entry.setting if isinstance(entry.setting, Style) else None
        if style and style.splits in ("rows", "columns"):
            module = self._paths.owner_of(named)
            if module.layers:
                self._layers += [_Styled(entry, style, node) for node in module.layers]
                return True
        if style and style.splits is None:
            return True
        if style and style.splits == "nothing":
            self._tensors += [(entry, value) for value in (*named.tensors, *named.weights)]
            return True
        tensors = named.tensors or (named.own_weight.tensors if named.own_weight else {})
        self._tensors += [(entry, value) for value in tensors]
        return bool(tensors)

    def mark_tensors(self, marks: Marks, axis: int | None, experts: int | None) -> None:
        """`axis` is the one that styles speak of. Those of experts speak of `experts`, if there is one."""
        marks.ignored += [Problem(f"{_origin(entry).reason} names nothing") for entry in self._unmatched]
        styled = [layer.entry for layer in self._layers]
        styled += [
            entry
            for entry, _ in self._tensors
            if isinstance(entry.setting, Style) and not (experts is not None and entry.setting.splits == "experts")
        ]
        if styled and axis is None:
            raise styled[0].error(f"a style needs an axis for the model, and {marks.mesh} has none", "add tp2, say")
        name, ranks = marks.mesh.names[axis or 0], marks.mesh.sizes[axis or 0]
        for entry, node in self.gathers:
            if node.graph:
                marks.place(node.result, {name: REPLICATED}, _origin(entry))
        for entry, value in (*self._tensors, *((entry, node.result) for entry, node in self._edges if node.graph)):
            shape, setting = value.tensor.shape, entry.setting
            if not isinstance(setting, Style):
                try:
                    placements = placements_of(setting, shape, marks.mesh)
                except BadInput as error:
                    raise entry.error(f"{value.type}: {error.message}", error.hint) from error
            elif setting.splits == "experts" and experts is not None:
                count = marks.mesh.sizes[experts]
                placements = {marks.mesh.names[experts]: _split(entry, shape, 0, count, 1) if count > 1 else REPLICATED}
            elif setting.splits == "nothing" or ranks == 1:
                placements = {name: REPLICATED}
            else:  # a bare weight is split as Hugging Face splits it, as if it were a linear layer's
                dim = max(0, len(shape) - {"rows": 1, "columns": 2}.get(setting.splits or "", len(shape)))
                placements = {name: _split(entry, shape, dim, ranks, setting.groups)}
            marks.place(value, placements, _origin(entry))

    def mark_layers(self, marks: Marks, axis: int, run: Propagation) -> None:
        """A style says which way a layer splits. The graph says how: in three groups for a fused qkv, say."""
        layers, ranks = Layers(marks.flow), marks.mesh.sizes[axis]
        found = Propagation(marks.flow, {})
        Megatron(found, layers, ranks).split_blocks()
        for entry, style, node in (styled for styled in self._layers if styled.node.graph):
            layer = layers.by_step[marks.flow.calls[node]]
            shard = self._shard(entry, style, layer, found, ranks)
            if not (strategy := run.follow(layer.step, layer.port, shard)):
                marks.ignored.append(Problem(f"{_origin(entry).reason} cannot be met", node.site))
                continue
            marks.fix(axis, layer.step, strategy, _origin(entry), run.chosen)
            weight = marks.flow.producer(layer.weight)
            if (stored := layers.as_stored(layer, shard)) and (placed := run.follow(weight, 0, stored)):
                marks.fix(axis, weight, placed, _origin(entry), run.chosen)

    @staticmethod
    def _shard(entry: Entry, style: Style, layer: Layer, found: Propagation, ranks: int) -> Shard:
        dim = layer.row if style.splits == "rows" else layer.column
        fitting = found.wanted(layer.step, layer.port)
        if isinstance(fitting, Shard) and fitting.dim == dim and not style.gathers:
            return fitting
        return _split(entry, layer.shape, dim, ranks, style.groups if style.splits == "columns" else 1)


def _split(entry: Entry, shape: Shape, dim: int, ranks: int, groups: int) -> Shard:
    if shape and (shard := split_of(shape, dim, ranks, groups)):
        return shard
    raise entry.error(f"a weight of the shape {list(shape)} cannot be split so over {ranks} ranks")


def _origin(entry: Entry) -> Problem:
    return Problem(f"{entry} in {entry.file.name}")
