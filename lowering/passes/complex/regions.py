"""Find the complex part of a program. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lowering.analysis.groups import Groups
from lowering.analysis.obstacles import computes_in_complex
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.ops import families
from lowering.ir.paths import common_module
from lowering.ir.program import Program
from lowering.ir.subgraphs import bindings

# These have no real form at all, whatever PyTorch builds them from.
FACTORISATIONS = families.aten("""
    linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_svd linalg_svdvals svd linalg_qr qr geqrf
    linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_lstsq linalg_pinv
    _linalg_eigh _linalg_eigvals _linalg_svd _lu_with_info pinverse linalg_matrix_rank linalg_householder_product
    ormqr linalg_lu_solve lu_solve lu_unpack linalg_ldl_solve
""")


def is_complex(node: Node) -> bool:
    return computes_in_complex(node) or any(type(argument.value) is complex for argument in node.arguments)


def connected(graph: Graph, belongs: Callable[[Value], bool]) -> list[list[Value]]:
    """The values that belong, in groups: two are in one group if a node or a subgraph's edge joins them."""
    groups, found = Groups[Value](), dict[Value, None]()

    def join(values: Iterable[Any]) -> None:
        members = [value for value in values if type(value) is Value and belongs(value)]
        for value in members:
            found[value] = None
            groups.join(members[0], value)

    for value in graph.inputs:
        join([value])
    for node in graph.walk():
        if not node.op.startswith("higher_order.") or not node.subgraphs:
            join([*node.operands, *node.results])
            continue
        for pair in bindings(node):
            join(pair)
        for subgraph in node.subgraphs:
            for pair in zip(subgraph.outputs, node.results, strict=False):
                join(pair)
            if node.op in ("higher_order.while_loop", "higher_order.scan"):
                for pair in zip(subgraph.inputs, subgraph.outputs, strict=False):
                    join(pair)
    return groups.split(found)


class Region(NamedTuple):
    """Complex values that are computed from one another, and the nodes that touch them."""

    module: str  # the innermost that holds all its nodes
    nodes: int
    values: int
    sources: list[str]  # the ops, inputs and weights by which it is entered
    sinks: list[str]  # the ops by which it is left


def regions(program: Program) -> list[Region]:
    return [_describe(program, values) for values in connected(program.graph, lambda value: value.is_complex)]


def _describe(program: Program, values: list[Value]) -> Region:
    sources: dict[str, None] = {}
    sinks: dict[str, None] = {}
    nodes: dict[Node, None] = {}
    for value in values:
        if value.producer is None and value.graph.owner is None:
            sources[program.inputs[value].target or value.name] = None
        if value.graph.owner is None and value.graph.sink in value.uses:
            sinks["output"] = None
        nodes |= {node: None for node in (value.producer, *value.uses) if node and node is not value.graph.sink}
    for node in nodes:
        if not node.subgraphs and node.results:
            name = node.packet.removeprefix("aten.")
            if not any(value.is_complex for value in node.operands):
                sources[name] = None
            if not any(value.is_complex for value in node.results) and node.results[0].is_tensor:
                sinks[name] = None
    module = common_module(node.module for node in nodes if node.modules)
    return Region(module, len(nodes), len(values), list(sources), list(sinks))
