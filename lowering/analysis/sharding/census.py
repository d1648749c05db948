"""Count split values straight from the annotations, so that `inspect` need not load the rules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lowering.ir.graph import Node, Value
from lowering.ir.program import Program

KEY = "shard"


def count_split(program: Program, weights: Iterable[Value], nodes: Iterable[Node]) -> int:
    """How many of these weights, and of these nodes' results, are recorded as split on some axis."""
    recorded: list[Any] = []
    match program.annotations.get(KEY):
        case {"inputs": dict(inputs)}:
            recorded += (inputs.get(value.name) for value in weights)
        case _:
            return 0
    for node in nodes:
        match node.annotations.get(KEY):
            case {"results": list(results)}:
                recorded += results
    return sum(isinstance(placed, list) and any(isinstance(axis, dict) for axis in placed) for placed in recorded)
