from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lowering.analysis.sharding import record
from lowering.analysis.sharding.placements import is_split
from lowering.analysis.sharding.transfers import Move, draws_of, traffic_of
from lowering.errors import BadInput, CannotLower
from lowering.ir.bundle import Bundle
from lowering.ir.program import Program
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.passes.partition.devices import drop_ordinals
from lowering.passes.partition.ranks import RankBuilder
from lowering.rewrite.cutting import pipelines
from lowering.support.sections import Section, plural


@dataclass(frozen=True)
class Partition(Pass):
    """Write a program for each rank of the mesh that `shard` recorded.

    -o DIR gets rank0.pt2, rank1.pt2, ... and manifest.json. Each program holds its rank's slices of the weights,
    takes the original's inputs and returns its outputs. Run them under torch.distributed, with
    `lowering.runtime.load(DIR)`, or with stock `torch.export.load` if the mesh has one axis.
    """

    name = "partition"
    fidelity = Fidelity.ROUNDING
    phase = Phase.SPLIT
    traits = (Trait.REWRITES,)
    writes_folder = True

    wide_sums: bool = option(True, "Make and send the partial sums of float16 and bfloat16 in float32.")

    def apply(self, program: Program) -> Changes:
        record.refuse_rank(program)
        if (mesh := record.mesh_of(program)) is None:
            raise BadInput(f"{program.label} has no placements", hint="put -p shard:mesh=tp2,plan=auto before it")
        drop_ordinals(program)
        axis = record.pipeline_of(program, mesh)
        stages = {} if axis is None else pipelines.cut(program, mesh.sizes[axis])
        completion = record.complete_again(program, mesh)
        record.erase(program)
        traffic = traffic_of(completion)
        moves = Counter(transfer.move.value for transfer in traffic.transfers if transfer.move.is_collective)
        moves.update(Move.BROADCAST.value for _, _, axes in draws_of(completion) for _ in axes)
        collectives = dict(sorted(moves.items()))
        weights = [value for value in program.weight_inputs if value.is_tensor and is_split(completion.of(value))]
        readers = Counter(program.inputs[value].target for value in program.weight_inputs)
        if twice := [name for value in weights if readers[name := program.inputs[value].target] > 1]:
            raise CannotLower(f"several inputs read the weight {twice[0]}, and a rank stores one slice under a name")

        piped = {} if axis is None else {"pipeline": mesh.names[axis]}

        def programs() -> Iterator[tuple[str, Program]]:
            for rank in range(mesh.ranks):
                yield (
                    f"rank{rank}.pt2",
                    RankBuilder(completion, traffic, rank, stages, wide_sums=self.wide_sums).build(),
                )

        def manifest() -> dict[str, Any]:
            split = {}
            for value in weights:
                placements = record.to_json(completion.of(value))
                split[program.inputs[value].target] = {"shape": value.tensor.shape, "placements": placements}
            return {"mesh": mesh.to_json(), "collectives": collectives, "split_weights": split} | piped

        listed = ", ".join(f"{count:,} {op}" for op, count in collectives.items()) or "no collective"
        shared = "each with" if axis is None else f"in {mesh.sizes[axis]} stages, which between them have"
        return Changes(
            f"{plural(mesh.ranks, 'program')} on the mesh {mesh}, {shared} {listed}",
            counts={"ranks": mesh.ranks, "collectives": moves.total(), "split_weights": len(weights)},
            data={"mesh": mesh.to_json(), "collectives": collectives},
            bundle=Bundle(self.name, programs, manifest),
        )

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        if (found := record.rank_of(program)) is None:
            return None
        rank, mesh = found
        return Section("Partition", [f"rank {rank} of the mesh {mesh}"], data={"rank": rank, "mesh": mesh.to_json()})
