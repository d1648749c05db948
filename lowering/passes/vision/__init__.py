"""Make Qwen-VL style vision towers static."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lowering.authoring.grids.config import geometry_of
from lowering.authoring.grids.geometry import USUAL_MERGE, Grid, count_patches, read_grid, spell
from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir.program import Program
from lowering.passes.base import Changes, Choice, Fidelity, Obstacle, Pass, Phase, Trait, option
from lowering.passes.vision import record, roles
from lowering.rewrite.folding.dependence import data_dependent_nodes, foldable_nodes
from lowering.support.sections import Section, Table, plural

if TYPE_CHECKING:
    from lowering.targets.fit import Fit

_SMALL = 65536  # bytes of a constant that is never too large


@dataclass(frozen=True)
class Vision(Pass):
    """Compute all that follows from the image grid, and drop those inputs.

    With no options, the grid is that of the archive's sample inputs. Attention over segments of one length
    becomes one batched call, and a patch embedding whose kernel covers its input becomes a linear layer.
    The result is valid for that grid alone. With `grid`, the sizes are read off the samples where they can be.
    """

    name = "vision"
    fidelity = Fidelity.ROUNDING
    phase = Phase.BIND
    traits = (Trait.REWRITES, Trait.FOLDS)

    grid: str | None = option(None, "Frames, height and width of each image in patches, as in 1x6x10+2x4x4.")
    video_grid: str | None = option(None, "The same for the videos of a model that takes images too.")
    merge: tuple[int, ...] = option((), "The merge size, or one for each image.")
    window: int | None = option(None, "The side of an attention window, in pixels.")
    patch: int | None = option(None, "The side of a patch, in pixels.")
    side: int | None = option(None, "The side of the square position table.")
    config: Path | None = option(None, "A Hugging Face config.json to take those sizes from.")
    inputs: Path | None = option(None, "A safetensors file of grid tensors, by input name, to use as given.")
    bind: tuple[str, ...] = option((), "Further inputs that follow from the grid.")
    keep: tuple[str, ...] = option((), "Inputs to leave in the signature.")

    def __post_init__(self) -> None:
        """The options go into the file's history, and 1X6X10 must give the same bytes as 1x6x10."""
        for name in ("grid", "video_grid"):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, text.lower())

    def check_order(self, later: list[Pass]) -> None:
        try:
            self._grids()
            geometry_of(self.config, self.merge, self.window, self.patch, self.side)
        except BadInput as error:
            error.message = f"{self.name}: {error.message}"
            raise

    def _grids(self) -> dict[str, Grid]:
        texts = {roles.IMAGE: self.grid, roles.VIDEO: self.video_grid}
        return {modality: read_grid(text) for modality, text in texts.items() if text is not None}

    def apply(self, program: Program) -> Changes:
        from lowering.passes.vision import attention, embedding, plan
        from lowering.rewrite.folding import folder
        from lowering.rewrite.folding.storing import Policy

        geometry = geometry_of(self.config, self.merge, self.window, self.patch, self.side)
        chosen = plan.make(program, plan.Request(self._grids(), geometry, self.inputs, self.bind, self.keep))
        named = ", ".join(map(spell, chosen.grids.values()))
        rows = [(value.name, str(value.type), chosen.origins[value]) for value in chosen.leaves]
        try:
            folded = folder.fold(program, Policy(max(_SMALL, chosen.table_bytes), False), chosen.leaves, chosen.sizes)
        except CannotLower as error:
            error.message = f"the program cannot take the grid {named}: {error.message}" if named else error.message
            sides = [side for grid in chosen.grids.values() for image in grid for side in image[1:]]
            if not geometry.merge and any(side % USUAL_MERGE for side in sides):
                error.hint = f"heights and widths must divide by the merge size, which is {USUAL_MERGE} in most towers"
            raise
        calls = attention.batch_segments(program)
        linear, unchanged = embedding.linearise(program)
        if calls.before or linear:
            folder.sweep(program)
        record.write(program, chosen.grids)
        remaining = data_dependent_nodes(program.graph)
        done = [f"bound {plural(len(rows), 'input')} for the grid {named}" if named else "found no grid to bind"]
        done.append(f"folded {plural(folded.counts['nodes'], 'node')}")
        if calls.before:
            done.append(f"batched {calls.before:,} attention calls into {calls.after:,}")
        if linear:
            done.append(f"made {plural(linear, 'patch embedding')} linear")
        return Changes(
            "; ".join(done),
            counts={
                "inputs": len(rows),
                **folded.counts,
                "attention_before": calls.before,
                "attention_after": calls.after,
                "patch_embeddings": linear,
            },
            tables=[Table("Bound inputs", ("input", "type", "from"), rows)] if rows else [],
            data={"grids": record.as_json(chosen.grids), "bound": [row[0] for row in rows]},
            left=[
                *(Problem(f"{node.site.op} depends on more than the grid", node.site) for node in remaining),
                *folded.left,
                *unchanged,
            ],
            warnings=chosen.warnings,
            fidelity=Fidelity.EXACT if folded.is_exact and not (calls.before or linear) else None,
        )

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        if not (grids := record.read(program)):
            return None
        lines = [f"{name} = {spell(grid)} ({count_patches(grid):,} patches)" for name, grid in grids.items()]
        caution = "The program is valid for this grid alone: it cannot tell another with as many patches."
        return Section("Vision", [*lines, caution], data={"grids": record.as_json(grids)})

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        labels = roles.labels(program)
        has_grid = any(map(roles.is_grid, labels.values()))
        if has_grid and (count := len(data_dependent_nodes(program.graph))):
            return [Obstacle(f"{plural(count, 'data-dependent op')} and an image grid as input", cls.name)]
        names = [value.name for value, label in labels.items() if label.role and label.is_of_vision and value.is_tensor]
        if not names or record.read(program):
            return []
        what = f"a vision tower with grid tensors as inputs ({', '.join(names)})"
        if has_grid:
            return [Obstacle(what, cls.name)]
        return [Obstacle(f"{what} but no grid: write its own for TxHxW", f"{cls.name}:grid=TxHxW")]

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        labels = roles.labels(fit.program) if fit.objections else {}
        if not any(map(roles.is_grid, labels.values())) or not (nodes := data_dependent_nodes(fit.program.graph)):
            return None
        bound = [value for value, label in labels.items() if roles.is_grid(label) or label.role]
        reason = f"a vision tower with {plural(len(nodes), 'data-dependent op')}"
        caution = "the result holds for the sample's image grid alone"
        return Choice(cls(), f"{reason}; {caution}", foldable_nodes(fit.program, bound))
