"""Open `no_grad` and `autocast` regions so that they can be cut, and close them again in each stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

from lowering.ir.graph import Arg, Argument, Graph, Node, Value, copy_annotations, map_values, values_in
from lowering.ir.program import Program
from lowering.ir.subgraphs import WRAPPERS, passed_by

Regions = dict[Node, tuple[Node, ...]]  # for a node, the wrappers that it was in, outermost first

_DIVISIBLE = ("higher_order.wrap_with_autocast", "higher_order.wrap_with_set_grad_enabled")


def open_all(program: Program) -> Regions:
    """Inline each region that reads several weights."""
    graph, regions = program.graph, Regions()
    pending = graph.nodes()
    for wrapper in pending:
        if wrapper.op not in _DIVISIBLE or sum(program.weight_of(it) is not None for it in wrapper.operands) < 2:
            continue
        (body,) = wrapper.subgraphs
        mapping: dict[Value, Arg] = dict(zip(body.inputs, passed_by(wrapper), strict=True))
        copies = {node: graph.copy_node(node, mapping, before=wrapper) for node in body}
        for node, copy in copies.items():
            copy_annotations(node, copy, mapping)
            regions[copy] = (*regions.get(wrapper, ()), wrapper)
        results = wrapper.outputs[0] if [*map(type, wrapper.outputs)] == [tuple] else wrapper.outputs
        for outer, inner in zip(results, map_values(body.outputs, mapping.__getitem__), strict=False):
            if type(outer) is Value:
                outer.replace_uses(inner)
        graph.remove(wrapper)
        pending += copies.values()
    return regions


def close_all(graph: Graph, regions: Mapping[Node, tuple[Node, ...]]) -> None:
    """Put each run of nodes back into a region like the one that it came from, the innermost first."""
    inside = dict(regions)
    for depth in range(max(map(len, inside.values()), default=0), 0, -1):
        for wrappers, run in groupby(graph.nodes(), lambda node: inside.get(node, ())):
            if len(wrappers) == depth:
                inside[_enclose(graph, list(run), wrappers[-1])] = wrappers[:-1]


def _enclose(graph: Graph, run: Sequence[Node], like: Node) -> Node:
    members = set(run)
    read = (it for node in run for it in (*node.operands, *values_in(node.annotations)))
    operands = list(dict.fromkeys(it for it in read if it.producer not in members))
    made = [it for node in run for it in node.results]
    results = [it for it in made if not members.issuperset([*it.uses, *(it.mentions or ())])] or made[-1:]
    body = Graph(graph.fresh_name("submod"))
    body.unknown = like.subgraphs[0].unknown | {"is_single_tensor_return": False}
    body.inputs = [Value(body, it.name, it.type) for it in operands]
    body.names.update(it.name for it in operands)
    mapping: dict[Value, Arg] = dict(zip(operands, body.inputs, strict=True))
    for node, copy in [(node, body.copy_node(node, mapping)) for node in run]:
        copy_annotations(node, copy, mapping)
    body.outputs = [mapping[it] for it in results]
    settings = like.arguments[: WRAPPERS[like.op] - 1]
    arguments = [*settings, *(Argument("", it) for it in (body, *operands))]
    wrapper = graph.add(like.op, arguments, [it.type for it in results], before=run[0], like=like)
    graph.remove(*run)
    for old, new in zip(results, wrapper.results, strict=True):
        old.replace_uses(new)
    return wrapper
