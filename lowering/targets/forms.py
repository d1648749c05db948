"""The facts of a call that a back end may mind. A form is a set of them, written as "self:bool keepdim=false"."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lowering.ir import ops
from lowering.ir.graph import Arg, Node, Value, values_in

Form = frozenset[str]


def facts_of(node: Node, is_computed: Callable[[Value], bool]) -> Form:
    """`is_computed` tells the values that depend on the program's inputs, as weights do not."""
    schema, facts = ops.schema(node.op), set[str]()
    for name, arg in node.all_arguments().items():
        formal = schema.parameters.get(name) if schema else None
        if tensors := [value for value in values_in(arg) if value.is_tensor]:
            facts.update(fact for value in tensors for fact in _of_tensor(name, value))
            if any(map(is_computed, tensors)):
                facts.add(f"{name}:computed")
        elif formal and formal.type.startswith("Tensor") and arg is not None:
            facts.add(f"{name}:number")
        else:
            facts.update(_of_literal(name, arg, node.has_default(name)))
    results = [value for value in node.results if value.is_tensor]
    facts.update(fact for value in results for fact in _of_tensor("result", value))
    if len({value.tensor.dtype for value in node.operands if value.is_tensor}) > 1:
        facts.add("mixed")
    return frozenset(facts)


def _of_tensor(name: str, value: Value) -> Iterator[str]:
    tensor = value.tensor
    yield from (str(tensor.dtype), f"{name}:{tensor.dtype}", f"{name}:rank{tensor.rank}")
    if not tensor.is_static:
        yield "dynamic"
    if 0 in tensor.shape:
        yield "empty"


def _of_literal(name: str, arg: Arg, is_default: bool) -> Iterator[str]:
    if not is_default:
        yield f"{name}:set"
    if values_in(arg):
        yield "dynamic"
    elif type(arg) is not tuple and type(arg) is not float:
        yield f"{name}={arg}".lower()
    if any(type(item) in (int, float) and item < 0 for item in (arg if type(arg) is tuple else (arg,))):
        yield f"{name}:negative"
