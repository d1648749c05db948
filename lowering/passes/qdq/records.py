"""The records as the file stores them. docs/qdq.md describes the format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowering.errors import BadInput, TooNew
from lowering.ir.annotation_keys import QPARAMS
from lowering.ir.codec.text import encode_float
from lowering.ir.graph import Graph, Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.passes.qdq.analysis import Analysis, Edge, Quantized, RoundTrip
from lowering.passes.qdq.params import Held, Numbers, Params

KEY = QPARAMS
VERSION = 1
Record = dict[str, Any]


def checked(record: Any) -> Record:
    """A record, or an empty one for None."""
    if record is None:
        return {}
    if type(record) is not dict or type(record.get("version")) is not int:
        raise BadInput("a quantization record is malformed: it has no version")
    if record["version"] > VERSION:
        raise TooNew("the quantization records were written by a newer lower-model")
    return record


def of(node: Node) -> Record:
    return checked(node.annotations.get(KEY))


def of_graph(graph: Graph) -> Record:
    if graph.owner is None:
        return of(graph.sink)
    return checked(next((of(node)["graph"] for node in graph if "graph" in of(node)), None))


def update(node: Node, **fields: Any) -> None:
    node.annotate(KEY, {**(of(node) or _start_record(node)), **fields})


def update_graph(graph: Graph, **fields: Any) -> None:
    """A stock save keeps no metadata of a subgraph, so its record goes on a node that `prune` cannot drop."""
    record = {"version": VERSION, **of_graph(graph), **fields}
    if graph.owner is None:
        graph.sink.annotate(KEY, record)
        return
    producers = (value.producer for value in graph.sink.operands if value.producer)
    if host := next(producers, None) or next((node for node in graph if not effects.is_pure(node)), None):
        update(host, graph=record)


def erase(program: Program) -> None:
    for node in (*program.graph.walk(), program.graph.sink):
        if KEY in node.annotations:
            node.annotate(KEY, None)


def write(analysis: Analysis, graph: Graph) -> None:
    """Record what the analysis found about the nodes that are in the graph now."""
    tensors, edges = analysis.tensors, analysis.edges

    def edges_of(node: Node) -> Record:
        return {key: encode_edge(edge) for key, edge in edges.get(node, {}).items()}

    for node in graph:
        if node in edges or any(value in tensors for value in node.results):
            results = [encode_tensor(value, tensors.get(value)) for value in node.results]
            update(node, tensors=results, edges=edges_of(node))
    inputs = [encode_tensor(value, tensors[value]) for value in graph.inputs if value in tensors]
    if inputs or graph.sink in edges:
        update_graph(graph, tensors=inputs, edges=edges_of(graph.sink))


def anchor(graph: Graph) -> None:
    """Give a record to the producer of each value that a record names, so that a reader can find it by that."""
    for value in values_in([of(node) for node in (*graph.nodes(), graph.sink)]):
        if node := value.producer:
            if KEY not in node.annotations:
                update(node)
            if node.outputs == (value,) and not node.op.startswith("higher_order."):
                node.name = value.name  # or a stock load and save would give the value the node's name


def _start_record(node: Node) -> Record:
    results = [encode_tensor(value, None) for value in node.results]
    return {"version": VERSION, "op": node.op, "tensors": results, "edges": {}}


def static_shape(value: Value) -> list[int | None] | None:
    return [size if isinstance(size, int) else None for size in value.tensor.shape] if value.is_tensor else None


def encode_tensor(value: Value, quantized: Quantized | None) -> Record:
    entry: Record = {"name": value.name, "shape": static_shape(value), "params": None}
    if quantized:
        entry |= {"params": encode_params(quantized.params, value), "origin": quantized.origin}
        if quantized.inherited:
            entry["inherited"] = encode_params(quantized.inherited, value)
    return entry


def encode_edge(edge: Edge) -> Record:
    chain = [encode_round_trip(trip, edge.source, encode_params) for trip in edge.chain]
    entry = {"source": edge.source, "chain": chain, "requantize": edge.requantizes}
    if not edge.chain:
        entry["params"] = edge.params and encode_params(edge.params, edge.source)
    return entry


def encode_round_trip(trip: RoundTrip, source: Value, encode: Callable[[Params, Value], Record]) -> Record:
    entry = encode(trip.quantize, source) | {"float_dtype": str(trip.dequantize.float_dtype)}
    return entry if trip.agrees else entry | {"dequantize": encode(trip.dequantize, source)}


def encode_params(params: Params, value: Value) -> Record:
    def numbers(which: Numbers) -> Any:
        if not isinstance(which, Held):
            return encode_float(which) if type(which) is float else which
        stored = {"weight": which.weight} if which.weight else {}
        return stored | ({"value": which.value} if which.value.graph is value.graph else {})

    entry: Record = {
        "op": params.op,
        "dtype": str(params.dtype),
        "float_dtype": str(params.float_dtype),
        "quant_min": numbers(params.quant_min),
        "quant_max": numbers(params.quant_max),
        "scale": numbers(params.scale),
        "zero_point": numbers(params.zero_point),
        "granularity": params.granularity,
    }
    if params.axes:
        entry |= {"axis": params.axis, "block_size": params.block_size(value.tensor.shape)}
    if not params.uses_all_in_order:
        sizes, strides = [axis.blocks for axis in params.axes], [axis.stride for axis in params.axes]
        entry["selection"] = {"offset": params.offset, "sizes": sizes, "strides": strides}
    return entry
