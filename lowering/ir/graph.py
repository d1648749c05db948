"""Values, nodes and graphs, with use-def links. Every edit costs time in proportion to what it touches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from lowering.errors import CannotLower, Problem, Site
from lowering.ir import ops, origins
from lowering.ir.types import TensorType, Type

# A Value, a Graph, a Python number, str or None, a DType, Layout, MemoryFormat or Device,
# an Operator, an Opaque, or a plain tuple or dict of these.
Arg = Any

_OPS, _EDGE_OPS = "torch.ops.", "executorch.exir.dialects.edge._ops."
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn")
_REQUIRED: Any = object()


class Value:
    """A tensor, number or object, defined once: by a node, or as an input of its graph."""

    __slots__ = ("graph", "mentions", "name", "producer", "replacement", "type", "uses")

    def __init__(self, graph: Graph, name: str, type: Type) -> None:
        self.graph = graph
        self.name = name
        self.type = type
        self.producer: Node | None = None
        self.uses: dict[Node, None] = {}  # nodes that take it as an argument; the graph's sink is one
        self.mentions: dict[Node, None] | None = None  # nodes whose annotations refer to it
        self.replacement: Value | None = None

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise TypeError(f"{self.name} is not a tensor")
        return self.type

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def is_complex(self) -> bool:
        return isinstance(self.type, TensorType) and self.type.is_complex

    @property
    def is_used(self) -> bool:
        return bool(self.uses) or any(node is not self.producer for node in self.mentions or ())

    @property
    def latest(self) -> Value:
        """What stands for this value now, after any number of `replace_uses`."""
        value = self
        while value.replacement is not None:
            value = value.replacement
        return value

    @property
    def is_defined(self) -> bool:
        """False once the node or input that defined it has been removed."""
        return self in self.graph.inputs if self.producer is None else self.producer.graph is not None

    def replace_uses(self, new: Arg, *, keep: Iterable[Node] = ()) -> None:
        """Make every user but those in `keep` take `new`, a value or a literal. Annotations follow too."""
        kept = set(keep)
        for node in [node for node in self.uses if node not in kept]:
            node.replace_operand(self, new)
        for node in [node for node in self.mentions or () if node not in kept]:
            for key, data in node.annotations.items():
                node.annotate(key, map_values(data, lambda value: new if value is self else value))
        if isinstance(new, Value) and new is not self:
            self.replacement, new.replacement = new, None

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


@dataclass(frozen=True)
class Operator:
    """An operator that is passed as an argument."""

    target: str


@dataclass(frozen=True, eq=False)
class Opaque:
    """An argument of a kind that this version does not know, and the values that it seems to name."""

    raw: Any
    values: tuple[Value, ...] = ()


class Argument(NamedTuple):
    name: str  # as in the operator's schema; empty for the positional arguments of a higher-order op
    value: Arg
    keyword: bool | None = False  # None in files that do not say
    tag: str | None = None  # how the file spelt the value; None to choose from the value
    unknown: dict[str, Any] | None = None


def values_in(arg: Arg) -> list[Value]:
    arg_class = type(arg)
    if arg_class is Value:
        return [arg]
    if arg_class is tuple or arg_class is list or arg_class is dict:
        return [value for item in (arg.values() if arg_class is dict else arg) for value in values_in(item)]
    return list(arg.values) if arg_class is Opaque else []


def map_values(arg: Arg, change: Callable[[Value], Any]) -> Any:
    arg_class = type(arg)
    if arg_class is Value:
        return change(arg)
    if arg_class is tuple or arg_class is list:
        return arg_class([map_values(item, change) for item in arg])
    if arg_class is dict:
        return {key: map_values(item, change) for key, item in arg.items()}
    if arg_class is Opaque and any(change(value) is not value for value in arg.values):
        raise CannotLower("an argument of a kind from a newer PyTorch names a value that must change")
    return arg


@cache
def op_of(target: str) -> str:
    return target.removeprefix(_OPS).removeprefix(_EDGE_OPS)


@cache
def _packet_of(op: str) -> str:
    return op.rpartition(".")[0] if op.count(".") == 2 else op


def target_of(op: str) -> str:
    return op if op.startswith(("_operator.", "math.", "torch.", _EDGE_OPS, "#")) else _OPS + op


class Node:
    """One call. A call with several results has no `getitem` nodes: each result is a value."""

    __slots__ = (
        "_arguments", "_next", "_operands", "_previous", "annotations", "graph", "metadata", "name", "op",
        "outputs", "results", "target", "unknown",
    )  # fmt: skip

    def __init__(
        self,
        target: str,
        arguments: Sequence[Argument],
        outputs: Sequence[Arg] = (),
        metadata: Mapping[str, str] | None = None,
        name: str = "",
    ) -> None:
        self.target = target  # as in the file: "torch.ops.aten.add.Tensor"
        self.op = op_of(target)  # "aten.add.Tensor", in ExecuTorch's Edge dialect too
        self.name = name
        self.metadata: Mapping[str, str] = metadata or {}  # shared between nodes: replace it, never edit it
        self.annotations: Mapping[str, Any] = {}  # change through `annotate`
        self.unknown: Mapping[str, Any] = {}  # the node's other fields in the file
        self.graph: Graph | None = None  # None once removed
        self._previous = self._next = self
        self._operands: Sequence[Value] = ()
        self.arguments = arguments
        self.set_outputs(outputs)

    def set_outputs(self, outputs: Sequence[Arg]) -> None:
        self.outputs = tuple(outputs)  # one entry per return: a value, a tuple of values, or a literal
        self.results = values_in(self.outputs)
        for value in self.results:
            value.producer = self

    @property
    def arguments(self) -> Sequence[Argument]:
        return self._arguments

    @arguments.setter
    def arguments(self, arguments: Sequence[Argument]) -> None:
        operands: list[Value] = []
        for argument in arguments:
            arg_class = type(value := argument.value)
            if arg_class is Value:
                operands.append(value)
            elif arg_class is Graph:
                value.owner = self
            elif argument.tag != "as_ints":
                operands += values_in(value)
        if self._operands:
            for value in set(self._operands).difference(operands):
                value.uses.pop(self, None)
        for value in operands:
            value.uses[self] = None
        self._arguments, self._operands = tuple(arguments), operands

    @property
    def operands(self) -> Sequence[Value]:
        """The values among the arguments, in order, with repeats."""
        return self._operands

    @property
    def args(self) -> tuple[Arg, ...]:
        return tuple(argument.value for argument in self._arguments if not argument.keyword)

    @property
    def kwargs(self) -> dict[str, Arg]:
        return {argument.name: argument.value for argument in self._arguments if argument.keyword}

    @property
    def packet(self) -> str:
        """The op without its overload: "aten.add"."""
        return _packet_of(self.op)

    @property
    def result(self) -> Value:
        (value,) = self.results
        return value

    @property
    def subgraphs(self) -> list[Graph]:
        return [argument.value for argument in self._arguments if type(argument.value) is Graph]

    def arg(self, key: str | int, default: Arg = _REQUIRED) -> Arg:
        """An argument by its schema name or position.

        The file leaves out those that the caller did. Then it is `default` if one is given, or for a name the schema's.
        """
        for position, argument in enumerate(self._arguments):
            if key in (argument.name, position):
                return argument.value
        if default is not _REQUIRED:
            return default
        schema = ops.schema(self.op)
        parameter = schema.parameters.get(key) if schema and isinstance(key, str) else None
        # An argument that has no name may be the very one that is asked for.
        if parameter is None or not parameter.has_default or not all(argument.name for argument in self._arguments):
            raise KeyError(f"{self.op} has no argument {key}")
        return parameter.default

    def all_arguments(self) -> dict[str, Arg]:
        """The arguments by name, in the schema's order, with its defaults for those that the file leaves out."""
        schema = ops.schema(self.op)
        defaults = {name: formal.default for name, formal in schema.parameters.items()} if schema else {}
        return defaults | {argument.name or str(at): argument.value for at, argument in enumerate(self._arguments)}

    def has_default(self, name: str) -> bool:
        """Whether an argument is what it would be if the call left it out."""
        schema = ops.schema(self.op)
        formal = schema.parameters.get(name) if schema else None
        return formal is not None and formal.has_default and self.arg(name, formal.default) == formal.default

    def set_arg(self, key: str | int, value: Arg) -> None:
        """Change an argument; one that is absent is added by keyword."""
        arguments = list(self._arguments)
        for position, argument in enumerate(arguments):
            if key in (argument.name, position):
                arguments[position] = argument._replace(value=value, tag=argument.tag if value == () else None)
                break
        else:
            arguments.append(Argument(str(key), value, keyword=True))
        self.arguments = arguments

    def replace_operand(self, old: Value, new: Arg) -> None:
        self.substitute({old: new})

    def substitute(self, changes: Mapping[Value, Arg]) -> None:
        self.arguments = [
            argument._replace(value=map_values(argument.value, lambda value: changes.get(value, value)), tag=None)
            if any(value in changes for value in values_in(argument.value))
            else argument
            for argument in self._arguments
        ]

    def retarget(self, op: str, arguments: Sequence[Argument] | None = None) -> None:
        self.target, self.op = target_of(op), op_of(op)
        if arguments is not None:
            self.arguments = arguments

    def annotate(self, key: str, data: Any) -> None:
        """Set an annotation, or remove it with None. `data` is JSON that may hold values; they count as used."""
        for value in values_in(self.annotations):
            if value.mentions:
                value.mentions.pop(self, None)
        annotations = {**self.annotations, key: data}
        self.annotations = {name: entry for name, entry in annotations.items() if entry is not None}
        for value in values_in(self.annotations):
            value.mentions = value.mentions or {}
            value.mentions[self] = None

    @property
    def modules(self) -> tuple[origins.Module, ...]:
        """The modules whose `forward` made this call, outermost first. Inside a subgraph, the owner's count."""
        node = self
        while not (modules := origins.modules_of(node.metadata.get("nn_module_stack", ""))):
            if node.graph is None or node.graph.owner is None:
                break
            node = node.graph.owner
        return modules

    @property
    def module(self) -> str:
        return modules[-1].path if (modules := self.modules) else ""

    @property
    def site(self) -> Site:
        line, code = origins.source_line(self.metadata.get("stack_trace", ""))
        return Site(self.name, self.op.removesuffix(".default"), self.module, line, code)

    def problem(self, reason: str) -> Problem:
        """A reason that is about this node."""
        return Problem(f"{self.site.op}: {reason}", self.site)

    def inherited_metadata(self) -> Mapping[str, str]:
        """What a node that stands in for this one takes over: module path, source line, the user's tags."""
        if self.op == "output":
            return {}
        if "from_node" not in self.metadata:
            return self.metadata
        return {key: text for key, text in self.metadata.items() if key in _INHERITED or key == "custom"}

    @property
    def next(self) -> Node:
        """The node after this one; after the last comes the graph's sink."""
        return self._next

    @property
    def previous(self) -> Node:
        """The node before this one; before the first comes the graph's sink."""
        return self._previous

    def __repr__(self) -> str:
        return f"<{self.name} = {self.op}>"


