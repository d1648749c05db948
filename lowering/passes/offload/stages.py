"""Make each stage a program of its own, and describe in the manifest how they fit together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lowering.analysis import liveness
from lowering.archive.blobs import MemoryBlob
from lowering.ir.graph import Arg, Graph, Value, map_values
from lowering.ir.program import USER_OUTPUT, InputKind, InputSpec, OutputSpec, Program
from lowering.ir.trees import Tree
from lowering.passes.offload import regions
from lowering.passes.offload.flow import Flow, Stage
from lowering.passes.offload.holdings import Holdings


class Stages:
    """`whole` takes its inputs as flat positional arguments."""

    def __init__(self, whole: Program, holdings: Holdings, flow: Flow, opened: regions.Regions) -> None:
        self._whole, self._holdings, self._flow, self._opened = whole, holdings, flow, opened
        self.files = [f"stage{at}.pt2" for at in range(len(flow.stages))]

    def programs(self) -> Iterator[tuple[str, Program]]:
        for name, stage in zip(self.files, self._flow.stages, strict=True):
            yield name, self._program(stage)

    def _program(self, stage: Stage) -> Program:
        whole, graph = self._whole, Graph()
        graph.unknown = dict(whole.graph.unknown)
        specs = {value: InputSpec(InputKind.TOKEN) for value in stage.tokens}
        specs |= {value: whole.inputs[value] for value in stage.weights}
        for value in stage.inputs:
            specs[value] = whole.inputs[value] if stage is self._flow.stages[0] else InputSpec(InputKind.USER)
        graph.inputs = [Value(graph, value.name, value.type) for value in specs]
        graph.names.update(value.name for value in specs)
        mapping: dict[Value, Arg] = dict(zip(specs, graph.inputs, strict=True))
        weights = {specs[value].target: self._holdings.weights[value] for value in stage.weights}
        copies = dict(zip(stage.nodes, graph.copy_nodes(stage.nodes, mapping), strict=True))
        tokens = [_last_token(mapping[value]) for value in stage.tokens]
        graph.outputs = [*tokens, *map_values(stage.outputs, mapping.__getitem__)]
        regions.close_all(graph, {copy: self._opened[node] for node, copy in copies.items() if node in self._opened})
        program = replace(
            whole,
            graph=graph,
            inputs=dict(zip(graph.inputs, specs.values(), strict=True)),
            outputs=[OutputSpec("token")] * len(tokens) + [OutputSpec()] * len(stage.outputs),
            in_tree=Tree.of_call(len(stage.inputs)),
            out_tree=Tree.of_sequence([Tree()] * len(stage.outputs)),
            argument_names=[value.name for value in stage.inputs],
            calls=[],
            weights=weights,
            members={},
            origin=None,
        )
        if stage is not self._flow.stages[0]:
            program.guards, program.samples = [], MemoryBlob(b"")
        liveness.drop_unused_ranges(program)
        return program

    def manifest(self, original: Program, notes: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """`notes` has further fields for each stage."""
        whole, flow = self._whole, self._flow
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
            "mutated_inputs": _names(self._holdings.written_inputs),
            "writes": [
                {"from": name, "to": by_target[spec.target].name} for spec, name in results if spec.kind != USER_OUTPUT
            ],
            "outputs": [name for spec, name in results if spec.kind == USER_OUTPUT],
        }


def _names(values: Sequence[Arg]) -> list[str]:
    """An output that is a literal, such as None, is named after its position. No value's name has a space."""
    return [value.name if type(value) is Value else f"output {at}" for at, value in enumerate(values)]


def _last_token(token: Value) -> Value:
    while token.uses:
        token = next(iter(token.uses)).results[0]
    return token
