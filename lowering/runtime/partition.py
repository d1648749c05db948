"""Run the programs that `partition` wrote: one on each rank of `torch.distributed`, or all in this process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lowering.analysis.memory import Memory
from lowering.analysis.sharding import record
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import Rank
from lowering.bridge import calls, tensors
from lowering.bridge.interpreter import Interpreter, RunError, RunResult, Values, check_inputs
from lowering.bridge.state import carry_state
from lowering.errors import BadInput
from lowering.ir import storage
from lowering.ir.program import USER_OUTPUT, Program
from lowering.runtime import simulation
from lowering.runtime.collectives import ProcessGroups, StageGroups, backend_for
from lowering.runtime.devices import claim_device, copy_back, move_to


def load(folder: Path, manifest: Mapping[str, Any], *, device: Any = None, micro_batches: int = 1) -> RankProgram:
    """Every rank calls this. Under `torchrun` it starts the default process group if there is none yet."""
    if type(micro_batches) is not int or micro_batches < 1:
        raise BadInput(f"micro_batches takes a whole number from 1, not {micro_batches!r}")
    mesh = _mesh_of(folder, manifest)
    must_start = not dist.is_initialized() and mesh.ranks > 1 and {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    if must_start:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if ranks != mesh.ranks:
        found = f"the process group has {ranks}" if must_start or dist.is_initialized() else "there is no process group"
        hint = f"start the script with `torchrun --nproc-per-node {mesh.ranks}`"
        raise BadInput(f"{folder} is for {mesh.ranks} ranks ({mesh}), but {found}", hint=hint)
    program = _open(folder, manifest, mesh, rank)
    kinds = (value.tensor.device.kind for value in program.graph.inputs if value.is_tensor)
    where = claim_device(next((kind for kind in kinds if kind != "cpu"), "cpu") if device is None else device, rank)
    if must_start:
        dist.init_process_group(backend_for(where))
    return RankProgram(program, _make_groups(program, mesh, rank, where), where, micro_batches)


def _make_groups(program: Program, mesh: Mesh, rank: int, device: torch.device) -> ProcessGroups:
    match program.annotations[record.RANK_KEY].get("pipeline"):
        case None:
            return ProcessGroups(mesh, rank, device)
        case {"axis": str(name), "sends": list(sends)} if name in mesh.names:
            return StageGroups(mesh, rank, device, mesh.names.index(name), sends)
    raise BadInput(f"{program.label}: the record of its pipeline is damaged")


def _mesh_of(folder: Path, manifest: Mapping[str, Any]) -> Mesh:
    mesh = Mesh.from_json(manifest.get("mesh"))
    if len(manifest["files"]) != mesh.ranks:
        raise BadInput(f"the manifest of {folder} lists {len(manifest['files'])} files for the mesh {mesh}")
    return mesh


def _open(folder: Path, manifest: Mapping[str, Any], mesh: Mesh, rank: int) -> Program:
    program = storage.load(folder / manifest["files"][rank])
    if record.rank_of(program) != (rank, mesh):
        raise BadInput(f"{program.label} is not the program of rank {rank} of the mesh {mesh}")
    return program


class RankProgram:
    """Takes the original's arguments, the same on every rank, and returns its results on every rank."""

    def __init__(self, program: Program, groups: ProcessGroups, device: torch.device, micro_batches: int = 1) -> None:
        self._program, self._groups, self._device, self._micro_batches = program, groups, device, micro_batches
        self._interpreter = Interpreter(groups.overrides(), device=device)
        stored = {value: program.data_of(value) for value in program.weight_inputs}
        memory = {data.blob: data.blob.map() for data in stored.values()}
        moved = {data: tensors.to_tensor(data, memory[data.blob]).to(device) for data in stored.values()}
        self._weights = {value: moved[data] for value, data in stored.items()}
        self._written = Memory.declared(program).written_inputs()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        inputs = calls.flatten(program.in_tree, program.argument_names, args, kwargs)
        results = self._run_all(_split_batch(inputs, self._micro_batches))
        outputs = results[0] if len(results) == 1 else map(_join_batch, zip(*results, strict=True))
        return calls.unflatten(program.out_tree, iter(outputs), program.named_tuples)

    def stream(self, arguments: Iterable[Sequence[Any]]) -> list[Any]:
        """One call after another, each with these positional arguments. On a pipeline they overlap."""
        program = self._program
        results = self._run_all(
            [calls.flatten(program.in_tree, program.argument_names, args, {}) for args in arguments]
        )
        return [calls.unflatten(program.out_tree, iter(outputs), program.named_tuples) for outputs in results]

    @torch.no_grad()
    def _run_all(self, batches: Sequence[Sequence[Any]]) -> list[list[Any]]:
        for inputs in batches:
            check_inputs(self._program, inputs)
        results = list(map(self._run, batches))
        self._groups.finish()
        return results

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        program = self._program
        given = dict(zip(program.user_inputs, inputs, strict=True))
        held = self._weights | {value: move_to(self._device, item) for value, item in given.items()}
        values = Values(program)
        values.update(held)
        results = list(zip(program.outputs, self._interpreter.run_graph(program.graph, values), strict=True))
        # A functional program returns the new contents of what it mutates. One may be a view of another's old.
        if writes := [(spec.target, item.clone()) for spec, item in results if spec.kind.endswith("_mutation")]:
            targets = {program.inputs[value].target or value.name: item for value, item in held.items()}
            for target, new in writes:
                targets[target].copy_(new)
        for value in self._written.intersection(given):
            copy_back(given[value], held[value])
        return [item for spec, item in results if spec.kind == USER_OUTPUT]


