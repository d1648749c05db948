"""Graphs and their nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from lowering.archive import limits
from lowering.ir.codec import arguments, custom, edge
from lowering.ir.codec.text import (
    checked,
    dumps,
    identifier,
    parse,
    parsed,
    split_array,
    split_object,
    variant,
    without,
)
from lowering.ir.codec.types import TensorCodec, decode_number, encode_number
from lowering.ir.graph import Arg, Argument, Graph, Node, Value
from lowering.ir.types import LiteralType, ObjectType, ScalarType, TensorType, Type

_SCALAR_TABLES: dict[str, Any] = {"sym_int_values": "int", "sym_bool_values": "bool", "sym_float_values": "float"}
_TABLES = ("tensor_values", *_SCALAR_TABLES, "custom_obj_values")
_KEYWORD = {1: False, 2: True}
_LITERALS = frozenset("as_int as_ints as_float as_bool as_none as_string as_scalar_type as_layout as_device".split())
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
        # What repeats from node to node is checked once, and then shared.
        self._targets: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._argument_names = {"": ""}
        self._literals: dict[bytes, Argument] = {}

    def decode(self, text: bytes | msgspec.Raw, input_names: Sequence[str] = ()) -> Graph:
        """`input_names` names the inputs that are literals, which the graph itself leaves unnamed."""
        graph = self.graph
        parts = split_object(text)
        raw = parsed(parts, "nodes", "tensor_values") | {"tensor_values": split_object(parts["tensor_values"])}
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
        for part in split_array(parts["nodes"]):
            graph.insert(self._node(parse(part)))
        outputs = map(variant, checked(raw["outputs"], list))
        graph.sink.arguments = [
            Argument("", arguments.decode(tag, content, self.use), tag=tag) for tag, content in outputs
        ]
        for node in graph.nodes():
            if "custom" in node.metadata:
                custom.decode(node, self.values)
        graph.unknown = without(raw, "inputs", "outputs", "nodes", *_TABLES)
        for table in (table for table in _TABLES if table in raw):  # keep the entries that describe no value
            graph.unknown[table] = {name: entry for name, entry in raw[table].items() if name not in self.values}
        graph.unknown["tensor_values"] = parsed(graph.unknown["tensor_values"])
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
        content = raw["arg"]
        if "as_tensor" in content and len(content) == 1:  # most arguments, so it takes no detour
            return self._named(raw, self.use(content["as_tensor"]["name"]), "as_tensor")
        tag, content = variant(content)
        if tag == "as_graph":
            graph = GraphDecoder(self._tensors, identifier(content["name"]), self._depth + 1).decode(
                dumps(content["graph"])
            )
            graph.unknown[_WRAPPER] = without(content, "name", "graph")
            self.graph.names.add(graph.name)
            return self._named(raw, graph, tag)
        if tag not in _LITERALS:
            return self._named(raw, arguments.decode(tag, content, self.use), tag)
        if (key := dumps(raw)) not in self._literals:
            self._literals[key] = self._named(raw, arguments.decode(tag, content, self.use), tag)
        return self._literals[key]

    def _named(self, raw: Any, value: Arg, tag: str) -> Argument:
        if (name := self._argument_names.get(raw["name"])) is None:
            name = self._argument_names[raw["name"]] = identifier(raw["name"])
        keyword = _KEYWORD.get(raw.get("kind"))
        unknown = without(raw, "name", "arg") if keyword is None or len(raw) > 3 else None
        return Argument(name, value, keyword, tag, unknown)

    def _output(self, raw: Any) -> Arg:
        if "as_tensor" in raw and len(raw) == 1:
            return self._define(raw["as_tensor"]["name"])
        return arguments.decode(*variant(raw), self._define)

    def _node(self, raw: Any) -> Node:
        """Takes `raw` apart, and keeps what is left as the node's unknown fields."""
        if (target := self._targets.get(spelt := raw.pop("target"))) is None:
            target = self._targets[spelt] = arguments.decode_target(spelt)
        inputs = list(map(self._argument, checked(raw.pop("inputs"), list)))
        outputs = list(map(self._output, checked(raw.pop("outputs"), list)))
        if not target.startswith("torch.ops.higher_order."):
            for argument in inputs:
                if argument.tag == "as_graph":
                    raise ValueError(f"{target} is given a subgraph")
            inputs = edge.named(target, inputs)
        texts, metadata = self._texts, raw.pop("metadata")
        for key, text in metadata.items():
            metadata[key] = texts.get(text) or texts.setdefault(text, checked(text, str))
        node = Node(target, inputs, outputs, metadata)
        name = raw.get("name")
        node.name = identifier(name) if name else node.results[0].name if node.results else "_"
        self.graph.names.add(node.name)
        node.unknown = dict(raw)  # a copy is smaller than a dictionary that has lost keys
        return node


def encode_graph(graph: Graph, tensors: TensorCodec) -> dict[str, Any]:
    tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
    for value in graph.values():
        value_type = value.type
        if isinstance(value_type, TensorType):
            tables["tensor_values"][value.name] = tensors.encode(value_type)
        elif isinstance(value_type, ScalarType):
            tables[f"sym_{value_type.kind}_values"][value.name] = encode_number(value_type.value)
        elif isinstance(value_type, ObjectType):
            tables["custom_obj_values"][value.name] = {"name": value.name, "class_fqn": value_type.class_name}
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
    if argument.tag == "as_tensor":
        content: dict[str, Any] = {"as_tensor": {"name": value.name}}
    elif type(value) is Graph:
        wrapper = {"name": value.name, "graph": encode_graph(value, tensors), **value.unknown.get(_WRAPPER, {})}
        content = {"as_graph": wrapper}
    else:
        content = arguments.encode(value, argument.tag)
    name = edge.spelling(argument.name)
    if argument.unknown is not None:
        return {"name": name, "arg": content, **argument.unknown}
    return {"name": name, "arg": content, "kind": _KIND[bool(argument.keyword)]}


def _loadable_arguments(node: Node) -> Sequence[Argument]:
    """PyTorch leaves out a `from` that has its default, and then cannot load the file without it."""
    given = node.arguments
    if node.op.startswith(("aten.uniform.", "aten.uniform_.")) and all(argument.name != "from" for argument in given):
        return (*given[:1], Argument("from", 0.0), *given[1:])
    return given


def _encode_node(node: Node, tensors: TensorCodec) -> dict[str, Any]:
    raw = {
        "target": node.target,
        "inputs": [_encode_argument(argument, tensors) for argument in _loadable_arguments(node)],
        "outputs": [arguments.encode(output, "as_tensors" if output == () else None) for output in node.outputs],
        "metadata": custom.encode(node),
        **(node.unknown or {"is_hop_single_tensor_return": None, "name": node.name}),
    }
    if raw.get("name"):
        raw["name"] = node.name
    return raw
