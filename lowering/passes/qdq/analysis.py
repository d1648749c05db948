"""Work out the parameters of every tensor, and what lies between each source and its consumers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lowering.analysis.memory import Memory
from lowering.errors import Problem
from lowering.ir import subgraphs
from lowering.ir.graph import Arg, Graph, Node, Value, map_values
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.passes.qdq import flow, ops, stored
from lowering.passes.qdq.params import Held, Params

Origin = Literal["quantize", "dequantize", "flow"]
_COPIES = families.ALIASES | families.aten("clone detach_ lift_fresh_copy")
_CASTS = families.CASTS | {"dim_order_ops._to_dim_order_copy"}


class Quantized(NamedTuple):
    params: Params
    origin: Origin
    inherited: Params | None = None  # what flowed here, if a Q gives the tensor other parameters


class RoundTrip(NamedTuple):
    """A Q and the DQ that reads it."""

    quantize: Params
    dequantize: Params
    agrees: bool


class Edge(NamedTuple):
    """An operand of a node: `source` put through `chain`."""

    source: Value
    chain: tuple[RoundTrip, ...]
    params: Params | None  # of what the node reads; None for the float value
    requantizes: bool = False


@dataclass(eq=False)
class Tree:
    """A Q, and the DQ and Q nodes that follow from it with nothing between them."""

    source: Value
    nodes: list[Node] = field(default_factory=list)
    consumers: dict[Node, None] = field(default_factory=dict)  # of its DQs
    is_overwritten: bool = False  # a DQ's result is read after something wrote to it


def slots(node: Node) -> Iterator[tuple[str, Value]]:
    """Each value among the arguments, under a key such as "weight" or "tensors[1]"."""
    for position, argument in enumerate(node.arguments):
        yield from _slots(str(argument.name or position), argument.value)


def _slots(key: str, arg: Arg) -> Iterator[tuple[str, Value]]:
    if type(arg) is Value:
        yield key, arg
    elif type(arg) is tuple or type(arg) is dict:
        for index, item in arg.items() if type(arg) is dict else enumerate(arg):
            yield from _slots(f"{key}[{index}]", item)


def reads_elements(node: Node) -> bool:
    """False for a size query, an assert, or the choice of a scale."""
    if node.graph is not None and node is node.graph.sink:
        return True
    return any(value.is_tensor for value in node.results) and not ops.chooses_params(node)


class Analysis:
    """Of a program whose Q/DQ nodes are all in place."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.memory = Memory.declared(program)
        self.calls: dict[Node, Params] = {}  # of each Q and DQ
        self.fakes: dict[Node, Params] = {}  # of each op that simulates both
        self.tensors: dict[Value, Quantized] = {}
        self.edges: dict[Node, dict[str, Edge]] = {}
        self.trees: list[Tree] = []
        self.tree_of: dict[Value, Tree] = {}  # for the results of the trees' nodes
        self.weights: set[Value] = set()  # stored tensors, and their views, casts, Qs and DQs
        self.constants: set[Value] = set()  # all that depends on no input
        self.unread: list[Problem] = []
        self._outer: dict[Value, Value] = {}
        self._firsts: dict[Hashable, Value] = {}
        self._first_quantize: dict[Value, Params] = {}
        self._exact: dict[Value, Params] = {}  # codes, and floats that a round trip leaves as they are
        self._reached: dict[Value, Edge] = {}  # how the result of each node of a tree comes from the source
        self.weights.update(set(program.weight_inputs) - self.memory.written_inputs())
        self.constants.update(self.weights)
        self._visit(program.graph, {})

    def agree(self, a: Params, b: Params) -> bool:
        return not stored.differences(self.program, a, b)

    def repeats_operand(self, value: Value) -> bool:
        """Whether it is the result of a Q, a DQ or their simulation, which is no tensor of its own."""
        return value.producer in self.calls or value.producer in self.fakes

    def is_paired(self, node: Node) -> bool:
        """Whether the node is a DQ of a tree, or a Q that only such DQs read."""
        if node not in self.calls or node.result not in self.tree_of:
            return False
        return node.op in families.DEQUANTIZE or all(self._is_dequantize_of(user, node) for user in node.result.uses)

    def _is_dequantize_of(self, user: Node, node: Node) -> bool:
        return user.op in families.DEQUANTIZE and user.arg(0) is node.result and self.is_paired(user)

    def is_weight(self, tree: Tree) -> bool:
        if tree.source in self.weights:
            return True
        if tree.source not in self.constants:
            return False
        weights = (node.arg("weight", None) for node in tree.consumers)  # such as one that is normalized first
        return any(type(value) is Value and self.tree_of.get(value) is tree for value in weights)

    def _hold(self, value: Value) -> Held:
        origin = value
        while origin in self.weights:
            if origin in self.program.inputs:
                return Held(value, self.program.inputs[origin].target)
            if origin.producer is None:
                origin = self._outer[origin]
            elif origin.producer.packet in _COPIES:
                origin = origin.producer.operands[0]
            else:
                break
        return Held(value, twin=self._find_twin(value))

    def _find_twin(self, value: Value) -> Value:
        """Projections of one input each choose their own scale, in the same way."""
        node = value.producer
        if node is None or not effects.is_pure(node) or any(map(self.memory.is_changed, (value, *node.operands))):
            return value
        is_relabelled = bool(flow.carried_by(node)) or node.packet in _CASTS
        operands = [self._find_twin(operand) if is_relabelled else operand for operand in node.operands]
        literals = repr([map_values(argument.value, lambda _: "%") for argument in node.arguments])
        key = node.op, node.results.index(value), literals, *operands
        return self._firsts.setdefault(key, value)

    def _visit(self, graph: Graph, given: dict[Value, Params]) -> None:
        nodes = graph.nodes()
        for node in nodes:
            self._find_constants(node)
            if node.op in families.QDQ or ops.is_fake_quantize(node):
                self._read(node)
        for value in graph.inputs:
            self._define(value, given.get(value))
        for node in nodes:
            if node in self.fakes:
                self._exact[node.result] = self.fakes[node]
                self.tensors[node.result] = Quantized(self.fakes[node], "dequantize")
            elif node not in self.calls:
                self._consume(node)
                self._propagate(node)
            elif node.op in families.QUANTIZE:
                self._quantize(node)
            else:
                self._dequantize(node)
        self._consume(graph.sink)
        for node in nodes:
            if node.op in families.QUANTIZE and node in self.calls and not self.is_paired(node):
                if node.arg(0) in self._reached:
                    self._consume(node)

    def _find_constants(self, node: Node) -> None:
        if not all(value in self.constants for value in node.operands):
            return
        if effects.is_pure(node) or node.packet == "aten.detach_" or flow.carried_by(node):
            fixed = [value for value in node.results if not self.memory.is_changed(value)]
            self.constants.update(fixed)
            moved = node.operands[:1] if node.op in families.QDQ or node.packet in _CASTS else flow.carried_by(node)
            if moved and all(value in self.weights for value in moved):
                self.weights.update(fixed)

    def _read(self, node: Node) -> None:
        try:
            if node.op in families.QDQ:
                params = self.calls[node] = ops.read(node, self._hold)
            else:
                params = self.fakes[node] = ops.read_fake(node, self._hold)
        except ValueError as error:
            self.unread.append(Problem(f"{node.site.op} has no record: {error}", node.site))
        else:
            if node.op not in families.DEQUANTIZE:
                self._first_quantize.setdefault(node.arg(0), params)

    def _define(self, value: Value, inherited: Params | None) -> None:
        own = self._first_quantize.get(value)
        if own and inherited and not self.agree(own, inherited):
            self.tensors[value] = Quantized(own, "quantize", inherited)
            return
        if params := own or inherited:
            self.tensors[value] = Quantized(params, "quantize" if own else "flow")
            if inherited:
                self._exact[value] = params

    def _quantize(self, node: Node) -> None:
        value, params = node.arg(0), self.calls[node]
        self.tensors[node.result], self._exact[node.result] = Quantized(params, "quantize"), params
        if value in self._reached and self._is_intact(value, node):
            tree, self._reached[node.result] = self.tree_of[value], self._reached[value]
        else:
            self.trees.append(tree := Tree(value))
            self._reached[node.result] = Edge(value, (), None)
        tree.nodes.append(node)
        self.tree_of[node.result] = tree

    def _dequantize(self, node: Node) -> None:
        codes, params = node.arg(0), self.calls[node]
        self.tensors[node.result] = Quantized(params, "dequantize")
        if codes.producer in self.calls and codes.producer.op in families.QUANTIZE and self._is_intact(codes, node):
            before, written = self._reached[codes], self.calls[codes.producer]
            step = RoundTrip(written, params, self.agree(written, params))
            is_plain = step.agrees and self.agree(written, self.tensors[before.source].params)
            edge = Edge(before.source, (*before.chain, step), params, before.requantizes or not is_plain)
            self._reached[node.result] = edge
            self.tree_of[node.result] = tree = self.tree_of[codes]
            tree.nodes.append(node)
        else:
            self.tensors.setdefault(codes, Quantized(params, "dequantize"))
            self._exact[node.result] = params

    def _is_intact(self, value: Value, reader: Node) -> bool:
        """Whether the reader sees what the value held when it was made. If not, its tree is marked."""
        if not self.memory.is_changed(value, after=value.producer, before=reader):
            return True
        if value in self.tree_of:
            self.tree_of[value].is_overwritten = True
        return False

    def _consume(self, node: Node) -> None:
        edges = {}
        for key, value in slots(node):
            if value not in self.tensors:
                continue
            is_intact = self._is_intact(value, node)
            if value in self._reached and value not in self._exact:
                self.tree_of[value].consumers[node] = None
                edge = self._reached[value]
            else:
                edge = Edge(value, (), self._exact.get(value))
            if edge.params or value.tensor.dtype is self.tensors[value].params.float_dtype:
                edges[key] = edge if is_intact else Edge(value, (), None)
        if edges and reads_elements(node):
            self.edges[node] = edges

    def flowing(self, node: Node) -> dict[Value, Params]:
        """The parameters of the operands that a round trip leaves as they are."""
        edges = self.edges.get(node, {})
        found = ((value, edges[key]) for key, value in slots(node) if key in edges)
        return {
            value: edge.params for value, edge in found if edge.params and (not edge.chain or edge.chain[-1].agrees)
        }

    def _propagate(self, node: Node) -> None:
        results: list[Params | None] = []
        if node.op.startswith("higher_order."):
            results = self._enter(node)
        elif node in self.edges and (carried := flow.carried_by(node)):
            flowing = self.flowing(node)
            if params := self._find_common([flowing.get(value) for value in carried]):
                results = flow.through(node, params)
        for position, value in enumerate(node.results):
            self._define(value, results[position] if position < len(results) else None)

    def _find_common(self, found: list[Params | None]) -> Params | None:
        first = found[0]
        return first if first and all(other and self.agree(first, other) for other in found) else None

    def _enter(self, node: Node) -> list[Params | None]:
        """Visit the subgraphs. Parameters cross their edge unless they are computed on the other side."""
        flowing, passed = self.flowing(node), subgraphs.passed_by(node)
        runs_once = node.op in subgraphs.WRAPPERS or node.op == "higher_order.cond"
        returned = []
        for graph in node.subgraphs:
            given = {}
            for inner, outer in list(zip(graph.inputs, passed, strict=False))[subgraphs.first_invariant(node) :]:
                if type(outer) is Value:
                    self._outer[inner] = outer
                    for values in (self.weights, self.constants):
                        if outer in values:
                            values.add(inner)
                    if params := _keep_if_stored(flowing.get(outer)):
                        given[inner] = params
            self._visit(graph, given)
            outputs = self.flowing(graph.sink)
            returned.append([_keep_if_stored(outputs.get(value)) for value in graph.sink.operands])
        if not runs_once or any(len(row) != len(node.results) for row in returned):
            return []
        return [self._find_common(list(column)) for column in zip(*returned, strict=True)]


def _keep_if_stored(params: Params | None) -> Params | None:
    return params if params and all(held.weight for held in params.held) else None
