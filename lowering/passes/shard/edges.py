"""Give the values at a module's edge nodes of their own, on which a plan's marks can stand."""

from __future__ import annotations

from itertools import groupby

from lowering.analysis.sharding.completion import ALIAS, add_alias
from lowering.analysis.structure.scopes import split_path
from lowering.ir.graph import Node
from lowering.ir.program import Program
from lowering.passes.shard.paths import Words
from lowering.passes.shard.plan_file import Entry


def expose(program: Program, path: Words, entry: Entry) -> list[Node]:
    """An alias in each graph in which the module has nodes. Inputs count in the order of their first use."""
    assert entry.edge is not None
    (side, position), aliases = entry.edge, []
    nodes = (node for node in program.graph.walk() if any(split_path(one.path) == path for one in node.modules))
    for graph, run in groupby(nodes, lambda node: node.graph):
        inside = dict.fromkeys(run)
        if graph is None or (graph.owner and any(split_path(one.path) == path for one in graph.owner.modules)):
            continue
        if side == "input":
            read = (value for node in inside for value in node.operands if value.producer not in inside)
            values = [value for value in dict.fromkeys(read) if value.is_tensor and not program.weight_of(value)]
        else:
            made = (value for node in inside for value in node.results if value.is_tensor)
            values = [value for value in made if any(user not in inside for user in value.uses)]
        if position >= len(values):
            raise entry.error(f"{'.'.join(path)} has {len(values)} tensors as {side}s, which count from 0")
        value = values[position]
        if side == "output":
            aliases.append(add_alias(value))
            continue
        users = [node for node in inside if node in value.uses]
        aliases.append(graph.add(ALIAS, {"self": value}, value.type, before=users[0], like=users[0]))
        for user in users:
            user.replace_operand(value, aliases[-1].result)
    if not aliases:
        raise entry.error(f"{'.'.join(path)} is no module that computes anything")
    return aliases
