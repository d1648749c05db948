"""Run a program as far as needed, and copy the values that flow at chosen places."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from lowering.bridge import batching
from lowering.bridge.interpreter import Interpreter, Values
from lowering.errors import CannotLower
from lowering.ir.expressions import Sym
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import sizes_in

Moment = tuple[Value, Node]  # a value, just before a node runs. The graph's sink stands for the end.
StandIn = Callable[[Value, Mapping[str, int]], Any]  # makes up a value, given the dynamic sizes so far


class _Complete(Exception):
    pass


class Recording(Interpreter):
    """With `stand_in`, a node that cannot run here gets made-up results."""

    def __init__(
        self, program: Program, inputs: Sequence[Any], moments: Iterable[Moment], stand_in: StandIn | None = None
    ) -> None:
        super().__init__()
        self.contents: dict[Moment, Any] = {}
        self.sizes: dict[str, int] = {}  # of the symbols that were met
        self.is_true = True  # whether nothing was made up
        self._program, self._stand_in = program, stand_in
        self._due: dict[Node, list[Value]] = {}
        for value, node in moments:
            self._due.setdefault(node, []).append(value)
        self._held: dict[Value, Any] = {value: None for values in self._due.values() for value in values}
        copies = [item.clone() if isinstance(item, torch.Tensor) else item for item in inputs]
        for value, item in zip(program.user_inputs, copies, strict=True):
            self._note(value, item)
        with torch.random.fork_rng(devices=[]), contextlib.suppress(_Complete):
            torch.default_generator.manual_seed(0)
            self.run(program, copies)
            self._copy_due(program.graph.sink, Values(program))

    def step(self, node: Node, values: Values) -> None:
        if node.graph is not self._program.graph:
            return super().step(node, values)
        self._copy_due(node, values)
        try:
            super().step(node, values)
        except CannotLower:
            if self._stand_in is None:
                raise
            values.update((value, self._stand_in(value, self.sizes)) for value in node.results)
            self.is_true = False
        for value in node.results:
            self._note(value, values[value])

    def _note(self, value: Value, item: Any) -> None:
        if value in self._held:
            self._held[value] = item
        if isinstance(item, torch.Tensor | int) and any(isinstance(size, Sym) for size in sizes_in(value.type)):
            actual = item.shape if isinstance(item, torch.Tensor) else [item]
            self.sizes = bind_sizes([(value.type, actual)]) | self.sizes

    def _copy_due(self, node: Node, values: Values) -> None:
        for value in self._due.pop(node, ()):
            item = values[value] if self._program.weight_of(value) else self._held[value]
            if batching.is_batched(item):
                raise CannotLower(f"{value.name} lies inside torch.vmap, which cannot be cut")
            self.contents[value, node] = item.clone() if isinstance(item, torch.Tensor) else item
        if not self._due:
            raise _Complete
