"""The IR as a `torch.fx.GraphModule`, laid out like `ExportedProgram.graph_module`.

It is built from the validated IR alone: names are identifiers, operators come from the registry, sizes
from parsed expressions, and weights are placeholders with fake values. No text of the file is run.
"""

from __future__ import annotations

import contextlib
import json
import keyword
import operator
from typing import Any

import torch
from torch import fx

from lowering.bridge import operators, tensors
from lowering.bridge.fakes import Fakes
from lowering.bridge.higher_order import find_registered
from lowering.errors import CannotLower
from lowering.ir.graph import Arg, Graph, Node, Opaque, Operator, Value, map_values, op_of
from lowering.ir.types import Device, DType, Layout, MemoryFormat, Type

ORIGIN = "lower_model_origin"  # in `meta`: an index into `Writer.origins`, which survives copies of the graph


class Writer:
    def __init__(self, fakes: Fakes) -> None:
        self.origins: list[Node | Value] = []
        self.named: dict[tuple[Graph, str], Node | Value] = {}  # the same, by their names in fx
        self._fakes = fakes
        self._values: dict[Type, Any] = {}
        self._targets: dict[str, Any] = {}

    def write(self, graph: Graph) -> fx.GraphModule:
        root, target = torch.nn.Module(), fx.Graph()
        made: dict[Value, fx.Node] = {}

        def convert(arg: Arg) -> Any:
            if type(arg) is Value:
                return made[arg]
            if type(arg) is tuple:
                return [convert(item) for item in arg]
            if type(arg) is dict:
                return {key: convert(item) for key, item in arg.items()}
            if type(arg) is Graph:
                name = f"subgraph_{len(list(root.children()))}"
                root.add_module(name, self.write(arg))
                return target.create_node("get_attr", name)
            return self.literal(arg)

        def unpack(output: Arg, source: fx.Node, meta: dict[str, Any]) -> None:
            source.meta.update(meta, val=map_values(output, self._fake))
            if type(output) is Value:
                made[output] = source
            for index, item in enumerate(output if type(output) is tuple else ()):
                if type(item) in (Value, tuple):
                    name = item.name if type(item) is Value else None
                    unpack(item, target.create_node("call_function", operator.getitem, (source, index), {}, name), meta)

        for value in graph.inputs:
            placeholder = made[value] = target.placeholder(value.name)
            placeholder.target = placeholder.name  # fx has made the name safe to stand in Python source
            placeholder.meta.update({"val": self._fake(value), ORIGIN: self._remember(value)})
        for node in graph:
            args, kwargs = call_of(node)
            call = target.create_node(
                "call_function", self.target(node.op), tuple(convert(args)), convert(kwargs), node.name
            )
            unpack(returned_by(node), call, _meta_of(node))
            call.meta[ORIGIN] = self._remember(node)
        self.named |= {
            (graph, fx_node.name): self.origins[fx_node.meta[ORIGIN]]
            for fx_node in target.nodes
            if ORIGIN in fx_node.meta
        }
        outputs = tuple(convert(graph.outputs))
        target.output(outputs[0] if graph.unknown.get("is_single_tensor_return") else outputs)
        return fx.GraphModule(root, target)

    def target(self, op: str) -> Any:
        """The operator, or a function of its name that cannot be called, if it is unknown or never run."""
        if op not in self._targets:
            try:
                name = op.removeprefix("higher_order.")
                self._targets[op] = (name != op and find_registered(name)) or operators.resolve(op)
            except operators.Unavailable as error:
                self._targets[op] = _stand_in(op, error)
        return self._targets[op]

    def literal(self, arg: Arg) -> Any:
        if type(arg) is Operator:
            return self.target(op_of(arg.target))
        if type(arg) is Opaque:
            raise CannotLower("an argument is of a kind from a newer PyTorch")
        if type(arg) is Device:
            try:
                return torch.device(str(arg))
            except RuntimeError as error:
                raise CannotLower(f"this PyTorch does not know the device {arg}") from error
        return tensors.to_torch(arg) if isinstance(arg, DType | Layout | MemoryFormat) else arg

    def _remember(self, origin: Node | Value) -> int:
        self.origins.append(origin)
        return len(self.origins) - 1

    def _fake(self, value: Value) -> Any:
        if value.type not in self._values:
            self._values[value.type] = None  # for what has no fake: an object, a sparse tensor
            with contextlib.suppress(CannotLower), self._fakes.mode:
                self._values[value.type] = self._fakes.of_type(value.type)
        return self._values[value.type]


def call_of(node: Node) -> tuple[tuple[Arg, ...], dict[str, Arg]]:
    """A node's arguments as Python source can spell them: `from=` cannot be a keyword."""
    if any(keyword.iskeyword(name) for name in node.kwargs):
        given = {argument.name: argument.value for argument in node.arguments}
        formals = operators.schema_of(operators.resolve(node.op)).arguments
        args = tuple(given.pop(formal.name, formal.default_value) for formal in formals if not formal.kwarg_only)
        if any(map(keyword.iskeyword, given)):
            raise CannotLower(f"{node.op} has an argument that Python cannot name")
        return args, given
    return node.args, node.kwargs


def returned_by(node: Node) -> Arg:
    """A node's outputs, nested as its call returns them."""
    is_wrapped = node.op.startswith("higher_order.") and node.unknown.get("is_hop_single_tensor_return") is False
    if len(node.outputs) == 1 and not (is_wrapped and type(node.outputs[0]) is Value):
        return node.outputs[0]
    return node.outputs or None


def _meta_of(node: Node) -> dict[str, Any]:
    meta: dict[str, Any] = {
        "nn_module_stack": {module.call: (module.path, module.class_name) for module in node.modules}
    }
    if "stack_trace" in node.metadata:
        meta["stack_trace"] = node.metadata["stack_trace"]
    if (custom := custom_of(node)) is not None:
        meta["custom"] = custom
    return meta


def custom_of(node: Node) -> Any:
    try:
        return json.loads(node.metadata.get("custom", "null"))
    except (ValueError, RecursionError):
        return None


def _stand_in(op: str, error: CannotLower) -> Any:
    def unavailable(*args: Any, **kwargs: Any) -> Any:
        raise error

    unavailable.__name__ = unavailable.__qualname__ = "op_" + "".join(char if char.isalnum() else "_" for char in op)
    return fx.node.has_side_effect(unavailable)
