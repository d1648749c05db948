"""The values that can be computed before the program runs, each computed only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from lowering.bridge.interpreter import Values
from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.rewrite.folding.turns import TurnCounter


class Contents:
    def __init__(self, program: Program) -> None:
        self.nodes: dict[Node, int] = {}  # the nodes that can be computed, numbered in the order to run them
        self.links: dict[Value, Value] = {}  # a value at the edge of a subgraph, and the one that it is
        self._values = Values(program)
        self._done: set[Node] = set()

    def origin(self, value: Value) -> Value:
        while value in self.links:
            value = self.links[value]
        return value

    def __getitem__(self, value: Value) -> Any:
        value = self.origin(value)
        if value not in self._values:
            for node in self._pending([value]):
                self._step(node)
        return self._values[value]

    def __setitem__(self, value: Value, content: Any) -> None:
        self._values[value] = content

    def run(self, node: Node) -> None:
        """Compute a node now, as one that checks something or touches memory that is written must be."""
        for earlier in self._pending(node.operands):
            self._step(earlier)
        self._step(node)

    def deliver(self, wanted: Iterable[Value], take: Callable[[Value, torch.Tensor], None]) -> None:
        """Compute many values, and hold each intermediate one only until its last use. Call it last."""
        waiting: dict[Value, list[Value]] = {}
        for value in wanted:
            waiting.setdefault(self.origin(value), []).append(value)
        nodes = self._pending(waiting)
        last_use = {self.origin(value): node for node in nodes for value in (*node.results, *node.operands)}
        for origin in [origin for origin in waiting if origin in self._values or origin.producer is None]:
            for value in waiting.pop(origin):
                take(value, self._values[origin])
        for node in nodes:
            self._step(node)
            for origin in node.results:
                for value in waiting.get(origin, ()):
                    take(value, self._values[origin])
            for value in (*node.operands, *node.results):
                if value in self.links or last_use[value] is node:
                    self._values.pop(value, None)

    def _pending(self, values: Iterable[Value]) -> list[Node]:
        found: set[Node] = set()
        stack = list(values)
        while stack:
            value = self.origin(stack.pop())
            node = value.producer
            if node is not None and value not in self._values and node not in found and node not in self._done:
                found.add(node)
                stack += node.operands
        return sorted(found, key=self.nodes.__getitem__)

    def _step(self, node: Node) -> None:
        values = self._values
        values.update({value: values[self.origin(value)] for value in node.operands if value in self.links})
        with torch.no_grad():
            TurnCounter().step(node, values)
        self._done.add(node)
        if node.packet in families.UNINITIALIZED:  # the same input must give the same bytes
            values[node.results[0]].zero_()
