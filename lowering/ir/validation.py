"""The invariants that hold between passes."""

from __future__ import annotations

from lowering.ir.graph import Graph, Value, values_in
from lowering.ir.program import InputKind, Program
from lowering.ir.subgraphs import bindings
from lowering.ir.types import TensorType

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT, InputKind.OBJECT)


class Invalid(Exception):
    """The IR breaks an invariant: the fault of the file when it is read, and of the pass afterwards."""


def validate(program: Program) -> None:
    _check_graph(program.graph)
    check_signature(program)


def check_signature(program: Program) -> None:
    graph = program.graph
    if program.inputs.keys() != set(graph.inputs) or len(program.outputs) != len(graph.outputs):
        raise Invalid("the signature does not match the graph's inputs and outputs")
    if (program.in_tree.size, program.out_tree.size) != (len(program.user_inputs), len(program.user_outputs)):
        raise Invalid("the call spec does not match the graph's inputs and outputs")
    sides = program.in_tree.children
    if not program.in_tree.is_call:
        raise Invalid("the call spec is not one of positional and keyword arguments")
    if program.argument_names and len(program.argument_names) != sum(len(side.children) for side in sides):
        raise Invalid("the argument names do not match the call spec")
    for value, spec in program.inputs.items():
        if spec.kind not in _STORED:
            continue
        if spec.target not in program.weights:
            raise Invalid(f"the weight {spec.target} is missing")
        weight = program.weights[spec.target]
        if weight.type and not weight.is_pickled and not _agree(weight.type, value):
            raise Invalid(f"the weight {spec.target} is stored as {weight.type}, but the graph reads {value.type}")


def _agree(tensor_type: TensorType, value: Value) -> bool:
    other = value.type
    if not isinstance(other, TensorType) or (tensor_type.dtype, tensor_type.rank) != (other.dtype, other.rank):
        return False
    return all(a == b for a, b in zip(tensor_type.shape, other.shape, strict=True) if type(a) is type(b) is int)


def _check_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    nodes = graph.nodes()
    for node in (*nodes, graph.sink):
        for value in node.operands:
            if value not in defined:
                raise Invalid(f"{node.name} uses {value.name} where it is not defined")
        defined.update(node.results)
        if node.op.startswith("higher_order."):
            for subgraph in node.subgraphs:
                _check_graph(subgraph)
            for inner, outer in bindings(node):
                if outer.is_tensor and inner.is_tensor and outer.tensor.dtype != inner.tensor.dtype:
                    raise Invalid(f"{node.name} passes {outer!r} to its subgraph as {inner!r}")
    if len({value.name for value in defined}) != len(defined):
        raise Invalid("two values have one name")
    for node in (*nodes, graph.sink):
        for value in values_in(node.annotations) if node.annotations else ():
            if value not in defined:
                raise Invalid(f"an annotation of {node.name} refers to {value.name}, which is gone")
