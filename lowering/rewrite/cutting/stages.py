"""A whole program as stages: their files, and the manifest that says how they fit together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lowering.errors import CannotLower
from lowering.ir import signature
from lowering.ir.annotation_keys import LENT_STATE
from lowering.ir.graph import Arg, Value
from lowering.ir.program import USER_OUTPUT, OutputSpec, Program
from lowering.rewrite.cutting import regions
from lowering.rewrite.cutting.cuts import Cutter, Piece
from lowering.rewrite.cutting.flow import Flow, Stage
from lowering.rewrite.cutting.holdings import Holdings
from lowering.rewrite.cutting.ownership import Ownership
from lowering.rewrite.cutting.programs import cut_out

_OUTPUT_KINDS = ("user_output", "token", "buffer_mutation", "parameter_mutation", "user_input_mutation")


class Uncut:
    """A flat copy of a program, ready for one call of `cut`, with the pieces that `cutter` chooses."""

    def __init__(self, program: Program) -> None:
        if odd := next((spec.kind for spec in program.outputs if spec.kind not in _OUTPUT_KINDS), None):
            raise CannotLower(f"the program has an output of the unknown kind {odd}")
        self._original, self.whole = program, program.copy()
        # A stage returns a loss or a gradient as it does any value, and nothing is written to the gradient's weight.
        self.whole.outputs = [OutputSpec() if spec.role else spec for spec in self.whole.outputs]
        signature.flatten(self.whole)
        self._opened = regions.open_all(self.whole)
        self.holdings = Holdings(self.whole)
        self.cutter = Cutter(self.whole, self.holdings)

    def cut(self, pieces: Sequence[Piece]) -> Stages:
        ownership = Ownership(self.whole, self.holdings, [piece.nodes for piece in pieces])
        flow = Flow(self.whole, self.holdings, ownership.runs, ownership.owners)
        return Stages(self._original, flow, self._opened, pieces)


class Stages:
    def __init__(self, original: Program, flow: Flow, opened: regions.Regions, pieces: Sequence[Piece]) -> None:
        self.flow, self._original, self._opened = flow, original, opened
        self.files = [f"stage{at}.pt2" for at in range(len(flow.stages))]
        self.blobs = [{flow.holdings.weights[value].blob for value in stage.weights} for stage in flow.stages]
        self.notes = [
            {"modules": list(piece.modules), "nodes": len(stage.nodes), "weight_bytes": flow.holdings.size_of(blobs)}
            for piece, stage, blobs in zip(pieces, flow.stages, self.blobs, strict=True)
        ]
        self.lent = [self._find_lent(stage) for stage in flow.stages]  # state that only the runtime keeps whole

    def _find_lent(self, stage: Stage) -> list[str]:
        """What a stage stores, and a later one writes."""
        whole, memory = self.flow.program, self.flow.holdings.memory
        state = [value for value in stage.weights if value in self.flow.state]
        inside = {node for outer in stage.nodes for graph in outer.subgraphs for node in graph.walk()}
        inside.update(stage.nodes)
        returned = {spec.target for spec in self.flow.result_specs if spec.kind != "user_input_mutation"}
        return [
            target
            for value in state
            if (target := whole.inputs[value].target) in returned or not inside.issuperset(memory.writers(value))
        ]

    def programs(self) -> Iterator[tuple[str, Program]]:
        for name, stage, lent in zip(self.files, self.flow.stages, self.lent, strict=True):
            program = cut_out(self.flow, stage, self._opened)
            if lent:
                program.annotate(LENT_STATE, {"version": 1, "weights": lent})
            yield name, program

    def manifest(self) -> dict[str, Any]:
        original, whole, flow = self._original, self.flow.program, self.flow
        by_target = {whole.inputs[value].target or value.name: value for value in (*whole.user_inputs, *flow.state)}
        results = list(zip(flow.result_specs, _names(flow.results), strict=True))
        return {
            "call": {
                "arguments": original.argument_names,
                "inputs": original.in_tree.dumps(),
                "outputs": original.out_tree.dumps(),
                "named_tuples": whole.named_tuples,
            },
            "stages": [
                {
                    "file": name,
                    **note,
                    "inputs": _names(stage.inputs),
                    "outputs": _names(stage.outputs),
                    "state": _names([value for value in stage.weights if value in flow.state]),
                }
                for name, note, stage in zip(self.files, self.notes, flow.stages, strict=True)
            ],
            "types": {value.name: str(value.type) for stage in flow.stages for value in stage.inputs},
            "state": {value.name: whole.inputs[value].target for value in flow.state},
            "mutated_inputs": _names(flow.holdings.written_inputs),
            "writes": [
                {"from": name, "to": by_target[spec.target].name} for spec, name in results if spec.kind != USER_OUTPUT
            ],
            "outputs": [name for spec, name in results if spec.kind == USER_OUTPUT],
        }


def _names(values: Sequence[Arg]) -> list[str]:
    """An output that is a literal, such as None, is named after its position. No value's name has a space."""
    return [value.name if type(value) is Value else f"output {at}" for at, value in enumerate(values)]
