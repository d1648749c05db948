"""Placements as annotations. What is read back is checked against the rules, since other passes may have run since."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lowering.analysis.sharding import experts
from lowering.analysis.sharding.census import KEY
from lowering.analysis.sharding.completion import Completion, Seeds
from lowering.analysis.sharding.extents import follows_from_inputs, product
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placement, Placements, Shard
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.analysis.sharding.rules.table import tensors_in
from lowering.errors import BadInput, TooNew
from lowering.ir.expressions import Dim, Sym
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program

VERSION = 1
RANK_KEY = "partition"  # marks a rank's program
_LETTERS: dict[Placement, str] = {REPLICATED: "R", PARTIAL: "P"}


def to_json(placements: Placements) -> list[Any]:
    def size(number: Dim) -> int | str:
        return number.text if isinstance(number, Sym) else number

    def one(placement: Placement) -> Any:
        if not isinstance(placement, Shard):
            return _LETTERS[placement]
        dim, units, groups, parts = placement
        extra = {"parts": list(parts)} if parts else {} if groups == 1 else {"groups": size(groups)}
        return {"dim": dim, "units": size(units), **extra}

    return list(map(one, placements))


def from_json(raw: Any, mesh: Mesh) -> Placements:
    def size(number: Any) -> Dim:
        found = Sym(number) if isinstance(number, str) else number
        if not (isinstance(found, Sym) and follows_from_inputs(found)) and (type(found) is not int or found < 1):
            raise BadInput(f"a recorded placement has the size {number!r:.40}")
        return product([found])

    def one(entry: Any, ranks: int) -> Placement:
        match entry:
            case "R" | "P":
                return REPLICATED if entry == "R" else PARTIAL
            case {"dim": int(dim), "units": units} if isinstance(parts := entry.get("parts", []), list):
                shard = Shard(dim, size(units), size(entry.get("groups", 1)), tuple(parts))
                is_enough = not isinstance(shard.units, int) or shard.units >= ranks
                if is_enough and all(type(part) is int for part in parts) and (shard.groups == 1 or not parts):
                    return shard
        raise BadInput(f"the recorded placement {entry!r:.60} is damaged")

    if not isinstance(raw, list) or len(raw) != len(mesh.sizes):
        raise BadInput(f"the recorded placement {raw!r:.60} does not fit the mesh {mesh}")
    return tuple(map(one, raw, mesh.sizes))


def mesh_of(program: Program) -> Mesh | None:
    """The mesh that `shard` recorded, if it has run."""
    if (record := program.annotations.get(KEY)) is None:
        return None
    if not isinstance(record, dict) or type(record.get("version")) is not int:
        raise BadInput(f"{program.label}: the recorded placements are damaged")
    if record["version"] > VERSION:
        raise TooNew(f"{program.label}: a newer lower-model wrote the placements")
    return Mesh.from_json(record.get("mesh"))


def rank_of(program: Program) -> tuple[int, Mesh] | None:
    """The number and the mesh of a program that `partition` wrote."""
    match program.annotations.get(RANK_KEY):
        case {"version": int(version)} if version > VERSION:
            raise TooNew(f"{program.label} was written by a newer lower-model")
        case {"rank": int(rank), "mesh": mesh}:
            return rank, Mesh.from_json(mesh)
    return None


def refuse_rank(program: Program) -> None:
    if RANK_KEY in program.annotations:
        raise BadInput(f"{program.label} is the program of one rank", hint="start from the single-device program")


def erase(program: Program) -> None:
    for node in (*program.graph.walk(), program.graph.sink):
        if KEY in node.annotations:
            node.annotate(KEY, None)


def write(completion: Completion) -> None:
    program, flow = completion.flow.program, completion.flow
    spelt: dict[Placements | None, Any] = {None: None}

    def spell(placements: Placements | None) -> Any:
        if placements is not None and placements not in spelt:
            spelt[placements] = to_json(placements)
        return spelt[placements]

    wants = {slot: completion.at(step, port) for step in flow.steps for port, slot in enumerate(step.slots)}
    for node in program.graph.walk():
        operands = [spell(wants[node, at]) for at, value in enumerate(node.operands) if value.is_tensor]
        results = [spell(completion.of(value)) for value in tensors_in(node.results)]
        node.annotate(KEY, {"operands": operands, "results": results} if operands or results else None)
    inputs = {value.name: spell(completion.of(value)) for value in tensors_in(program.graph.inputs)}
    stages = {} if completion.pipeline is None else {"pipeline": completion.mesh.names[completion.pipeline]}
    program.annotate(KEY, {"version": VERSION, "mesh": completion.mesh.to_json(), "inputs": inputs, **stages})


def pipeline_of(program: Program, mesh: Mesh) -> int | None:
    """The axis whose ranks are stages."""
    if (name := program.annotations[KEY].get("pipeline")) not in (None, *mesh.names):
        raise BadInput(f"{program.label}: the recorded pipeline is on no axis of the mesh {mesh}")
    return None if name is None else mesh.names.index(name)


def unplaced(program: Program) -> list[str]:
    """The names of the tensors with no placement. Those of a subgraph's inputs are those of its owner's operands."""
    placed = _inputs(program)
    missing = [value.name for value in tensors_in(program.graph.inputs) if value.name not in placed]
    return missing + [node.name for node in program.graph.walk() if tensors_in(node.results) and not _recorded(node)]


def _inputs(program: Program) -> dict[str, Any]:
    inputs = program.annotations[KEY].get("inputs")
    if not isinstance(inputs, dict):
        raise BadInput(f"{program.label}: the recorded placements are damaged")
    return inputs


def input_placements(program: Program, mesh: Mesh) -> dict[Value, Placements]:
    """What is recorded for weights and inputs."""
    inputs = _inputs(program)
    placed = (value for value in tensors_in(program.graph.inputs) if value.name in inputs)
    return {value: from_json(inputs[value.name], mesh) for value in placed}


def complete_again(program: Program, mesh: Mesh) -> Completion:
    completion = Completion(program, mesh)
    completion.pipeline = pipeline_of(program, mesh)
    completion.solve(seeds_of(completion.flow, mesh))
    return completion


def seeds_of(flow: Flow, mesh: Mesh) -> list[Seeds]:
    """The recorded strategies that still hold. Propagation finds the others again."""
    seeds = [Seeds() for _ in mesh.sizes]
    known: dict[str, Placements] = {}

    def read(raw: Any) -> Placements:
        if (text := repr(raw)) not in known:
            known[text] = from_json(raw, mesh)
        return known[text]

    for step, entries in _entries(flow):
        ports = [None if entry is None else read(entry) for entry in entries]
        for axis, seed in enumerate(seeds):
            if strategy := _check_strategy(step, tuple(held[axis] if held else None for held in ports)):
                seed.fixed[step] = strategy
    return seeds


def _entries(flow: Flow) -> Iterator[tuple[Step, list[Any]]]:
    """What is recorded for each port of each step."""
    inputs = _inputs(flow.program)
    owners: dict[Node, dict[Any, Any]] = {}
    for step in flow.steps:
        node = step.node
        if step.role in (Role.WEIGHT, Role.INPUT):
            if step.results[0].name in inputs:
                yield step, [inputs[step.results[0].name]]
        elif step.role is Role.CALL:
            yield step, _recorded(node)
        elif step.role is Role.EDGE and step.ports:
            if node not in owners:
                keys = [(node, at) for at, value in enumerate(node.operands) if value.is_tensor]
                owners[node] = dict(zip([*keys, *tensors_in(node.results)], _recorded(node), strict=False))
            is_entry = bool(step.slots) and step.slots[0][0] is node
            yield step, [owners[node].get(step.slots[0] if is_entry else step.ports[-1])] * len(step.ports)


def _recorded(node: Node) -> list[Any]:
    match node.annotations.get(KEY):
        case {"operands": list(operands), "results": list(results)} if len(results) == len(tensors_in(node.results)):
            return [*operands, *results]
    return []


def _check_strategy(step: Step, strategy: Strategy) -> Strategy | None:
    ports = step.ports
    if strategy == step.replicated:
        return strategy
    if len(strategy) != len(ports) or step.rule is None:
        return None
    splits = ((port, shard) for port, shard in enumerate(strategy) if isinstance(shard, Shard))
    follows = (step.rule.follow(port, shard) for port, shard in splits if shard.fits(ports[port].tensor.shape))
    return strategy if strategy in follows or experts.is_valid(step, strategy) else None
