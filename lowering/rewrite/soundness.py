"""Hold the types that a file records against PyTorch's operators, which passes otherwise take on trust."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowering.bridge import operators
from lowering.errors import Problem
from lowering.ir import subgraphs
from lowering.ir.expressions import Sym, depends_on_data
from lowering.ir.graph import Graph, Node, Opaque, Value
from lowering.ir.program import Program
from lowering.ir.types import TensorType, expressions_in
from lowering.rewrite.tracer import TraceError, Tracer

_PASS_TYPES_ON = ("higher_order.cond", *subgraphs.WRAPPERS)
# Not their subclasses, by which fake tensors say that they cannot tell.
_REFUSALS = (RuntimeError, ValueError, IndexError)


def first_fault(program: Program) -> Problem | None:
    """The first node that no export can have written. Nodes that cannot be judged are passed over."""
    return next(_faults(Tracer(program), program.graph), None)


def _faults(tracer: Tracer, graph: Graph) -> Iterator[Problem]:
    for node in graph.nodes():
        if reason := _of_region(node) if node.op in _PASS_TYPES_ON else _of_call(tracer, node):
            yield Problem(f"{node.site.op} {reason}", node.site)
        for subgraph in node.subgraphs if node.op != subgraphs.AUTOCAST else ():  # which changes the dtypes of results
            yield from _faults(tracer, subgraph)


def _of_region(node: Node) -> str | None:
    if node.op == "higher_order.cond":
        flags = [found for found in _types(node.args[:1]) if isinstance(found, TensorType)]
        if any(_sampled(size) not in (1, None) for flag in flags for size in flag.shape):
            return f"branches on {flags[0]}, which is not one value"
        if len(node.subgraphs) != 2:
            return "does not have two branches"
    for subgraph in node.subgraphs:
        if not _agree(_types(subgraphs.passed_by(node)), subgraph.inputs):
            return "does not pass what its subgraph takes"
        if not _agree(_types(subgraph.outputs), node.results):
            return "does not give what its subgraph returns"
    return None if node.subgraphs else "has no subgraph"


def _of_call(tracer: Tracer, node: Node) -> str | None:
    sizes = (size for value in (*node.operands, *node.results) for size in expressions_in(value.type))
    if not node.op.startswith("aten.") or any(depends_on_data(name) for size in sizes for name in size.symbols):
        return None
    if missing := _missing_arguments(node):
        return f"is not given its argument {missing[0]}"
    try:
        result = tracer.infer(node)
    except TraceError as error:
        return f"does not take its arguments: {error.message}" if type(error.__cause__) in _REFUSALS else None
    except (TypeError, AssertionError) as error:  # from the kernels that are written in Python
        return f"does not take its arguments: {error}"
    types = [leaf for leaf in result if leaf is not None]
    if node.results and any(isinstance(found, TensorType) for found in types) and not _agree(types, node.results):
        recorded = ", ".join(str(value.type) for value in node.results)
        return f"gives {', '.join(map(str, types))}, but the file says {recorded}"
    return None


def _missing_arguments(node: Node) -> list[str]:
    try:
        formals = operators.schema_of(operators.resolve(node.op)).arguments
    except operators.Unavailable:
        return []
    given = {argument.name: argument.value for argument in node.arguments}
    absent = [formal.name for formal in formals if formal.name not in given and not formal.has_default_value()]
    tensors = [formal.name for formal in formals if formal.name in given and isinstance(formal.type, torch.TensorType)]
    return absent + [name for name in tensors if given[name] is None or type(given[name]) is Opaque]


def _types(args: Sequence[Any]) -> list[Any]:
    return [arg.type if type(arg) is Value else arg for arg in args if arg is not None]


def _agree(types: Sequence[Any], values: Sequence[Value]) -> bool:
    return len(types) == len(values) and all(map(_fits, types, values))


def _fits(found: Any, value: Value) -> bool:
    if not isinstance(found, TensorType) or not value.is_tensor:
        return isinstance(found, TensorType) == value.is_tensor
    other = value.tensor
    if (found.dtype, found.rank) != (other.dtype, other.rank):
        return False
    sizes = zip(map(_sampled, found.shape), map(_sampled, other.shape), strict=True)
    return all(a == b or None in (a, b) for a, b in sizes)


def _sampled(size: Any) -> Any:
    return size.hint if isinstance(size, Sym) else size
