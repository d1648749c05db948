"""Put the removed Q/DQ nodes back where they were."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from lowering.analysis import liveness
from lowering.errors import BadInput
from lowering.ir.codec.text import reading
from lowering.ir.graph import Arg, Graph, Node, Value
from lowering.ir.program import Program
from lowering.ir.validation import Invalid, validate
from lowering.passes.qdq import calls, records


def restore(program: Program) -> int:
    """Undo a fold whose seal is intact, leave no records, and return how many nodes came back."""
    dead = set(liveness.dead_nodes(program))
    with reading("the record of a folded Q/DQ node"):
        count = sum(_restore(graph, dead) for graph in program.graph.graphs() if graph.owner not in dead)
    records.erase(program)
    try:
        validate(program)
    except Invalid as error:
        raise BadInput(f"the quantization records do not fit the graph: {error}") from error
    return count


def _restore(graph: Graph, dead: Collection[Node]) -> int:
    record, nodes = records.of_graph(graph), graph.nodes()
    entries = record.get("removed", [])
    followers = [graph.first, *(node.next for node in nodes if node not in dead)]
    taken = {value.name for value in graph.values()} | {node.name for node in nodes}
    results: list[Value] = []
    restored = []
    for entry in entries:
        restored.append(graph.insert(calls.decode(graph, entry, results, taken), followers[entry["after"]]))
        results.append(restored[-1].result)
    for node, entry in zip(restored, entries, strict=True):
        for key, data in entry["annotations"].items():
            node.annotate(key, calls.decode_annotations(data, results))
    for node, keys in (
        *((user, records.of(user).get("restore")) for user in nodes),
        (graph.sink, record.get("restore")),
    ):
        if keys:
            _rewire(node, {key: results[number] for key, number in keys.items()})
    graph.remove(*(node for node in nodes if records.of(node).get("stand_in")))
    return len(entries)


def _rewire(node: Node, operands: Mapping[str, Value]) -> None:
    """The keys are those of `analysis.slots`."""

    def change(key: str, arg: Arg) -> Any:
        if type(arg) is tuple:
            return tuple(change(f"{key}[{index}]", item) for index, item in enumerate(arg))
        if type(arg) is dict:
            return {name: change(f"{key}[{name}]", item) for name, item in arg.items()}
        return operands.get(key, arg) if type(arg) is Value else arg

    node.arguments = [
        argument._replace(value=change(argument.name or str(at), argument.value))
        for at, argument in enumerate(node.arguments)
    ]
