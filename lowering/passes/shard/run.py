"""One run of the pass: gather the marks, complete them, record the result and report it."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from lowering.analysis import liveness
from lowering.analysis.sharding import record
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import is_split
from lowering.analysis.sharding.propagation import Propagation, Stop
from lowering.analysis.sharding.transfers import traffic_of
from lowering.errors import BadInput, Problem
from lowering.ir.program import Program
from lowering.passes.base import Changes
from lowering.passes.shard import costs, markers, plan_file, report
from lowering.passes.shard.layers import Layers
from lowering.passes.shard.marks import Marks
from lowering.passes.shard.megatron import Megatron, split_batch
from lowering.passes.shard.styles import Matches
from lowering.support.sections import plural

_BATCH_AXES = ("dp", "data", "batch")
_MODEL_AXES = ("tp", "model", "tensor")


class Run:
    def __init__(self, program: Program, mesh: Mesh | None, plan: Path | str | None, *, skip_unmatched: bool) -> None:
        record.refuse_rank(program)
        self._program, self._is_auto, self._skips = program, plan == "auto", skip_unmatched
        self._plan = plan_file.read(plan) if isinstance(plan, Path) else None
        self._markers = markers.read(program)
        self._earlier = record.mesh_of(program)
        found = markers.mesh_for(self._markers, mesh or (self._plan and self._plan.mesh)) or self._earlier
        if found is None:
            raise BadInput("no mesh is given, and the program has no marker", hint="-p shard:mesh=tp2,plan=auto")
        self._mesh = found
        self._keeps = not plan and not self._markers and self._earlier == found
        self._stops: list[Stop] = []  # that plan=auto met
        self._whole_attention: list[Step] = []

    @property
    def _model_axis(self) -> int | None:
        """The axis that styles and the Megatron plan split."""
        names = self._mesh.names
        found = [name for name in names if name in _MODEL_AXES] or [name for name in names if name not in _BATCH_AXES]
        return names.index(found[-1]) if found else None

    def complete(self) -> Changes:
        program, mesh = self._program, self._mesh
        optional = markers.disarm(program, self._markers)
        # A plan may name a module that is dead, and a dead node must not ask for a collective.
        matches = Matches(program, self._plan.entries, skip_unmatched=self._skips) if self._plan else None
        dead = liveness.remove_dead_nodes(program)
        optional += [node for _, node in matches.gathers] if matches else []
        completion = Completion(program, mesh, [node for node in optional if node.graph])
        marks = self._marks(completion, matches)
        completion.solve(record.seeds_of(completion.flow, mesh) if self._keeps else marks.seeds)
        unused = liveness.unused_weights(program)
        program.remove_weights(unused)
        record.write(completion)
        assert not (missing := record.unplaced(program)), f"{missing[0]} has no placement"
        assert not markers.nodes_in(program), "a marker is left"

        traffic = traffic_of(completion)
        changes = report.changes_of(completion, traffic)
        changes.counts |= {"markers": len(self._markers), "unused_weights": len(unused), "dead_nodes": len(dead)}
        counts = {"marker": len(self._markers), "unused weight": len(unused)}
        removed = [plural(count, noun) for noun, count in counts.items() if count]
        changes.summary += f"; removed {' and '.join(removed)}" if removed else ""
        changes.left = [*marks.ignored, *self._overruled(completion, marks), *changes.left]
        for axis, stops in enumerate(completion.stops):
            extra = self._stops if axis == self._model_axis else []
            changes.warnings += costs.warnings_of(completion, traffic, axis, [*stops, *extra])
            if axis == self._model_axis:
                changes.warnings += costs.of_whole_attention(completion, axis, self._whole_attention)
        changes.warnings += self._idle_axes(completion)
        if self._earlier and not self._keeps:
            changes.warnings.append(f"the placements of an earlier run, on {self._earlier}, were replaced")
        return changes

    def _marks(self, completion: Completion, matches: Matches | None) -> Marks:
        marks, axis = Marks(completion.flow, self._mesh), self._model_axis
        markers.apply(self._markers, marks)
        if matches:
            matches.mark_tensors(marks, axis)
            if axis is not None:
                marks.seeds[axis].extend = partial(matches.mark_layers, marks, axis)
        elif self._is_auto and axis is not None:
            marks.seeds[axis].extend = partial(self._find_megatron, self._mesh.sizes[axis])
        for at, (name, size) in enumerate(self._mesh.axes.items()):
            if name in _BATCH_AXES and (self._is_auto or (matches and not marks.splits_on(at))):
                marks.seeds[at].extend = partial(split_batch, ranks=size)
        return marks

    def _find_megatron(self, ranks: int, run: Propagation) -> None:
        search = Megatron(run, Layers(run.flow), ranks)
        search.split_blocks()
        search.split_vocabulary()
        self._stops, self._whole_attention = search.stops, search.whole_attention

    def _overruled(self, completion: Completion, marks: Marks) -> list[Problem]:
        origins = {origin: None for (_, step), origin in marks.origins.items() if step in completion.overruled}
        cause = "its memory is written in place or read by strides, or another axis splits the same dim"
        return [Problem(f"{origin.reason} is not met: {cause}", origin.site) for origin in origins]

    def _idle_axes(self, completion: Completion) -> list[str]:
        warnings = []
        for (name, size), chosen in zip(self._mesh.axes.items(), completion.axes, strict=True):
            calls = (strategy for step, strategy in chosen.items() if step.role is not Role.INPUT)
            if size > 1 and not any(map(is_split, calls)):
                hint = "" if self._plan or self._is_auto or self._markers else "; try plan=auto"
                if name in _BATCH_AXES and not hint:
                    hint = f"; export with a dynamic batch, or with one of {size} or more"
                warnings.append(f"nothing is split on the axis {name}, so its {size} ranks do the same work{hint}")
        return warnings
