"""A digest of the graph and its records, which tells whether either changed after the records were written.

It leaves out what `prune` drops and what a stock load and save may respell: dead nodes, unused weights,
names, strides and the expressions of dynamic sizes.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from lowering.analysis import liveness
from lowering.errors import Problem
from lowering.ir.codec.text import without
from lowering.ir.graph import Arg, Graph, Node, Value
from lowering.ir.program import Program
from lowering.passes.qdq import records


class State(Enum):
    NONE = auto()
    ANNOTATED = auto()
    OUTDATED = auto()  # annotated, then changed: the Q/DQ nodes still tell the truth
    FOLDED = auto()
    BROKEN = auto()  # folded, then changed


def state(program: Program) -> State:
    record = records.of_graph(program.graph)
    found = [records.of(node) for node in program.graph.walk() if records.KEY in node.annotations]
    if not record and not found:
        return State.NONE
    is_intact = "seal" in record and record["seal"] == digest(program, set(liveness.dead_nodes(program)))
    if record.get("mode") in ("fold", "broken") or any("restore" in entry for entry in found):
        return State.FOLDED if is_intact else State.BROKEN
    return State.ANNOTATED if is_intact else State.OUTDATED


def digest(program: Program, dead: Collection[Node]) -> str:
    nodes = [node for node in program.graph.walk() if node not in dead]
    graphs = [program.graph, *(graph for node in nodes if node.op.startswith("higher_") for graph in node.subgraphs)]
    labels: dict[Value, Any] = {value: program.inputs[value].target for value in program.weight_inputs}
    numbered = [*program.user_inputs, *(value for graph in graphs[1:] for value in graph.inputs)]
    numbered += (value for node in nodes for value in node.results)
    labels |= {value: number for number, value in enumerate(numbered)}

    def spell(item: Any) -> Any:
        if type(item) is Value:
            return {
                "value": labels.get(item),
                "type": item.is_tensor and [item.tensor.dtype, records.static_shape(item)],
            }
        return "graph" if type(item) is Graph else str(item)

    def literal(arg: Arg) -> Any:
        if type(arg) is tuple:
            return [literal(item) for item in arg]
        return int(arg) if type(arg) is float and arg.is_integer() else arg

    encode, hashed = json.JSONEncoder(default=spell, sort_keys=True, check_circular=False).encode, hashlib.sha256()
    for node in (*nodes, *(graph.sink for graph in graphs)):
        arguments = sorted(((given.name, literal(given.value)) for given in node.arguments), key=lambda pair: pair[0])
        hashed.update(encode([node.op, arguments, node.results, without(records.of(node), "seal")]).encode())
    return hashed.hexdigest()[:32]


def suspects(program: Program) -> list[Problem]:
    """The nodes whose own record shows that they are not what it was written for."""
    problems = []
    for node in program.graph.walk():
        if (record := records.of(node)) and record.get("op") != node.op:
            problems.append(Problem(f"{node.site.op} has the record of {str(record.get('op'))[:80]}", node.site))
    return problems