def _split_batch(inputs: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """The batch is the first dim of the first input with several. Inputs of another length go to every part."""
    if count == 1:
        return [inputs]
    size = next((len(item) for item in inputs if isinstance(item, torch.Tensor) and item.dim() > 1), 0)
    if size < count:
        raise BadInput(f"a batch of {size} cannot be split into {count} micro-batches")
    are_split = [isinstance(item, torch.Tensor) and item.shape[:1] == (size,) for item in inputs]
    parts = [
        item.tensor_split(count) if split else [item] * count for item, split in zip(inputs, are_split, strict=True)
    ]
    return list(zip(*parts, strict=True))


def _join_batch(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], torch.Tensor):
        return parts[0]
    if not parts[0].dim():
        raise BadInput("an output has no batch dim, so micro-batches cannot be joined", hint="use stream(calls)")
    return torch.cat(list(parts))


def interpret(
    folder: Path,
    manifest: Mapping[str, Any],
    inputs: Sequence[Any],
    earlier: Sequence[Sequence[Any]] = (),
    *,
    agree: Callable[[Any, Any], bool],
) -> RunResult:
    """`agree` says whether two ranks' results count as the same."""
    mesh = _mesh_of(folder, manifest)
    programs = [_open(folder, manifest, mesh, rank) for rank in range(mesh.ranks)]
    check_inputs(programs[0], inputs)
    if not isinstance(split := manifest.get("split_weights", {}), dict):
        raise BadInput(f"the manifest of {folder} is malformed: split_weights is not a table")
    for items in earlier:
        programs = list(map(carry_state, programs, simulation.run(mesh, programs, items)))
    first, *others = outcomes = simulation.run(mesh, programs, inputs)
    mutated = {name: item for outcome in reversed(outcomes) for name, item in outcome.mutated.items()}
    is_piped = "pipeline" in manifest  # then a rank has only the state of its stage
    for rank, other in enumerate(others, 1):
        pairs = {f"output {at}": pair for at, pair in enumerate(zip(first.outputs, other.outputs, strict=True))}
        names = (name for name in (other.mutated if is_piped else mutated) if name not in split)
        pairs |= {name: (mutated[name], other.mutated.get(name)) for name in names}
        if differing := [name for name, pair in pairs.items() if not agree(*pair)]:
            raise RunError(f"ranks 0 and {rank} disagree on {differing[0]}")
    joined = {name: _join_parts(name, split[name], mesh, outcomes) for name in mutated if name in split}
    return RunResult(first.outputs, mutated | joined)


def _join_parts(name: str, entry: Any, mesh: Mesh, outcomes: Sequence[RunResult]) -> torch.Tensor:
    """A split buffer that the ranks wrote to, whole."""
    try:
        placements = record.from_json(entry["placements"], mesh)
        holders = {number: outcome for number, outcome in enumerate(outcomes) if name in outcome.mutated}
        whole = holders[min(holders)].mutated[name].new_zeros(entry["shape"])
        for number, outcome in holders.items():
            runs = [Rank.of(mesh, number).runs(size, dim, placements) for dim, size in enumerate(whole.shape)]
            indices = [torch.tensor([at for run in kept for at in run]) for kept in runs]
            whole[torch.meshgrid(*indices, indexing="ij")] = outcome.mutated[name]
    except (KeyError, TypeError, IndexError, RuntimeError, AssertionError) as error:
        raise BadInput(f"what the manifest says of the weight {name} does not fit the programs") from error
    return whole
