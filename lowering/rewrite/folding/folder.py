"""Fold a program: bind, compute what can be computed, store what is worth storing, and drop the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.errors import Problem
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.samples import Leaf
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding import binding, control
from lowering.rewrite.folding.knowledge import Knowledge
from lowering.rewrite.folding.storing import Policy, Store


class Folded(NamedTuple):
    counts: dict[str, int]
    left: list[Problem]
    is_exact: bool  # false if a value that another device would have computed was computed on the CPU


def fold(
    program: Program, policy: Policy, leaves: Mapping[Value, Leaf], sizes: Mapping[str, int] | None = None
) -> Folded:
    """`leaves` are the user inputs to bind, and `sizes` the dynamic sizes to fix besides theirs."""
    nodes, symbols = program.graph.node_count, liveness.symbols_in(program)
    old, idle = set(program.weight_inputs), set(liveness.unused_weights(program))
    bound = binding.bind(program, leaves, sizes)
    asserts = branches = 0
    with Editor(program) as editor:
        while True:
            knowledge = Knowledge(program, editor).gather()
            asserts, branches = asserts + knowledge.asserts, branches + len(knowledge.decided)
            if not knowledge.decided:
                break
            control.take_branches(knowledge.decided, editor)
        store = Store(knowledge, policy, bound)
        store.apply()
        sweep(program)
    program.remove_weights(value for value in liveness.unused_weights(program) if value not in idle)
    added = [value.tensor for value in program.weight_inputs if value not in old]
    counts = {
        "nodes": nodes - program.graph.node_count,
        "asserts": asserts,
        "branches": branches,
        "symbols": len(symbols - liveness.symbols_in(program)),
        "constants": len(added),
        "bytes": sum(tensor.nbytes for tensor in added),
        "weights": len(old - set(program.weight_inputs)),
    }
    return Folded(counts, store.left, all(tensor.device.kind == "cpu" for tensor in added))


def sweep(program: Program) -> None:
    liveness.remove_dead_nodes(program)
    while control.narrow_subgraphs(program.graph):
        liveness.remove_dead_nodes(program)
