"""What a completed program costs: placements by block, collectives, and each rank's weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

from lowering.analysis.sharding import footprint, record
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import (
    PARTIAL,
    REPLICATED,
    Placements,
    Rank,
    Shard,
    describe,
    describe_all,
    is_split,
)
from lowering.analysis.sharding.rules.table import tensors_in
from lowering.analysis.sharding.transfers import Move, Traffic, Transfer, draws_of, is_summed_in_float32
from lowering.analysis.structure.frozen import name_frozen
from lowering.analysis.structure.grouping import by_block
from lowering.errors import Problem
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.passes.base import Changes
from lowering.passes.shard.layers import Layers
from lowering.passes.shard.weights import Weights
from lowering.rewrite.cutting.pipelines import Pipeline
from lowering.support.sections import Table, plural, size_text

KINDS = ("weights", "state", "activations")
_WHOLE_SHOWN = 6
Held = Mapping[Value, Placements]


class Collective(NamedTuple):
    module: str
    op: str
    axis: str
    cause: str
    bytes: int  # of the tensor that the ranks along the axis hold between them, at the sample's sizes
    value: str


def changes_of(
    completion: Completion, traffic: Traffic, pipeline: Pipeline | None, marked: set[Step], *, was_searched: bool
) -> Changes:
    program, mesh = completion.flow.program, completion.mesh
    placements = {value: completion.of(value) for value in tensors_in(program.graph.inputs)}
    weights = {value: held for value, held in placements.items() if program.inputs[value].target}
    collectives = list(collectives_of(completion, traffic))
    stages = _deal_weights(completion, pipeline, weights)
    per_rank, whole = _weight_bytes(completion, stages), _weight_bytes_on_one(program, weights)
    state, busiest = set(footprint.find_state(program)), per_rank.index(max(per_rank))
    written = _weight_bytes(completion, [{one: held[one] for one in held if one in state} for held in stages])[busiest]
    memory = dict(
        zip(KINDS, (max(per_rank) - written, written, footprint.predict_peak(completion, traffic)), strict=True)
    )
    memory["total"] = sum(memory.values())
    left_whole = _explain_whole(completion, weights, marked, was_searched)
    split = sum(any(isinstance(axis, Shard) for axis in held) for held in weights.values())
    sent = sum(collective.bytes for collective in collectives)
    unruled = _without_rule(completion)
    rows = [(row.module, row.op, row.axis, row.cause, row.bytes) for row in collectives]
    tables = [
        placements_table(program, mesh, placements),
        Table("Collectives", ("module", "op", "axis", "cause", "bytes"), by_block(program, rows)),
        Table("Weights per rank", ("ranks", "bytes", "share"), list(_rank_rows(per_rank, whole))),
        Table(
            "Memory of the busiest rank", ("kind", "size"), [(kind, size_text(size)) for kind, size in memory.items()]
        ),
        Table("Largest weights left whole", ("weight", "size", "why"), by_block(program, left_whole), _WHOLE_SHOWN),
    ]
    return Changes(
        f"mesh {mesh}: split {split:,} of {plural(len(weights), 'weight')}, at most {size_text(max(per_rank))} a rank; "
        f"{plural(len(collectives), 'collective')} ({size_text(sent)})",
        counts={"ranks": mesh.ranks, "split_weights": split, "collectives": len(collectives), "collective_bytes": sent},
        tables=[table for table in tables if table.rows],
        data=placements_data(program, mesh, placements)
        | {
            "collectives": [collective._asdict() for collective in collectives],
            "memory": memory,
            "left_whole": [{"weight": name, "reason": reason} for name, _, reason in left_whole],
            "weight_bytes": whole,
            "weight_bytes_per_rank": per_rank,
            "without_rule": {op: len(nodes) for op, nodes in unruled.items()},
        },
        left=[_describe_missing_rule(op, nodes) for op, nodes in unruled.items()],
    )


def _describe_missing_rule(op: str, nodes: list[Node]) -> Problem:
    count = plural(len(nodes), "node")
    return Problem(f"{op} has no sharding rule, so its operands are replicated ({count})", nodes[0].site)


def placements_table(program: Program, mesh: Mesh, placements: Mapping[Value, Placements]) -> Table:
    """Whole weights have a table of their own."""
    shown = {value: held for value, held in placements.items() if is_split(held) or not program.inputs[value].target}
    names = _name_all(program)
    rows = [(names[value], str(value.type), describe_all(held, mesh)) for value, held in shown.items()]
    rows.sort(key=lambda row: row[2] == REPLICATED.value)
    return Table("Placements", ("weight or input", "type", "placement"), by_block(program, rows))


def placements_data(program: Program, mesh: Mesh, placements: Mapping[Value, Placements]) -> dict[str, Any]:
    specs = {value: program.inputs[value].target for value in placements}
    return {
        "mesh": mesh.to_json(),
        "inputs": {value.name: record.to_json(held) for value, held in placements.items() if not specs[value]},
        "weights": {specs[value]: record.to_json(held) for value, held in placements.items() if specs[value]},
    }


def _name_all(program: Program) -> dict[Value, str]:
    frozen = name_frozen(program)
    return {value: frozen.get(spec.target, spec.target) or value.name for value, spec in program.inputs.items()}


def _explain_whole(
    completion: Completion, held: Held, marked: set[Step], was_searched: bool
) -> list[tuple[str, str, str]]:
    """The largest come first. Vectors, such as biases and the gains of norms, are left out."""
    flow, names = completion.flow, _name_all(completion.flow.program)
    whole = [value for value in held if not is_split(held[value]) and sum(size > 1 for size in value.tensor.sizes) > 1]
    weights = Weights(flow, Layers(flow), completion.memory, max(completion.mesh.sizes))
    rows = []
    for value in sorted(whole, key=lambda value: -value.tensor.nbytes):
        why = weights.explain(value, was_searched=was_searched, is_marked=flow.producer(value) in marked)
        rows.append((names[value], size_text(value.tensor.nbytes), why))
    return rows


def collectives_of(completion: Completion, traffic: Traffic) -> Iterator[Collective]:
    mesh, found = completion.mesh, []

    def add(at: Step, node: Node, move: Move, axis: int, cause: str, value: Value, placements: Placements) -> None:
        split = [other for other, placement in enumerate(placements) if other != axis and isinstance(placement, Shard)]
        size = value.tensor.nbytes // prod(mesh.sizes[other] for other in split)
        if PARTIAL in placements and is_summed_in_float32(completion, value):
            size *= 2
        found.append((at.index, Collective(node.module, move.value, mesh.names[axis], cause, size, value.name)))

    for transfer in traffic.transfers:
        if transfer.move.is_collective:
            value, user, axis = transfer.value, transfer.user, transfer.axis
            is_sum = transfer.before[axis] is PARTIAL
            node = value.producer if value.producer and (is_sum or user.role is not Role.CALL) else user.node
            add(user, node, transfer.move, axis, _cause(transfer, mesh), value, transfer.before)
    for step, value, axes in draws_of(completion):
        for axis in axes:
            cause = f"{_op(step.node)} must draw the same on every rank"
            add(step, step.node, Move.BROADCAST, axis, cause, value, completion.of(value))
    return (collective for _, collective in sorted(found, key=lambda pair: pair[0]))


def _op(node: Node) -> str:
    return node.packet.rpartition(".")[2]


def _cause(transfer: Transfer, mesh: Mesh) -> str:
    before, after, user = transfer.before[transfer.axis], transfer.after[transfer.axis], transfer.user
    ranks = mesh.sizes[transfer.axis]
    if before is PARTIAL and transfer.value.producer:
        return f"{_op(transfer.value.producer)} leaves a partial sum"
    if user.role in (Role.OUTPUT, Role.WRITE_BACK):
        return f"an output is split on {describe(before, ranks)}"
    if user.rule is None:
        return f"{_op(user.node)} has no rule"
    needs = "a mark" if user.node.packet in ("aten.alias", "aten.clone") else _op(user.node)
    wanted = "whole" if after is REPLICATED else f"as {describe(after, ranks)}"
    return f"{needs} needs {describe(before, ranks)} {wanted}"


def _deal_weights(completion: Completion, pipeline: Pipeline | None, weights: Held) -> list[Held]:
    """Those of each stage."""
    if pipeline is None or completion.pipeline is None:
        return [weights]
    stages = range(completion.mesh.sizes[completion.pipeline])
    for stage in stages:
        pipeline.find_crossings(stage)  # what `partition` would refuse is refused now
    return [{value: weights[value] for value in pipeline.find_weights(stage) if value in weights} for stage in stages]


def _count_stored(program: Program, weights: Held) -> Counter[tuple[tuple[int, ...], int, Placements]]:
    """Tied weights count once."""
    stored = {
        (program.weights[program.inputs[value].target].blob, value.tensor, held) for value, held in weights.items()
    }
    return Counter((tensor_type.sizes, tensor_type.dtype.itemsize, held) for _, tensor_type, held in stored)


def _weight_bytes_on_one(program: Program, weights: Held) -> int:
    counts = _count_stored(program, dict.fromkeys(weights, ()))
    return sum(prod(shape) * size * count for (shape, size, _), count in counts.items())


def _weight_bytes(completion: Completion, stages: list[Held]) -> list[int]:
    """For each rank."""
    counts = [_count_stored(completion.flow.program, weights) for weights in stages]

    def on(rank: Rank) -> int:
        own = counts[0 if completion.pipeline is None else rank.coordinates[completion.pipeline]]
        shapes = ((rank.shape(shape, held), size * count) for (shape, size, held), count in own.items())
        return sum(prod(length for length in shape if isinstance(length, int)) * size for shape, size in shapes)

    return [on(Rank.of(completion.mesh, number)) for number in range(completion.mesh.ranks)]


def _rank_rows(per_rank: list[int], whole: int) -> Iterator[tuple[str, int, str]]:
    for size, run in groupby(range(len(per_rank)), per_rank.__getitem__):
        first, *rest = run
        yield f"{first}-{rest[-1]}" if rest else str(first), size, f"{size / whole:.1%}" if whole else ""


def _without_rule(completion: Completion) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node, step in completion.flow.calls.items():
        if step.rule is None:
            found.setdefault(node.site.op, []).append(node)
    return found