class Graph:
    """Inputs, an ordered list of nodes, and outputs. A subgraph takes all it needs as inputs."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.inputs: list[Value] = []
        self.owner: Node | None = None
        self.sink = Node("output", (), name="output")  # its arguments are the outputs
        self.sink.graph = self
        self.unknown: dict[str, Any] = {}  # the graph's other fields in the file
        self.names: set[str] = {"output"}
        self._counts: dict[str, int] = {}
        self._length = 0

    @property
    def outputs(self) -> tuple[Arg, ...]:
        return self.sink.args

    @outputs.setter
    def outputs(self, outputs: Sequence[Arg]) -> None:
        self.sink.arguments = [Argument("", output) for output in outputs]

    @property
    def first(self) -> Node:
        return self.sink.next

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    def nodes(self) -> list[Node]:
        nodes, node, sink = [], self.sink._next, self.sink
        while node is not sink:
            nodes.append(node)
            node = node._next
        return nodes

    def __iter__(self) -> Iterator[Node]:
        """The nodes that are there now, in order. It is safe to edit meanwhile: removed ones are skipped."""
        return (node for node in self.nodes() if node.graph is self)

    def walk(self) -> Iterator[Node]:
        """Every node, with those of a subgraph right after the node that owns it."""
        for node in self:
            yield node
            if node.op.startswith("higher_order."):
                for subgraph in node.subgraphs:
                    yield from subgraph.walk()

    def graphs(self) -> list[Graph]:
        """This graph and all below it, outermost first."""
        owners = (node for node in self.walk() if node.op.startswith("higher_order."))
        return [self, *(subgraph for node in owners for subgraph in node.subgraphs)]

    @property
    def node_count(self) -> int:
        """With the nodes of its subgraphs."""
        return sum(map(len, self.graphs()))

    def values(self) -> list[Value]:
        return [*self.inputs, *(value for node in self.nodes() for value in node.results)]

    def fresh_name(self, hint: str) -> str:
        """An unused identifier. It ends in a number, so it shadows no name in the code that torch generates."""
        stem = _stem(hint)
        count = self._counts.get(stem, 0) + 1
        while (name := f"{stem}_{count}") in self.names:
            count += 1
        self._counts[stem] = count
        self.names.add(name)
        return name

    def new_value(self, hint: str, type: Type) -> Value:
        return Value(self, self.fresh_name(hint), type)

    def insert(self, node: Node, before: Node | None = None) -> Node:
        """Put a node before another, or at the end. A node that is already in the graph moves."""
        after = before or self.sink
        if node is after:
            return node
        if node.graph is not None:
            node.graph._unlink(node)
        node._previous, node._next, node.graph = after._previous, after, self
        after._previous._next = node
        after._previous = node
        self._length += 1
        return node

    def add(
        self,
        op: str,
        arguments: Mapping[str, Arg] | Sequence[Argument],
        returns: Type | Sequence[Any] = (),
        *,
        before: Node | None = None,
        like: Node | None = None,
    ) -> Node:
        """Insert a call whose result types the caller knows; `bridge.Tracer` works them out instead.

        A mapping of arguments is positional, in schema order. `returns` is one type, or an entry per
        return. The node takes the module path and source line of `like`.
        """
        if isinstance(arguments, Mapping):
            arguments = [Argument(key, value) for key, value in arguments.items()]
        hint = _packet_of(op_of(op)).rpartition(".")[2]
        name = self.fresh_name(hint)

        def define(entry: Any) -> Arg:
            if isinstance(entry, tuple | list):
                return tuple(map(define, entry))
            return self.new_value("getitem", entry) if isinstance(entry, Type) else entry

        outputs = (Value(self, name, returns),) if isinstance(returns, Type) else define(returns)
        node = Node(target_of(op), arguments, outputs, like.inherited_metadata() if like else None, name)
        if op.startswith("higher_order."):
            node.unknown = {"is_hop_single_tensor_return": isinstance(returns, Type), "name": name}
        return self.insert(node, before)

    def _unlink(self, node: Node) -> None:
        node._previous._next, node._next._previous = node._next, node._previous
        node.graph = None
        self._length -= 1

    def remove(self, *nodes: Node) -> None:
        """Remove nodes whose results no other node uses. Validation catches one that is still used."""
        for node in nodes:
            self._unlink(node)
            for value in node.operands:
                value.uses.pop(node, None)
            for value in values_in(node.annotations):
                if value.mentions:
                    value.mentions.pop(node, None)

    def copy_node(self, node: Node, mapping: dict[Value, Arg], before: Node | None = None) -> Node:
        """Copy a node of any graph here. `mapping` gives its operands, and gains its results.

        Annotations are left behind, since they may refer to later values: see `copy_nodes`.
        """

        def claim(name: str) -> str:
            if name in self.names:
                return self.fresh_name(name)
            self.names.add(name)
            return name

        def operand(arg: Arg) -> Arg:
            return arg.copy(claim(arg.name)) if type(arg) is Graph else map_values(arg, mapping.__getitem__)

        def result(value: Value) -> Value:
            mapping[value] = copy = Value(self, name if value.name == node.name else claim(value.name), value.type)
            return copy

        name = claim(node.name)
        arguments = [
            argument._replace(value=operand(argument.value), tag=None if values_in(argument.value) else argument.tag)
            for argument in node.arguments
        ]
        copy = Node(node.target, arguments, map_values(node.outputs, result), node.metadata, name)
        copy.unknown = node.unknown
        return self.insert(copy, before)

    def copy_nodes(self, nodes: Sequence[Node], mapping: dict[Value, Arg], before: Node | None = None) -> list[Node]:
        """Like `copy_node`, with each annotation whose values are all in `mapping` by the end."""
        copies = [self.copy_node(node, mapping, before) for node in nodes]
        for node, copy in zip(nodes, copies, strict=True):
            _copy_annotations(node, copy, mapping)
        return copies

    def copy(self, name: str | None = None, mapping: dict[Value, Arg] | None = None) -> Graph:
        """A deep copy with the same names. `mapping` gains an entry for each value."""
        graph, mapping = Graph(self.name if name is None else name), {} if mapping is None else mapping
        graph.unknown, graph.sink.metadata = dict(self.unknown), self.sink.metadata
        for value in self.inputs:
            mapping[value] = Value(graph, value.name, value.type)
            graph.inputs.append(mapping[value])
            graph.names.add(value.name)
        graph.copy_nodes(self.nodes(), mapping)
        graph.outputs = map_values(self.outputs, mapping.__getitem__)
        graph.names |= self.names
        _copy_annotations(self.sink, graph.sink, mapping)
        return graph


def _copy_annotations(node: Node, copy: Node, mapping: Mapping[Value, Arg]) -> None:
    for key, data in node.annotations.items():
        if all(value in mapping for value in values_in(data)):
            copy.annotate(key, map_values(data, mapping.__getitem__))


@cache
def _stem(hint: str) -> str:
    stem = re.sub(r"_[0-9]+$", "", re.sub(r"[^A-Za-z0-9_]", "_", hint)).strip("_")
    return stem if stem[:1].isalpha() else f"v{stem}"
