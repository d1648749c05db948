"""Make a stage a program of its own."""

from __future__ import annotations

from dataclasses import replace

from lowering.analysis import liveness
from lowering.archive.blobs import MemoryBlob
from lowering.ir.graph import Arg, Graph, Value, map_values
from lowering.ir.program import InputKind, InputSpec, OutputSpec, Program
from lowering.ir.trees import Tree
from lowering.rewrite.cutting import regions
from lowering.rewrite.cutting.flow import Flow, Stage


def cut_out(flow: Flow, stage: Stage, opened: regions.Regions) -> Program:
    """The first stage takes the whole program's inputs, and so keeps its guards and sample inputs."""
    whole, graph = flow.program, Graph()
    graph.unknown = dict(whole.graph.unknown)
    specs = {value: InputSpec(InputKind.TOKEN) for value in stage.tokens}
    specs |= {value: whole.inputs[value] for value in stage.weights}
    for value in stage.inputs:
        specs[value] = whole.inputs[value] if stage is flow.stages[0] else InputSpec(InputKind.USER)
    graph.inputs = [Value(graph, value.name, value.type) for value in specs]
    graph.names.update(value.name for value in specs)
    mapping: dict[Value, Arg] = dict(zip(specs, graph.inputs, strict=True))
    weights = {specs[value].target: flow.holdings.weights[value] for value in stage.weights}
    copies = dict(zip(stage.nodes, graph.copy_nodes(stage.nodes, mapping), strict=True))
    tokens = [_last_token(mapping[value]) for value in stage.tokens]
    written = [mapping[new] for _, new in stage.writes]
    graph.outputs = [*tokens, *written, *map_values(stage.outputs, mapping.__getitem__)]
    output_specs = [OutputSpec("token")] * len(tokens) + [spec for spec, _ in stage.writes]
    regions.close_all(graph, {copy: opened[node] for node, copy in copies.items() if node in opened})
    program = replace(
        whole,
        graph=graph,
        inputs=dict(zip(graph.inputs, specs.values(), strict=True)),
        outputs=output_specs + [OutputSpec()] * len(stage.outputs),
        in_tree=Tree.of_call(len(stage.inputs)),
        out_tree=Tree.of_sequence([Tree()] * len(stage.outputs)),
        argument_names=[value.name for value in stage.inputs],
        calls=[],
        weights=weights,
        members={},
        origin=None,
    )
    if stage is not flow.stages[0]:
        program.guards, program.samples = [], MemoryBlob(b"")
    liveness.drop_unused_ranges(program)
    return program


def _last_token(token: Value) -> Value:
    while token.uses:
        token = next(iter(token.uses)).results[0]
    return token
