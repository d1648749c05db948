from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Literal

from lowering.errors import BadInput
from lowering.ir.program import Program, stored_bytes
from lowering.ir.types import DType
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.passes.cast.report import changes_of, error_bound
from lowering.support.sections import plural, size_text

if TYPE_CHECKING:
    from lowering.passes.cast.layers import Tie

_USUAL_GROUP = 32


@dataclass(frozen=True)
class Cast(Pass):
    """Store the weights of linear, convolution and embedding layers in a smaller dtype.

    Each weight is cast up again where it is used, so the program computes in the dtype that it did; an embedding
    casts only the rows that it gathered. Tied weights stay tied. A weight that the storage dtype cannot hold is
    left as it is, and named. The results change: --verify measures by how much.
    """

    name = "cast"
    fidelity = Fidelity.LOSSY
    phase = Phase.WEIGHTS
    traits = (Trait.REWRITES, Trait.ADDS_VALUES)

    storage: Literal["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "int8", "int4"] = option(
        "float8_e4m3fn", "The dtype that the weights are stored in."
    )
    scale: Literal["channel", "none"] | None = option(
        None, "Scale each output channel (the default for float8), or round weights and biases as diffusers does."
    )
    group: int | None = option(None, "For integers: how many weights of a channel share a scale. 32 for int4.")
    only: tuple[str, ...] = option((), "Cast only these modules: path globs, or kinds such as @attention.")
    skip: tuple[str, ...] = option((), "Leave these modules too: path globs, or kinds such as @embedding.")
    default_skip: bool = option(True, "Leave norms, position and patch embeddings, proj_in and proj_out.")

    def __post_init__(self) -> None:
        if self.group is not None and (not self.bits or self.group < 2 or self.scale):
            raise BadInput("cast: group takes 2 or more weights, with storage=int8 or int4 and without scale")
        if self.bits and self.scale == "none":
            raise BadInput(f"cast: {self.storage} needs a scale")

    @property
    def bits(self) -> int:
        """Of an integer storage; 0 for a float."""
        return {"int8": 8, "int4": 4}.get(self.storage, 0)

    @property
    def group_size(self) -> int | None:
        return self.group or (_USUAL_GROUP if self.bits == 4 and not self.scale else None)

    @property
    def is_scaled(self) -> bool:
        return self.scale == "channel" if self.scale else bool(self.bits) or self.storage.startswith("float8")

    def apply(self, program: Program) -> Changes:
        from lowering.passes.cast.layers import Layers

        before = stored_bytes(program.weights.values())
        layers = Layers(program, self.only, self.skip, self.default_skip)
        ties = layers.ties()
        sizes = {tie: tie.values[0].tensor.nbytes for tie in ties}
        chosen, ungrouped = [tie for tie in ties if not tie.reason], list[str]()
        errors = self._quantize_all(program, chosen, ungrouped) if self.bits else self._narrow_all(program, chosen)
        weights = len(errors)
        if not self.is_scaled:
            errors |= self._narrow_all(program, layers.biases(list(errors), ties))
        kept = {tie: size for tie, size in sizes.items() if tie not in errors}
        changes = changes_of(self.storage, self.is_scaled, layers, errors, kept)
        after = stored_bytes(program.weights.values())
        changes.counts = {
            "weights": weights,
            "biases": len(errors) - weights,
            "bytes_before": before,
            "bytes_after": after,
            "bytes_saved": before - after,
        }
        if self.group_size:
            changes.data |= {"scale": "group", "group": self.group_size}
        if ungrouped:
            count, reason = plural(len(ungrouped), "weight"), f"group={self.group_size} does not divide their rows"
            changes.warnings.append(f"{count}, such as {ungrouped[0]}, got a scale for each channel: {reason}")
        if not weights:
            changes.fidelity = Fidelity.EXACT
            changes.warnings.append("no weight was cast")
            return changes
        changes.error_bound = error_bound(self.storage, weights)
        changes.summary = (
            f"stored {plural(weights, 'weight')} as {self.storage}, {'scaled' if self.is_scaled else 'unscaled'}: "
            f"{size_text(before)} to {size_text(after)}, {size_text(before - after)} saved"
        )
        return changes

    def _quantize_all(self, program: Program, ties: list[Tie], ungrouped: list[str]) -> dict[Tie, float]:
        """Like `_narrow_all`. `ungrouped` gains the names of the weights that could not have groups."""
        from lowering.passes.cast import dequantizing
        from lowering.passes.cast.conversion import OutOfRange
        from lowering.rewrite.editor import Editor

        errors = {}
        with Editor(program) as editor:
            for tie in ties:
                stored, channels = program.data_of(tie.values[0]).type, tie.channels or ()
                grid = dequantizing.grid_of(stored, channels, self.bits, self.group_size)
                if prod(grid.stored_shape) + prod(grid.scales_shape) * stored.dtype.itemsize >= stored.nbytes:
                    tie.reason = "would be no smaller"
                    continue
                try:
                    errors[tie] = dequantizing.narrow(editor, tie.values, channels, grid)
                except OutOfRange as error:
                    tie.reason, tie.is_obstacle = str(error), True
                if tie in errors and grid.group > (self.group_size or grid.group):
                    ungrouped.append(program.inputs[tie.values[0]].target)
        return errors

    def _narrow_all(self, program: Program, ties: list[Tie]) -> dict[Tie, float]:
        """The relative error of each tensor that was narrowed. The others are given a reason."""
        from lowering.passes.cast.conversion import OutOfRange
        from lowering.passes.cast.narrowing import narrow, narrowed_bytes
        from lowering.rewrite.editor import Editor

        errors, storage, editor = {}, DType[self.storage], Editor(program)
        for tie in ties:
            channels = tie.channels if self.is_scaled else None
            if narrowed_bytes(program, tie.values[0], storage, channels) >= tie.values[0].tensor.nbytes:
                tie.reason = "would be no smaller"
                continue
            try:
                errors[tie] = narrow(editor, tie.values, storage, channels)
            except OutOfRange as error:
                tie.reason, tie.is_obstacle = str(error), True
        return errors
