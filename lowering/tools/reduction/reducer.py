"""One reduction: its tries, its limits, and the smallest program so far that fails as the first did."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowering.bridge.interpreter import Interpreter
from lowering.errors import BadInput, CannotLower
from lowering.ir import acceptance, samples, storage
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.rewrite.cutting.excerpts import Excerpt, Excerpts
from lowering.rewrite.folding import folder
from lowering.rewrite.folding.storing import Policy
from lowering.rewrite.sample_call import read_call
from lowering.tools.reduction import search
from lowering.tools.reduction.faults import Fault
from lowering.tools.reduction.judges import Judge
from lowering.tools.verification import seeds
from lowering.tools.verification.inputs import Supply


class Limits(NamedTuple):
    try_seconds: float = 300
    seconds: float = math.inf
    tries: float = math.inf


class Exhausted(Exception):
    """The time or the tries are spent."""


class Reducer:
    """`best`, `fault` and `culprits` are valid whenever it is stopped, once `start` has returned true."""

    def __init__(self, judge: Judge, limits: Limits, announce: Callable[[str], None] = lambda text: None) -> None:
        self._judge, self._limits, self._announce = judge, limits, announce
        self._deadline = time.monotonic() + limits.seconds
        self._verdicts: dict[frozenset[Node], bool] = {}
        self.tries = 0
        self.notes: list[str] = []
        self.best: Program | None = None
        self.culprits: list[Node] = []  # the nodes of the whole that `best` has; none while that is the whole

    def start(self, program: Program) -> bool:
        """Whether the program fails."""
        whole = replace(program, name="model", others=[])
        if fault := self.attempt(whole):
            self.best, self._first, self.fault = whole, fault, fault
        return bool(fault)

    def attempt(self, program: Program) -> Fault | None:
        seconds = min(self._limits.try_seconds, self._deadline - time.monotonic())
        if seconds <= 0 or self.tries >= self._limits.tries:
            raise Exhausted
        self.tries += 1
        best = f"; the best so far has {self.best.graph.node_count:,}" if self.best else ""
        self._announce(f"try {self.tries}, of {program.graph.node_count:,} nodes{best}")
        fault = self._judge(program, seconds)
        if fault and fault.kind == "hung" and seconds < self._limits.try_seconds:
            raise Exhausted
        return fault

    def offer(self, program: Program) -> bool:
        """Make the program the best, if it fails as the first did."""
        try:
            fault = self.attempt(program)
        except CannotLower:  # it is not one that a converter may be given
            return False
        if fault and fault.is_like(self._first):
            self.best, self.fault = program, fault
        return self.best is program

    def shrink(self, suspected_ops: Iterable[str] = ()) -> None:
        assert self.best is not None
        supply = Supply(self.best, {}, {}, self.notes)
        self._excerpts = Excerpts(self.best, list(supply.first().inputs.values()), _make_up)
        nodes, site = self._excerpts.whole.graph.nodes(), self._first.site
        suspects = [node for node in nodes if site and node.name == site.node]
        firsts = {node.op: node for node in reversed(nodes)}
        search.shrink(nodes, self._fails, [*suspects, *(firsts[op] for op in suspected_ops if op in firsts)])

    def cut(self, nodes: Iterable[Node]) -> Program | None:
        """None if these nodes of the whole make no valid program."""
        try:
            excerpt = self._excerpts.cut(set(nodes))
        except CannotLower:
            return None
        return excerpt.program if _can_run(excerpt) else None

    @property
    def whole(self) -> Program:
        return self._excerpts.whole

    def _fails(self, nodes: frozenset[Node]) -> bool:
        if nodes not in self._verdicts:
            program = self.cut(nodes)
            self._verdicts[nodes] = program is not None and self.offer(program)
            if self._verdicts[nodes]:
                self.culprits = [node for node in self.whole.graph if node in nodes]
        return self._verdicts[nodes]

    def fix_sizes(self) -> None:
        """A case is plainer without dynamic sizes, if the failure can do without them."""
        assert self.best is not None
        program = self.best.copy()
        stored = samples.read(program)
        if not self.culprits or not (sizes := acceptance.sizes_of(samples.types_of(stored))):
            return
        numbers = {value: leaf for value, leaf in stored.items() if not value.is_tensor}
        try:
            folder.fold(program, Policy(0), numbers, sizes)
        except CannotLower:
            return
        program.members = storage.plain_members()
        if not self.offer(program):
            self.notes.append("it fails only while its sizes are dynamic")


def _make_up(value: Value, sizes: Mapping[str, int]) -> Any:
    return seeds.make_up(value, sizes, seeds.MILD, torch.Generator().manual_seed(0))


def _can_run(excerpt: Excerpt) -> bool:
    """A cut that breaks the program would fail any test, for a reason of its own."""
    if excerpt.expected is not None:
        try:
            Interpreter().run(excerpt.program, read_call(excerpt.program, None))
        except (CannotLower, BadInput):
            return False
    return True
