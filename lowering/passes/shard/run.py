"""One run of the pass: gather the marks, complete them, record the result and report it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.analysis.sharding import footprint, record
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Role
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import is_split
from lowering.analysis.sharding.transfers import traffic_of
from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.passes.base import Changes
from lowering.passes.shard import costs, markers, plan_file, report, roles
from lowering.passes.shard.marks import Marks
from lowering.passes.shard.megatron import split_batch, split_experts
from lowering.passes.shard.search.aims import Search
from lowering.passes.shard.styles import Matches
from lowering.rewrite.cutting import pipelines
from lowering.support.sections import plural, size_text

_MOST_TRIES = 4  # of the search, whose model of memory is a little coarser than the prediction


class Request(NamedTuple):
    mesh: Mesh | None
    plan: Path | None
    is_auto: bool
    skips_unmatched: bool
    roles: Mapping[str, str]
    memory: float | None = None  # what the search is to stay within


def fit_memory(program: Program, request: Request, limit: int) -> Changes:
    """The last try is for the least memory of all."""
    aim = float(limit)
    for tries_left in reversed(range(_MOST_TRIES if request.is_auto else 1)):
        trial = replace(program, others=[]).copy()
        changes = Run(trial, request._replace(memory=aim if tries_left else 0)).complete()
        if (needed := changes.data["memory"]["total"]) <= limit:
            program.become(trial)
            return changes
        if not aim:
            break
        aim = aim * min(limit / needed, 0.97) if needed < 1.5 * limit else 0
    parts = ", ".join(f"{size_text(changes.data['memory'][kind])} of {kind}" for kind in report.KINDS)
    raise CannotLower(
        f"no plan fits {size_text(limit)}: a rank needs at least {size_text(needed)} ({parts})",
        hint=f"memory={needed} is the least that works; or add ranks, or put -p cast before it",
    )


class Run:
    def __init__(self, program: Program, request: Request) -> None:
        record.refuse_rank(program)
        self._program, self._request, self._is_auto = program, request, request.is_auto
        self._plan = plan_file.read(request.plan) if request.plan else None
        self._markers = markers.read(program)
        self._earlier = record.mesh_of(program)
        found = markers.mesh_for(self._markers, request.mesh or (self._plan and self._plan.mesh)) or self._earlier
        if found is None:
            raise BadInput("no mesh is given, and the program has no marker", hint="-p shard:mesh=tp2,plan=auto")
        self._mesh, self._roles = found, roles.assign(found, request.roles)
        self._keeps = not (self._plan or self._is_auto or self._markers or request.roles) and self._earlier == found
        self._searches: dict[int, Search] = {}  # by axis

    def complete(self) -> Changes:
        program, mesh = self._program, self._mesh
        piped = record.pipeline_of(program, mesh) if self._keeps else self._roles.pipeline
        piped = piped if piped is not None and mesh.sizes[piped] > 1 else None
        idle = _remove_idle_aliases(program)
        stages = {} if piped is None else pipelines.cut(program, mesh.sizes[piped])
        optional = markers.disarm(program, self._markers)
        # A plan may name a module that is dead, and a dead node must not ask for a collective.
        skips = self._request.skips_unmatched
        matches = Matches(program, self._plan.entries, skip_unmatched=skips) if self._plan else None
        dead = liveness.remove_dead_nodes(program)
        optional += matches.aliases if matches else []
        completion = Completion(program, mesh, [node for node in optional if node.graph])
        completion.pipeline = piped
        marks = self._marks(completion, matches)
        completion.solve(record.seeds_of(completion.flow, mesh) if self._keeps else marks.seeds, list(self._searches))
        unused = liveness.unused_weights(program)
        program.remove_weights(unused)
        unused += idle
        record.write(completion)
        assert not (missing := record.unplaced(program)), f"{missing[0]} has no placement"
        assert not markers.nodes_in(program), "a marker is left"

        traffic = traffic_of(completion)
        pipeline = None if piped is None else pipelines.Pipeline(program, stages)
        marked = {step for (_, step), _ in marks.origins.items()}
        changes = report.changes_of(
            completion, traffic, pipeline, marked, was_searched=self._roles.model in self._searches
        )
        changes.counts |= {"markers": len(self._markers), "unused_weights": len(unused), "dead_nodes": len(dead)}
        counts = {"marker": len(self._markers), "unused weight": len(unused)}
        removed = [plural(count, noun) for noun, count in counts.items() if count]
        changes.summary += f"; removed {' and '.join(removed)}" if removed else ""
        changes.left = [*marks.ignored, *self._overruled(completion, marks), *changes.left]
        for axis, stops in enumerate(completion.stops):
            extra = self._searches[axis].stops if axis in self._searches and axis == self._roles.model else []
            changes.warnings += costs.warnings_of(completion, traffic, axis, [*stops, *extra])
        changes.warnings += self._idle_axes(completion)
        if self._earlier and not self._keeps:
            changes.warnings.append(f"the placements of an earlier run, on {self._earlier}, were replaced")
        return changes

    def _marks(self, completion: Completion, matches: Matches | None) -> Marks:
        marks, assigned, sizes = Marks(completion.flow, self._mesh), self._roles, self._mesh.sizes
        markers.apply(self._markers, marks)
        if matches:
            matches.mark_tensors(marks, assigned.model, assigned.experts)
        for batch in assigned.batch:
            if (self._is_auto or matches) and not (matches and marks.splits_on(batch)):
                marks.seeds[batch].extend.append(partial(split_batch, ranks=sizes[batch]))
        if (axis := assigned.model if assigned.experts is None else assigned.experts) is not None:
            marks.seeds[axis].extend.append(partial(split_experts, ranks=sizes[axis], is_all=axis == assigned.experts))
        if (axis := assigned.model) is not None:
            marks.seeds[axis].extend += [partial(matches.mark_layers, marks, axis)] if matches else []
            if self._is_auto:
                search = self._searches[axis] = Search(completion, axis)
                stages, memory = 1 if completion.pipeline is None else sizes[completion.pipeline], self._request.memory
                marks.seeds[axis].extend.append(partial(search.split_weights, memory=memory, stages=stages))
        if (axis := assigned.context) is not None:
            search = self._searches[axis] = Search(completion, axis)
            marks.seeds[axis].extend.append(search.split_sequence)
        return marks

    def _overruled(self, completion: Completion, marks: Marks) -> list[Problem]:
        origins = {origin: None for (_, step), origin in marks.origins.items() if step in completion.overruled}
        cause = "its memory is written in place or read by strides, or another axis splits the same dim"
        return [Problem(f"{origin.reason} is not met: {cause}", origin.site) for origin in origins]

    def _idle_axes(self, completion: Completion) -> list[str]:
        warnings = []
        for axis, (name, size) in enumerate(self._mesh.axes.items()):
            calls = (strategy for step, strategy in completion.axes[axis].items() if step.role is not Role.INPUT)
            if size > 1 and axis != completion.pipeline and not any(map(is_split, calls)):
                hint = "" if self._plan or self._is_auto or self._markers else "; try plan=auto"
                if axis == self._roles.experts:
                    hint = f"; no grouped or batched product over {size} or more experts was found"
                elif axis in self._roles.batch and not hint:
                    hint = f"; export with a dynamic batch, or with one of {size} or more"
                warnings.append(f"nothing is split on the axis {name}, so its {size} ranks do the same work{hint}")
        return warnings


def _remove_idle_aliases(program: Program) -> list[Value]:
    """An unused buffer that shares the memory of a cache would keep that whole."""
    blobs = {value: program.weights[program.inputs[value].target].blob for value in program.weight_inputs}
    written = {blobs[value] for value in footprint.find_state(program) if value.is_used}
    idle = [value for value in liveness.unused_weights(program) if blobs[value] in written]
    program.remove_weights(idle)
    return idle
