"""Take an edited `GraphModule` back into the IR. A node that is unchanged stays the node that it was."""

from __future__ import annotations

import json
import operator
from typing import Any

import torch
from torch import fx

from lowering.bridge import tensors
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Arg, Graph, Node, Value, values_in
from lowering.ir.leaves import leaves_of
from lowering.ir.subgraphs import capture
from lowering.ir.types import Device, TensorType
from lowering.rewrite.editor import Editor, nodes_between
from lowering.rewrite.fx_writer import ORIGIN, Writer, call_of, custom_of, returned_by


class Reader:
    def __init__(self, writer: Writer, editor: Editor) -> None:
        self.removed: list[Node] = []
        self._writer, self._editor = writer, editor

    def read(self, module: fx.GraphModule, graph: Graph) -> None:
        """Nodes move to the end of `graph` in their new order; those that stay behind are the removed ones."""
        left, inputs = dict.fromkeys(graph.nodes()), set(graph.inputs)
        successors: dict[Node, Any] = {}
        env: dict[fx.Node, Any] = {}
        like = Node("", ())
        sources = {node: self._source(node, graph) for node in module.graph.nodes}
        heirs = self._heirs(sources)
        for node, origin in sources.items():
            if node.op == "placeholder":
                if origin not in inputs:
                    raise CannotLower(f"the function added the input {node.name}; the inputs must stay as they are")
                env[node] = origin
                continue
            if node.op == "get_attr":
                env[node] = self._attribute(operator.attrgetter(node.target)(module), node.target, graph)
                continue
            args, kwargs = self._convert((node.args, dict(node.kwargs)), env, graph)
            if node.op == "output":
                self._set_outputs(graph, args[0] if type(args[0]) is tuple else args)
                continue
            if node.target is operator.getitem and type(args[0]) is tuple:
                env[node] = args[0][args[1]]
                continue
            old = origin if isinstance(origin, Node) else None
            like = old or like
            if old and ORIGIN not in node.meta and heirs[old] is not node:
                old = None
            if old in left and old and self._keep(old, node, args, kwargs):
                del left[old]
                env[node], added = returned_by(graph.insert(old)), [old]
            else:
                last = graph.sink.previous
                env[node] = self._trace(module, node, args, kwargs, graph, like)
                added = nodes_between(last, graph.sink)
                if old and added:
                    successors.setdefault(old, (added[-1], env[node]))
            if "custom" in node.meta or old:
                _tag(added, node.meta.get("custom"))
        graph.remove(*(old for old in left if old not in successors))
        self.removed += left
        for old in left:
            if old in successors:  # the function may have changed its types, and has seen to its users
                heir, result = successors[old]
                self._editor.replace(old, values_in(result), heir=heir, is_checked=False)

    def _source(self, node: fx.Node, graph: Graph) -> Node | Value | None:
        """What a node came from. `fx.Transformer` builds a new graph, which has only names to tell that by."""
        if ORIGIN in node.meta:
            position: int = node.meta[ORIGIN]
            return self._writer.origins[position]
        name, earlier = node.target if node.op == "placeholder" else "", node.meta.get("from_node")
        while earlier:
            name, earlier = earlier[-1].name, earlier[-1].from_node
        return self._writer.named.get((graph, str(name)))

    def _heirs(self, sources: dict[fx.Node, Node | Value | None]) -> dict[Node, fx.Node]:
        """Of the nodes that one became, that which makes the same call, or else the last."""
        made = [(old, node) for node, old in sources.items() if isinstance(old, Node)]
        return dict(made) | {old: node for old, node in made if node.target is self._writer.target(old.op)}

    def _attribute(self, item: Any, name: str, graph: Graph) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        return capture(graph, self._editor.constant(name.replace(".", "_"), tensors.to_data(item)))

    def _convert(self, arg: Any, env: dict[fx.Node, Any], graph: Graph) -> Any:
        if isinstance(arg, fx.Node):
            if arg not in env:
                raise CannotLower(f"the function left a graph that uses {arg.name} before it is defined")
            return env[arg]
        if isinstance(arg, tuple | list):
            return tuple(self._convert(item, env, graph) for item in arg)
        if isinstance(arg, dict):
            return {key: self._convert(item, env, graph) for key, item in arg.items()}
        if isinstance(arg, torch.device):
            return Device(arg.type, arg.index)
        if isinstance(arg, torch.dtype | torch.layout | torch.memory_format):
            return tensors.from_torch(arg)
        return self._attribute(arg, "constant", graph)

    def _keep(self, old: Node, node: fx.Node, args: Any, kwargs: Any) -> bool:
        """Give the old node its new operands, if the call is otherwise the same and they have its types."""
        changes: dict[Value, Arg] = {}
        bodies: list[tuple[fx.GraphModule, Graph]] = []

        def same(was: Arg, now: Any) -> bool:
            if type(was) is Value:
                return type(now) is Value and _alike(was, now) and changes.setdefault(was, now) is now
            if type(was) is Graph:
                bodies.append((now, was))
                return isinstance(now, fx.GraphModule)
            if type(was) is tuple:
                return type(now) is tuple and len(was) == len(now) and all(map(same, was, now))
            if type(was) is dict:
                return type(now) is dict and was.keys() == now.keys() and all(same(was[key], now[key]) for key in was)
            return repr(was) == repr(now) or self._writer.literal(was) is now

        if node.target is not self._writer.target(old.op) or not same(call_of(old), (args, kwargs)):
            return False
        for was, now in changes.items():
            if was.is_tensor:
                self._editor.note_strides(now, was.tensor)
        old.substitute({was: now for was, now in changes.items() if was is not now})
        for body in bodies:
            self.read(*body)
        return True

    def _trace(self, module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any, graph: Graph, like: Node) -> Any:
        rule: Any = node.target
        if node.op == "call_method":
            rule, args = _call_method, (node.target, *args)
        elif node.op == "call_module":
            rule = module.get_submodule(rule)
        try:
            if any(isinstance(leaf, fx.GraphModule) for leaf in leaves_of(args)):
                raise CannotLower("a higher-order op cannot be added, nor given operands of other types")
            return self._editor.call(rule, *args, kwargs=kwargs, before=graph.sink, like=like)
        except (CannotLower, TypeError, AttributeError) as error:
            site = like.site._replace(node=node.name, op=getattr(node.target, "__name__", str(node.target)))
            problem = Problem(error.message if isinstance(error, CannotLower) else str(error), site)
            raise CannotLower(f"the function left a call of {site.op} that fails", problems=[problem]) from error

    def _set_outputs(self, graph: Graph, outputs: tuple[Arg, ...]) -> None:
        before = graph.outputs
        if graph.owner is not None:  # a subgraph's owner is kept, and so are the types of its results
            pairs = [pair for pair in zip(before, outputs, strict=False) if type(pair[0]) is Value]
            if not all(type(now) is Value and _alike(was, now) for was, now in pairs):
                raise CannotLower("the function changed the type of a subgraph's output")
            for was, now in pairs:
                if was.is_tensor:
                    self._editor.note_strides(now, was.tensor)
        if len(outputs) != len(before) or any(type(output) in (tuple, dict) for output in outputs):
            raise CannotLower(f"the function must leave the graph a flat tuple of {len(before)} outputs")
        if outputs != before:
            graph.outputs = outputs


def _call_method(name: str, receiver: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def _alike(was: Value, now: Value) -> bool:
    a, b = was.type, now.type
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        return (a.dtype, a.device, str(a)) == (b.dtype, b.device, str(b))
    return a == b


def _tag(nodes: list[Node], custom: Any) -> None:
    for node in nodes:
        if custom != custom_of(node):
            node.metadata = {key: text for key, text in node.metadata.items() if key != "custom"}
            try:
                node.metadata = {**node.metadata, "custom": json.dumps(custom)} if custom else node.metadata
            except (TypeError, ValueError) as error:
                raise CannotLower(f'the meta["custom"] of {node.name} is not JSON: {error}') from error
