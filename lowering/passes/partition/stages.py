"""Leave a rank's program only its stage of the pipeline.

Values pass by `broadcast`, which stock PyTorch can run. `lowering.runtime` sends each only to those who read it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lowering.analysis import liveness
from lowering.analysis.sharding.placements import Rank
from lowering.ir.graph import Node, Value
from lowering.ir.program import USER_OUTPUT, Program
from lowering.passes.partition.nodes import Cursor
from lowering.rewrite.cutting.pipelines import Pipeline, take_sizes_from_inputs


def keep_own(
    program: Program, stages: Mapping[Node, int], rank: Rank, axis: int, cursor: Callable[[Node, Node], Cursor]
) -> list[dict[str, Any]]:
    """Return each broadcast in order: `from` which stage, and `to` which. An output has no `to`."""
    take_sizes_from_inputs(program)
    graph, pipeline, own = program.graph, Pipeline(program, stages), rank.coordinates[axis]
    crossings = [pipeline.find_crossings(stage) for stage in range(rank.mesh.sizes[axis])]
    sends: list[dict[str, Any]] = []

    def send(value: Value, stage: int, before: Node) -> Value:
        assert value.producer is not None
        at = cursor(before, value.producer)
        dense = at.type_like(value, dtype=value.tensor.dtype)
        if stage == own:
            given = at.contiguous(value)
        else:
            shape = tuple(map(at.size, dense.shape))
            given = at.add("aten.empty.memory_format", {"size": shape}, dense, dtype=dense.dtype, device=dense.device)
        arguments = {"input": given, "src": stage, "group_name": rank.mesh.group_name(axis)}
        pending = at.add("_c10d_functional.broadcast.default", arguments, dense)
        return at.add("_c10d_functional.wait_tensor.default", {"tensor": pending}, dense)

    for stage, values in enumerate(crossings):
        before = next((node for node, place in pipeline.places.items() if place > stage), graph.sink)
        for value, readers in values.items():
            users = [node for node in value.uses if pipeline.owners.get(node, stage) != stage]
            received = send(value, stage, before)
            sends.append({"from": stage, "to": readers})
            for user in users:
                user.replace_operand(value, received)
    outputs = []
    for value, spec in zip(graph.outputs, program.outputs, strict=True):
        if (owner := pipeline.stage_of(value)) is not None and spec.kind == USER_OUTPUT:
            outputs.append((send(value, owner, graph.sink), spec))
            sends.append({"from": owner})
        elif owner in (None, own):
            outputs.append((value, spec))
    graph.outputs, program.outputs = [value for value, _ in outputs], [spec for _, spec in outputs]
    graph.remove(*(node for node, owner in pipeline.owners.items() if owner != own))
    if program.preserved:
        program.calls = []
    liveness.remove_dead_nodes(program)
    program.remove_weights(liveness.unused_weights(program))
    return sends
