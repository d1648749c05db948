"""A size that the target cannot compute is read off a tensor that has it."""

from __future__ import annotations

from collections.abc import Callable

from lowering.ir.expressions import Sym
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.types import ScalarType


def read_sizes_off_tensors(graph: Graph, is_legal: Callable[[Node], bool]) -> None:
    """The arithmetic that gave them is left for dead."""
    carriers: dict[str, tuple[Value, int]] = {}
    refused: dict[Value, str] = {}  # each with its expression
    for node in graph:
        for value in dict.fromkeys(node.operands):
            if value in refused and (found := carriers.get(refused[value])):
                arguments = {"self": found[0], "dim": found[1]}
                size = graph.add("aten.sym_size.int", arguments, value.type, before=node, like=node)
                node.replace_operand(value, size.result)
        for value in node.results:
            if value.is_tensor:
                sizes = enumerate(value.tensor.shape)
                carriers |= {str(size): (value, dim) for dim, size in sizes if isinstance(size, Sym)}
            elif isinstance(value.type, ScalarType) and value.type.kind == "int":
                if not is_legal(node) or not refused.keys().isdisjoint(node.operands):
                    refused[value] = str(value.type.value)
