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

_OUTPUT_KINDS = ("user_output", "token", "buffer_mutation", "parameter_mutation", "user_input_mutation")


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

    def __post_init__(self) -> None:
        if self.blocks is not None and self.blocks < 1:
            raise BadInput(f"offload: blocks must be at least 1, not {self.blocks}")
        if self.blocks is not None and self.level == "leaf":
            raise BadInput("offload: level=leaf cuts between layers, so it takes no blocks", hint="give one of them")
        if self.max_bytes is not None:
            _read_limit(self.max_bytes)

    def apply(self, program: Program) -> Changes:
        from lowering.ir import signature
        from lowering.ir.bundle import Bundle
        from lowering.ir.program import OutputSpec
        from lowering.passes.offload.cuts import Cutter
        from lowering.passes.offload.stages import Stages
        from lowering.rewrite.cutting import regions
        from lowering.rewrite.cutting.flow import Flow
        from lowering.rewrite.cutting.holdings import Holdings

        if odd := next((spec.kind for spec in program.outputs if spec.kind not in _OUTPUT_KINDS), None):
            raise CannotLower(f"the program has an output of the unknown kind {odd}")
        whole = program.copy()
        # A stage returns a loss or a gradient as it does any value, and nothing is written to the gradient's weight.
        whole.outputs = [OutputSpec() if spec.role else spec for spec in whole.outputs]
        signature.flatten(whole)
        opened = regions.open_all(whole)
        holdings = Holdings(whole)
        cutter = Cutter(whole, holdings)
        limit = None if self.max_bytes is None else _read_limit(self.max_bytes)
        by_layer = self.level == "leaf"
        if not by_layer and limit is None and not cutter.structure.stacks:
            raise CannotLower("no stack of blocks was found", hint="level=leaf and max_bytes=SIZE cut between layers")
        blocks = self.blocks or (None if by_layer or limit else 1)
        pieces = cutter.stages(by_layer=by_layer, blocks=blocks, max_bytes=limit)
        flow = Flow(whole, holdings, [piece.nodes for piece in pieces])
        stages = Stages(flow, opened)
        held = [{holdings.weights[value].blob for value in stage.weights} for stage in flow.stages]
        notes = [
            {"modules": list(piece.modules), "nodes": len(stage.nodes), "weight_bytes": holdings.size_of(blobs)}
            for piece, stage, blobs in zip(pieces, flow.stages, held, strict=True)
        ]
        stored = set().union(*held)
        changes = changes_of(stages.files, notes, holdings.size_of(stored))
        unread = {weight.blob for weight in holdings.weights.values()} - stored
        changes.counts["unused_bytes"] = unused = holdings.size_of(unread)
        changes.counts["state_bytes"] = holdings.size_of(stored & holdings.state.keys())
        changes.summary += f"; left out {size_text(unused)} that nothing reads" if unused else ""
        if lost := sorted(program.annotations.keys() - {"history"}):
            changes.warnings.append(f"the stages lack what {', '.join(lost)} recorded of the program as a whole")
        changes.bundle = Bundle(self.name, stages.programs, lambda: stages.manifest(program, notes))
        return changes


def _read_limit(text: str | int) -> int:
    with suppress(ValueError):
        if (size := read_size(str(text))) > 0:
            return size
    raise BadInput(f"offload: max_bytes takes a size above zero, such as 500MB or 2GiB, not {text!r}")
