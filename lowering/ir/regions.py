"""Move nodes out of a subgraph and into one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lowering.ir.graph import Arg, Argument, Graph, Node, Value, map_values, values_in
from lowering.ir.leaves import leaves_of
from lowering.ir.subgraphs import passed_by


class Inlined(NamedTuple):
    nodes: list[Node]
    results: list[tuple[Value, Arg]]  # each result of the owner, with what stands for it now


def inline(body: Graph) -> Inlined:
    """Replace the node that owns `body` by one run of it. Nodes that name no module take the owner's."""
    owner = body.owner
    assert owner is not None and owner.graph is not None
    graph = owner.graph
    mapping: dict[Value, Arg] = dict(zip(body.inputs, passed_by(owner), strict=True))
    copies = graph.copy_nodes(body.nodes(), mapping, owner)
    for copy in copies:
        if not copy.modules and "nn_module_stack" in owner.metadata:
            copy.metadata = {**copy.metadata, "nn_module_stack": owner.metadata["nn_module_stack"]}
    pairs = zip(leaves_of(owner.outputs), map_values(body.outputs, mapping.__getitem__), strict=False)
    results = [(old, new) for old, new in pairs if type(old) is Value]
    for old, new in results:
        old.replace_uses(new)
    graph.remove(owner)
    return Inlined(copies, results)


def enclose(run: Sequence[Node], op: str, settings: Sequence[Argument], like: Node, fields: Mapping[str, Any]) -> Node:
    """Replace consecutive nodes by a wrapper, `op(*settings, body, *operands)`. `fields` are the body's unknown."""
    graph, members = run[0].graph, set(run)
    assert graph is not None
    read = (value for node in run for value in (*node.operands, *values_in(node.annotations)))
    operands = list(dict.fromkeys(value for value in read if value.producer not in members))
    made = [value for node in run for value in node.results]
    results = [value for value in made if not members.issuperset([*value.uses, *(value.mentions or ())])] or made[-1:]
    body = Graph(graph.fresh_name("submod"))
    body.unknown = {**fields, "is_single_tensor_return": False}
    body.inputs = [Value(body, value.name, value.type) for value in operands]
    body.names.update(value.name for value in operands)
    mapping: dict[Value, Arg] = dict(zip(operands, body.inputs, strict=True))
    body.copy_nodes(run, mapping)
    body.outputs = [mapping[value] for value in results]
    arguments = [*settings, *(Argument("", arg) for arg in (body, *operands))]
    wrapper = graph.add(op, arguments, [value.type for value in results], before=run[0], like=like)
    graph.remove(*run)
    for old, new in zip(results, wrapper.results, strict=True):
        old.replace_uses(new)
    return wrapper
