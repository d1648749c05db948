"""The markers that `lowering.shard_tensor` left in a program."""

from __future__ import annotations

from typing import NamedTuple

from lowering.analysis.memory import Memory
from lowering.analysis.sharding.completion import ALIAS
from lowering.analysis.sharding.flow import Flow, Role
from lowering.analysis.sharding.layouts import placements_of
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import REPLICATED, Placement
from lowering.analysis.sharding.rules.kinds import Unsplit
from lowering.errors import BadInput, Problem
from lowering.ir.graph import Argument, Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.passes.shard.marks import Marks

OP = "lowering.shard_tensor.default"


class Marker(NamedTuple):
    node: Node
    mesh: Mesh
    placements: dict[str, Placement]
    origin: Problem


def nodes_in(program: Program) -> list[Node]:
    return [node for node in program.graph.walk() if node.op == OP]


def read(program: Program) -> list[Marker]:
    return [_read(node) for node in nodes_in(program)]


def _read(node: Node) -> Marker:
    match [argument.value for argument in node.arguments], node.results:
        case [Value(is_tensor=True) as value, tuple(axes), tuple(sizes), tuple(entries)], [Value(is_tensor=True)]:
            origin = Problem(f"shard_tensor({[entry or None for entry in entries]})", node.site)
            try:
                mesh = Mesh.of(zip(axes, sizes, strict=False))
                return Marker(node, mesh, placements_of(entries, value.tensor.shape, mesh), origin)
            except BadInput as error:
                raise BadInput(error.message, problems=[origin], hint=error.hint) from error
    raise BadInput("a marker is damaged", problems=[Problem("it has other arguments than a marker has", node.site)])


def mesh_for(markers: list[Marker], given: Mesh | None) -> Mesh | None:
    """The given mesh, of which each marker may name a part; or else the one that the markers make up."""
    axes: dict[str, tuple[int, Problem]] = {}
    if given:
        axes = {name: (size, Problem(f"the mesh is {given}")) for name, size in given.axes.items()}
    for marker in sorted(markers, key=lambda marker: -len(marker.mesh.names)):
        said = Problem(f"{marker.origin.reason} has the mesh {marker.mesh}", marker.origin.site)
        for name, size in marker.mesh.axes.items():
            if given and name not in axes:
                raise BadInput(f"a marker names the axis {name}, which the mesh {given} lacks", problems=[said])
            if axes.setdefault(name, (size, said))[0] != size:
                raise BadInput(f"the axis {name} has two sizes", problems=[axes[name][1], said])
    return Mesh.of((name, size) for name, (size, _) in axes.items()) if axes else None


def disarm(program: Program, markers: list[Marker]) -> list[Node]:
    """Turn each marker into an alias, and return those; but into a clone where the program could tell."""
    if not markers:
        return []
    for marker in markers:
        marker.node.retarget(ALIAS, [Argument("self", marker.node.operands[0])])
    memory, graphs = Memory.of(program), program.graph.graphs()
    given = {memory.group(value) for graph in graphs for value in graph.inputs}
    returned = {memory.group(value) for graph in graphs for value in graph.sink.operands}
    for node in (marker.node for marker in markers):
        source, group = node.operands[0], memory.group(node.result)
        is_twice = node.result.graph.sink in node.result.uses and len(source.uses) > 1
        is_seen = memory.is_pinned(source) or is_twice or (group in given and group in returned)
        if is_seen or not source.tensor.lies_like(node.result.tensor):
            node.retarget("aten.clone.default")
    return [marker.node for marker in markers if marker.node.op == ALIAS]


def apply(markers: list[Marker], marks: Marks) -> None:
    flow = marks.flow
    for marker in markers:
        if (step := flow.calls.get(marker.node)) is None:
            continue  # it was dead
        marks.place(marker.node.result, marker.placements, marker.origin)
        source = _outermost(step.operands[0], flow)
        producer = flow.producer(source)
        # A draw in place is made whole, and the marker takes each rank's part of it.
        is_drawn = producer.role is Role.CALL and effects.is_random(producer.node)
        if producer.role in (Role.WEIGHT, Role.INPUT) or (is_drawn and not isinstance(producer.rule, Unsplit)):
            marks.place(source, marker.placements, marker.origin)
        elif all(placement is REPLICATED for placement in marker.placements.values()):
            for name in marker.placements:
                marks.seeds[marks.mesh.names.index(name)].replicated.append(step)


def _outermost(value: Value, flow: Flow) -> Value:
    """What an input of a subgraph is outside it, if it is passed in as it is."""
    while value.producer is None and (step := flow.producer(value)).role is Role.EDGE and step.is_open:
        value = step.operands[0]
    return value
