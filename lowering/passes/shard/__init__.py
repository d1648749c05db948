from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lowering.analysis.sharding import record
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import is_split
from lowering.errors import BadInput, CannotLower
from lowering.ir.program import Program
from lowering.passes.base import Changes, Fidelity, Obstacle, Pass, Phase, Trait, option
from lowering.passes.options import Size
from lowering.passes.shard import abridging, markers, report, roles
from lowering.passes.shard.run import Request, Run, fit_memory
from lowering.support.sections import Section, plural

# Why a pass with one of these traits cannot follow, in this run or a later one. For any other, `reconcile` is enough.
_HARMS = {
    Trait.ADDS_VALUES: "it adds values, which would have no placement",
    Trait.CHANGES_SHAPES: "it changes the shapes that the placements refer to",
    Trait.FOLDS: "it does not fold nodes that have a placement",
}


def _find_harm(step: Pass) -> str | None:
    return next((harm for trait, harm in _HARMS.items() if trait in type(step).traits), None)


@dataclass(frozen=True)
class Shard(Pass):
    """Remove shard markers, and give every value a placement on a mesh of ranks.

    Marks come from `lowering.shard_tensor` in the model, from a plan file, or from plan=auto, which searches for
    the plan with the least weight on a rank, and splits the batch on a dp axis. The program still runs on one
    device, with the same results. `partition` then writes a program for each rank.
    """

    name = "shard"
    fidelity = Fidelity.EXACT
    phase = Phase.PLACEMENTS

    mesh: tuple[str, ...] = option(
        (), "The axes and their sizes: tp2, or dp2+tp2. By default, the markers' or the plan's."
    )
    plan: tuple[Literal["auto"], Path] | Path | Literal["auto"] | None = option(
        None, "auto, or a TOML or JSON file of patterns and placements, or both."
    )
    unmatched: Literal["error", "skip"] = option("error", "What to do with a pattern of the plan that names nothing.")
    memory: Size | None = option(None, "The most that a rank may need. plan=auto then finds the quickest that fits.")
    experts: str | None = option(None, "The axis along which a rank holds only its experts.")
    context: str | None = option(None, "The axis along which the sequence is split.")
    pipeline: str | None = option(None, "The axis whose ranks get consecutive blocks.")

    def __post_init__(self) -> None:
        if self.memory is not None and self.memory < 1:
            raise BadInput(f"shard: memory takes a size above zero, not {self.memory}")

    @property
    def _roles(self) -> dict[str, str]:
        return {role: name for role in ("experts", "context", "pipeline") if (name := getattr(self, role))}

    def check_order(self, later: list[Pass]) -> None:
        if self.mesh:
            roles.assign(Mesh.parse(self.mesh), self._roles)
        for step in later:
            if harm := _find_harm(step):
                raise BadInput(f"{step.name} cannot follow shard: {harm}", hint=f"put -p {step.name} before -p shard")

    def apply(self, program: Program) -> Changes:
        mesh = Mesh.parse(self.mesh) if self.mesh else None
        parts = self.plan if isinstance(self.plan, tuple) else (self.plan,)
        file = next((part for part in parts if isinstance(part, Path)), None)
        request = Request(mesh, file, "auto" in parts, self.unmatched == "skip", self._roles)
        return Run(program, request).complete() if self.memory is None else fit_memory(program, request, self.memory)

    @classmethod
    def abridge(cls, annotation: Any) -> str | None:
        return abridging.abridge(annotation)

    @classmethod
    def make_way(cls, program: Program, step: Pass) -> None:
        if (harm := _find_harm(step)) and not step.is_idle(program):
            hint = f"start from the program before shard, and put -p {step.name} before -p shard"
            raise CannotLower(f"the program is sharded, and {harm}", hint=hint)

    @classmethod
    def reconcile(cls, program: Program) -> list[str]:
        if (mesh := record.mesh_of(program)) is not None and record.unplaced(program):
            record.write(record.complete_again(program, mesh))
        return []

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        if (mesh := record.mesh_of(program)) is None:
            return None
        placements = record.input_placements(program, mesh)
        weights = [placements[value] for value in placements if program.inputs[value].target]
        line = f"mesh {mesh}: {sum(map(is_split, weights)):,} of {plural(len(weights), 'weight')} split"
        return Section("Sharding", [line], data=report.placements_data(program, mesh, placements))

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        count = len(markers.nodes_in(program))
        return [Obstacle(plural(count, "shard marker"), cls.name)] if count else []
