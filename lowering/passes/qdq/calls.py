"""A removed Q or DQ node as data, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lowering.ir.codec import edge
from lowering.ir.codec.text import checked, decode_float, encode_float, identifier
from lowering.ir.expressions import Dim
from lowering.ir.graph import Arg, Argument, Graph, Node, Value, map_values, op_of
from lowering.ir.ops import families
from lowering.ir.types import DType, TensorType
from lowering.passes.qdq.records import Record

_REMOVED = "$removed"


def encode(node: Node, numbers: Mapping[Value, int]) -> Record:
    """`numbers` gives the place of each removed node's result in the graph's list of them."""

    def refer(value: Value) -> Any:
        return {_REMOVED: numbers[value]} if value in numbers else value

    def argument(arg: Arg) -> Any:
        if type(arg) is tuple:
            return [argument(item) for item in arg]
        if type(arg) is DType:
            return {"dtype": arg.value}
        return {"float": encode_float(arg)} if type(arg) is float else map_values(arg, refer)

    tensor_type = node.result.tensor
    is_static = all(type(stride) is int for stride in tensor_type.strides)
    return {
        "name": node.result.name,
        "target": node.target,
        "arguments": [
            [edge.spelling(given.name), argument(given.value), bool(given.keyword)] for given in node.arguments
        ],
        "dtype": tensor_type.dtype.value,
        "requires_grad": tensor_type.requires_grad,
        **({"strides": list(tensor_type.strides)} if is_static else {"axis_order": list(tensor_type.axis_order)}),
        "metadata": dict(node.metadata),
        "annotations": map_values(dict(node.annotations), refer),
    }


def decode(graph: Graph, entry: Record, earlier: Sequence[Value], taken: set[str]) -> Node:
    """The node, not yet in the graph and without its annotations. It has its old name unless that is `taken`."""

    def argument(raw: Any) -> Arg:
        if type(raw) is list:
            return tuple(argument(item) for item in raw)
        if type(raw) is not dict:
            return raw
        if "dtype" in raw:
            return DType(raw["dtype"])
        return decode_float(raw["float"]) if "float" in raw else earlier[raw[_REMOVED]]

    if op_of(checked(entry["target"], str)) not in families.QDQ:
        raise ValueError(f"{entry['target'][:80]} is not a quantize or dequantize op")
    arguments = [
        Argument("" if key == "" else identifier(key), argument(raw), bool(named))
        for key, raw, named in entry["arguments"]
    ]
    given = checked(arguments[0].value, Value).tensor
    tensor_type = replace(
        TensorType(DType(entry["dtype"]), given.shape, _strides(entry, given), device=given.device),
        requires_grad=bool(entry["requires_grad"]),
    )
    name = identifier(entry["name"])
    name = graph.fresh_name(name) if name in taken else name
    taken.add(name)
    graph.names.add(name)
    metadata = {key: checked(text, str) for key, text in entry["metadata"].items()}
    return Node(
        entry["target"], edge.named(entry["target"], arguments), [Value(graph, name, tensor_type)], metadata, name
    )


def decode_annotations(data: Any, results: Sequence[Value]) -> Any:
    if type(data) is list:
        return [decode_annotations(item, results) for item in data]
    if type(data) is not dict:
        return data
    return results[data[_REMOVED]] if _REMOVED in data else {k: decode_annotations(v, results) for k, v in data.items()}


def _strides(entry: Record, given: TensorType) -> tuple[Dim, ...]:
    if "strides" in entry:
        return tuple(checked(stride, int) for stride, _ in zip(entry["strides"], given.shape, strict=True))
    order = entry["axis_order"]
    dense = TensorType.dense(given.dtype, [given.shape[axis] for axis in order]).strides
    return tuple(dense[order.index(axis)] for axis in range(given.rank))
