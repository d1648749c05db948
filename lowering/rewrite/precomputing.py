"""Make a value that follows from weights a weight itself. It is computed as the file is written, and then let go."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lowering.archive.blobs import Bytes, ComputedBlob
from lowering.bridge import tensors
from lowering.bridge.interpreter import Interpreter, Values
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.program import Data, InputKind, Program
from lowering.ir.types import TensorType


def _copy_behind(value: Value, graph: Graph, mapping: dict[Value, Any]) -> None:
    if value in mapping:
        return
    node: Node | None = value.producer
    if node is None:
        mapping[value] = Value(graph, value.name, value.type)
        return
    for operand in node.operands:
        _copy_behind(operand, graph, mapping)
    graph.copy_node(node, mapping)


def find_sources(value: Value) -> list[Value]:
    """The inputs of the graph that it is computed from, those of first operands first."""
    if value.producer is None:
        return [value]
    return list(dict.fromkeys(source for operand in value.producer.operands for source in find_sources(operand)))


def store(program: Program, value: Value, name: str) -> Value:
    """The new buffer. It has no user yet."""
    graph, mapping = Graph(), dict[Value, Any]()
    _copy_behind(value, graph, mapping)
    graph.outputs = [mapping[value]]
    contents = {mapping[source]: program.data_of(source) for source in find_sources(value)}

    def produce() -> Iterator[Bytes]:
        values = Values()
        values.update({source: tensors.to_tensor(data) for source, data in contents.items()})
        yield tensors.bytes_of(Interpreter().run_graph(graph, values)[0])

    dense = TensorType.dense(value.tensor.dtype, value.tensor.shape, value.tensor.device)
    return program.add_weight(name, Data(dense, ComputedBlob(dense.nbytes, produce)), InputKind.BUFFER)
