"""What a completed program costs: placements by block, collectives, and each rank's weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

from lowering.analysis.sharding import record
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placements, Rank, Shard, describe, describe_all
from lowering.analysis.sharding.rules.table import tensors_in
from lowering.analysis.sharding.transfers import Move, Traffic, Transfer, draws_of, is_summed_in_float32
from lowering.analysis.structure.grouping import by_block
from lowering.errors import Problem
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.passes.base import Changes
from lowering.support.sections import Table, plural, size_text


class Collective(NamedTuple):
    module: str
    op: str
    axis: str
    cause: str
    bytes: int  # of the tensor that the ranks along the axis hold between them, at the sample's sizes
    value: str


def changes_of(completion: Completion, traffic: Traffic) -> Changes:
    program, mesh = completion.flow.program, completion.mesh
    placements = {value: completion.of(value) for value in tensors_in(program.graph.inputs)}
    weights = {value: held for value, held in placements.items() if program.inputs[value].target}
    collectives = list(collectives_of(completion, traffic))
    per_rank, whole = _weight_bytes(program, mesh, weights)
    split = sum(any(isinstance(axis, Shard) for axis in held) for held in weights.values())
    sent = sum(collective.bytes for collective in collectives)
    unruled = _without_rule(completion)
    rows = [(row.module, row.op, row.axis, row.cause, row.bytes) for row in collectives]
    tables = [
        placements_table(program, mesh, placements),
        Table("Collectives", ("module", "op", "axis", "cause", "bytes"), by_block(program, rows)),
        Table("Weights per rank", ("ranks", "bytes", "share"), list(_rank_rows(per_rank, whole))),
    ]
    return Changes(
        f"mesh {mesh}: split {split:,} of {plural(len(weights), 'weight')}, at most {size_text(max(per_rank))} a rank; "
        f"{plural(len(collectives), 'collective')} ({size_text(sent)})",
        counts={"ranks": mesh.ranks, "split_weights": split, "collectives": len(collectives), "collective_bytes": sent},
        tables=[table for table in tables if table.rows],
        data=placements_data(program, mesh, placements)
        | {
            "collectives": [collective._asdict() for collective in collectives],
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
    rows = [(_path(program, value), str(value.type), describe_all(held, mesh)) for value, held in placements.items()]
    rows.sort(key=lambda row: row[2] == REPLICATED.value)
    return Table("Placements", ("weight or input", "type", "placement"), by_block(program, rows))


def placements_data(program: Program, mesh: Mesh, placements: Mapping[Value, Placements]) -> dict[str, Any]:
    specs = {value: program.inputs[value].target for value in placements}
    return {
        "mesh": mesh.to_json(),
        "inputs": {value.name: record.to_json(held) for value, held in placements.items() if not specs[value]},
        "weights": {specs[value]: record.to_json(held) for value, held in placements.items() if specs[value]},
    }


def _path(program: Program, value: Value) -> str:
    """A frozen quantized weight has no path, so it goes by that of the layer that it feeds."""
    target = program.inputs[value].target
    if target.startswith(("_frozen_param", "_scale_", "_zero_point_")):
        users = [last for user in value.uses for result in user.results for last in result.uses]
        if len(users) == 1 and users[0].module:
            return f"{users[0].module}.{target.rstrip('0123456789').strip('_')}"
    return target or value.name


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


def _weight_bytes(program: Program, mesh: Mesh, weights: Mapping[Value, Placements]) -> tuple[list[int], int]:
    """For each rank, and for one device. Tied weights count once."""
    blobs = {value: program.weights[program.inputs[value].target].blob for value in weights}
    stored = {(blobs[value], value.tensor, held) for value, held in weights.items()}
    counts = Counter((tensor_type.sizes, tensor_type.dtype.itemsize, held) for _, tensor_type, held in stored)

    def on(rank: Rank) -> int:
        shapes = ((rank.shape(shape, held), size * count) for (shape, size, held), count in counts.items())
        return sum(prod(length for length in shape if isinstance(length, int)) * size for shape, size in shapes)

    whole = sum(tensor_type.nbytes for _, tensor_type in {entry[:2] for entry in stored})
    return [on(Rank.of(mesh, number)) for number in range(mesh.ranks)], whole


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
