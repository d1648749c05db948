from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lowering.errors import BadInput, CannotLower
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.passes.offload.report import changes_of
from lowering.passes.options import read_size
from lowering.support.sections import size_text

if TYPE_CHECKING:
    from lowering.ir.program import Program
    from lowering.rewrite.cutting.cuts import Cutter, Piece


@dataclass(frozen=True)
class Offload(Pass):
    """Cut the program into stages that each hold only their own weights.

    -o DIR gets stage0.pt2, stage1.pt2, ... and manifest.json, which says how values flow between them.
    lowering.runtime.load(DIR) runs them with one in memory while the next is read. With no option, each block
    is a stage; so are the layers before the first block, and those after the last.
    """

    name = "offload"
    fidelity = Fidelity.EXACT
    phase = Phase.SPLIT
    traits = (Trait.REWRITES,)
    writes_folder = True

    blocks: int | None = option(None, "The most blocks in a stage.")
    max_bytes: str | None = option(None, "The most weight bytes in a stage, such as 500MB or 2GiB.")
    level: Literal["block", "leaf"] = option("block", "Cut between blocks, or between single layers.")
    stages: int | None = option(None, "Cut into exactly so many stages, balanced by their weight bytes.")

    def __post_init__(self) -> None:
        if self.blocks is not None and self.blocks < 1:
            raise BadInput(f"offload: blocks must be at least 1, not {self.blocks}")
        if self.blocks is not None and self.level == "leaf":
            raise BadInput("offload: level=leaf cuts between layers, so it takes no blocks", hint="give one of them")
        if self.stages is not None and self.stages < 1:
            raise BadInput(f"offload: stages must be at least 1, not {self.stages}")
        if self.stages is not None and self.blocks is not None:
            raise BadInput("offload: stages and blocks both say where to cut", hint="give one of them")
        if self.max_bytes is not None:
            _read_limit(self.max_bytes)

    def apply(self, program: Program) -> Changes:
        from lowering.ir.bundle import Bundle
        from lowering.rewrite.cutting.stages import Uncut

        uncut = Uncut(program)
        stages, holdings = uncut.cut(self._choose_pieces(uncut.cutter)), uncut.holdings
        stored = set().union(*stages.blobs)
        changes = changes_of(stages.files, stages.notes, holdings.size_of(stored))
        unread = {weight.blob for weight in holdings.weights.values()} - stored
        changes.counts["unused_bytes"] = unused = holdings.size_of(unread)
        changes.counts["state_bytes"] = holdings.size_of(stored & holdings.state.keys())
        changes.summary += f"; left out {size_text(unused)} that nothing reads" if unused else ""
        if lost := sorted(program.annotations.keys() - {"history"}):
            changes.warnings.append(f"the stages lack what {', '.join(lost)} recorded of the program as a whole")
        changes.warnings += (
            f"a later stage writes {', '.join(lent)} of {name}, so that stage cannot be converted by itself"
            for name, lent in zip(stages.files, stages.lent, strict=True)
            if lent
        )
        changes.bundle = Bundle(self.name, stages.programs, stages.manifest)
        return changes

    def _choose_pieces(self, cutter: Cutter) -> list[Piece]:
        limit = None if self.max_bytes is None else _read_limit(self.max_bytes)
        by_layer = self.level == "leaf"
        if self.stages is not None:
            return cutter.balanced(self.stages, by_layer=by_layer, max_bytes=limit)
        if not by_layer and limit is None and not cutter.structure.stacks:
            hint = "level=leaf, max_bytes=SIZE and stages=N cut between layers"
            raise CannotLower("no stack of blocks was found", hint=hint)
        blocks = self.blocks or (None if by_layer or limit else 1)
        return cutter.stages(by_layer=by_layer, blocks=blocks, max_bytes=limit)


def _read_limit(text: str | int) -> int:
    with suppress(ValueError):
        if (size := read_size(str(text))) > 0:
            return size
    raise BadInput(f"offload: max_bytes takes a size above zero, such as 500MB or 2GiB, not {text!r}")
