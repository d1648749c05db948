"""The stages as files, and the manifest that says how they fit together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lowering.ir.graph import Arg, Value
from lowering.ir.program import USER_OUTPUT, Program
from lowering.rewrite.cutting import regions
from lowering.rewrite.cutting.flow import Flow
from lowering.rewrite.cutting.programs import cut_out


class Stages:
    def __init__(self, flow: Flow, opened: regions.Regions) -> None:
        self._flow, self._opened = flow, opened
        self.files = [f"stage{at}.pt2" for at in range(len(flow.stages))]

    def programs(self) -> Iterator[tuple[str, Program]]:
        for name, stage in zip(self.files, self._flow.stages, strict=True):
            yield name, cut_out(self._flow, stage, self._opened)

    def manifest(self, original: Program, notes: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """`notes` has further fields for each stage."""
        whole, flow = self._flow.program, self._flow
        by_target = {whole.inputs[value].target or value.name: value for value in (*whole.user_inputs, *flow.state)}
        specs = [spec for spec in whole.outputs if spec.kind != "token"]
        results = list(zip(specs, _names(flow.results), strict=True))
        return {
            "call": {
                "arguments": original.argument_names,
                "inputs": original.in_tree.dumps(),
                "outputs": original.out_tree.dumps(),
                "named_tuples": whole.named_tuples,
            },
            "stages": [
                {"file": name, **note, "inputs": _names(stage.inputs), "outputs": _names(stage.outputs)}
                for name, note, stage in zip(self.files, notes, flow.stages, strict=True)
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
