"""Graphs and their nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering.archive import limits
from lowering.ir.codec import arguments, custom
from lowering.ir.codec.text import checked, identifier, variant, without
from lowering.ir.codec.types import TensorCodec, decode_number, encode_number
from lowering.ir.graph import Arg, Argument, Graph, Node, Value
from lowering.ir.types import LiteralType, ObjectType, ScalarType, TensorType, Type

_SCALAR_TABLES: dict[str, Any] = {"sym_int_values": "int", "sym_bool_values": "bool", "sym_float_values": "float"}
_TABLES = ("tensor_values", *_SCALAR_TABLES, "custom_obj_values")
_KEYWORD = {1: False, 2: True}
_KIND = {False: 1, True: 2}
_WRAPPER = "$wrapper"  # in `Graph.unknown`: the other fields of the argument that holds a subgraph


class GraphDecoder:
    def __init__(self, tensors: TensorCodec, name: str = "", depth: int = 0) -> None:
        if depth > limits.NESTING:
            raise ValueError(f"subgraphs are nested more than {limits.NESTING} deep")
        self.graph = Graph(name)
        self.values: dict[str, Value] = {}
        self._tensors, self._depth = tensors, depth
        self._types: dict[str, Type] = {}
        self._targets: dict[str, str] = {}
        self._texts: dict[str, str] = {}

    def decode(self, raw: Any, input_names: Sequence[str] = ()) -> Graph:
        """`input_names` names the inputs that are literals, which the graph itself leaves unnamed."""
        graph = self.graph
        self._read_types(raw)
        for position, entry in enumerate(checked(raw["inputs"], list)):
            value = arguments.decode(*variant(entry), self._define)
            if type(value) is not Value:
                if not isinstance(value, int | float | str | None):
                    raise ValueError(f"input {position} is of an unknown kind")
                name = "".join(input_names[position : position + 1]) or f"arg{position}"
                self._types[name] = LiteralType(value)
                value = self._define(name)
            graph.inputs.append(value)
        for entry in checked(raw["nodes"], list):
            graph.insert(self._node(entry))
        outputs = map(variant, checked(raw["outputs"], list))
        graph.sink.arguments = [Argument("", arguments.decode(tag, it, self.use), tag=tag) for tag, it in outputs]
        for node in graph.nodes():
            if custom.are_in(node.metadata):
                custom.decode(node, self.values)
        graph.unknown = without(raw, "inputs", "outputs", "nodes", *_TABLES)
        for table in (table for table in _TABLES if table in raw):  # keep the entries that describe no value
            graph.unknown[table] = {name: it for name, it in raw[table].items() if name not in self.values}
        graph.names.update(self._types)
        return graph

    def _read_types(self, raw: Any) -> None:
        types, decode = self._types, self._tensors.decode
        for name, entry in raw["tensor_values"].items():
            types[name] = decode(entry)
        for table, kind in _SCALAR_TABLES.items():
            for name, entry in raw.get(table, {}).items():
                types[name] = ScalarType(kind, decode_number(entry))
        for name, entry in raw.get("custom_obj_values", {}).items():
            types[name] = ObjectType(checked(entry["class_fqn"], str))
        if len(types) != sum(len(raw.get(table, ())) for table in _TABLES):
            raise ValueError("a value has two types")

    def _define(self, name: str) -> Value:
        if name in self.values:
            raise ValueError(f"the graph defines the value {name} twice")
        if name not in self._types:
            raise ValueError(f"the value {name} has no type")
        value = self.values[name] = Value(self.graph, identifier(name), self._types[name])
        return value

    def use(self, name: str) -> Value:
        try:
            return self.values[name]
        except KeyError:
            raise ValueError(f"the graph uses the value {name} where it is not defined") from None

    def _argument(self, raw: Any) -> Argument:
        tag, content = variant(raw["arg"])
        if tag == "as_graph":
            value: Arg = GraphDecoder(self._tensors, identifier(content["name"]), self._depth + 1)
            value = value.decode(content["graph"])
            value.unknown[_WRAPPER] = without(content, "name", "graph")
            self.graph.names.add(value.name)
        else:
            value = arguments.decode(tag, content, self.use)
        keyword = _KEYWORD.get(raw.get("kind"))
        unknown = None
        if keyword is None or len(raw) > 3:
            unknown = without(raw, "name", "arg")
        name = raw["name"]
        return Argument(name if name == "" else identifier(name), value, keyword, tag, unknown)

    def _node(self, raw: Any) -> Node:
        target = self._targets.get(raw["target"]) or arguments.decode_target(raw["target"])
        self._targets[target] = target
        inputs = [self._argument(entry) for entry in checked(raw["inputs"], list)]
        if not target.startswith("torch.ops.higher_order.") and any(it.tag == "as_graph" for it in inputs):
            raise ValueError(f"{target} is given a subgraph")
        outputs = [arguments.decode(*variant(entry), self._define) for entry in checked(raw["outputs"], list)]
        share = self._texts.setdefault
        metadata = {key: share(checked(text, str), text) for key, text in raw["metadata"].items()}
        node = Node(target, inputs, outputs, metadata)
        name = raw.get("name")
        node.name = identifier(name) if name else node.results[0].name if node.results else "_"
        self.graph.names.add(node.name)
        unknown = raw.copy()
        del unknown["target"], unknown["inputs"], unknown["outputs"], unknown["metadata"]
        node.unknown = unknown
        return node


def encode_graph(graph: Graph, tensors: TensorCodec) -> dict[str, Any]:
    tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
    for value in graph.values():
        kind = value.type
        if isinstance(kind, TensorType):
            tables["tensor_values"][value.name] = tensors.encode(kind)
        elif isinstance(kind, ScalarType):
            tables[f"sym_{kind.kind}_values"][value.name] = encode_number(kind.value)
        elif isinstance(kind, ObjectType):
            tables["custom_obj_values"][value.name] = {"name": value.name, "class_fqn": kind.class_name}
    return {
        "inputs": [arguments.encode(value) for value in graph.inputs],
        "outputs": [arguments.encode(output.value, output.tag) for output in graph.sink.arguments],
        "nodes": [_encode_node(node, tensors) for node in graph.nodes()],
        **without(graph.unknown, _WRAPPER),
        **{
            table: graph.unknown.get(table, {}) | entries
            for table, entries in tables.items()
            if entries or table in graph.unknown or table in _TABLES[:3]
        },
    }


def _encode_argument(argument: Argument, tensors: TensorCodec) -> dict[str, Any]:
    value = argument.value
    if type(value) is Graph:
        wrapper = {"name": value.name, "graph": encode_graph(value, tensors), **value.unknown.get(_WRAPPER, {})}
        content = {"as_graph": wrapper}
    else:
        content = arguments.encode(value, argument.tag)
    if argument.unknown is not None:
        return {"name": argument.name, "arg": content, **argument.unknown}
    return {"name": argument.name, "arg": content, "kind": _KIND[bool(argument.keyword)]}


def _encode_node(node: Node, tensors: TensorCodec) -> dict[str, Any]:
    raw = {
        "target": node.target,
        "inputs": [_encode_argument(argument, tensors) for argument in node.arguments],
        "outputs": [arguments.encode(output, "as_tensors" if output == () else None) for output in node.outputs],
        "metadata": custom.encode(node),
        **(node.unknown or {"is_hop_single_tensor_return": None, "name": node.name}),
    }
    if raw.get("name"):
        raw["name"] = node.name
    return raw
