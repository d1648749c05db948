"""Find where two programs' values first differ, by running both again and comparing what corresponds.

The diff's alignment says which values correspond, and so do the results of modules. Only those that a wrong output
depends on are blamed, and the search back from it stops at values that agree.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lowering.analysis.memory import Memory
from lowering.ir import subgraphs
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.origins import Module
from lowering.ir.program import Program
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.matching import operand_pairs
from lowering.tools.verification.closeness import Distance, as_real, default_rtol
from lowering.tools.verification.results import Culprit

_ELEMENTS = 1 << 25  # that a trace keeps, of all values together
_WIDTHS = (251, 1021, 4093, 16381, 65521)  # primes, so that no dimension of a tensor lines up with them


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    numbers: torch.Tensor


class Trace:
    """An observer that keeps each value's first contents. A large tensor is summed into a fixed number of bins."""

    def __init__(self, values: int) -> None:
        self._width = max((width for width in _WIDTHS if width * values <= _ELEMENTS), default=_WIDTHS[0])
        self.sketches: dict[Value, Sketch] = {}  # in the order in which they were computed

    def __call__(self, value: Value, item: Any) -> None:
        if value in self.sketches or not isinstance(item, torch.Tensor | int | float):
            return
        tensor = as_real(item)
        if tensor.numel() > _ELEMENTS * 32:  # a broadcast view can be of any size
            return
        numbers = tensor.flatten().to(torch.float64 if tensor.dtype.itemsize == 8 else torch.float32, copy=True)
        if len(numbers) > self._width:
            numbers = numbers.nan_to_num_(1e30).clamp_(-1e30, 1e30)
            numbers = torch.nn.functional.pad(numbers, (0, -len(numbers) % self._width)).view(-1, self._width).sum(0)
        self.sketches[value] = Sketch(tuple(tensor.shape), tensor.dtype, numbers)


class Search:
    """`error` is the relative error of the wrong output. A value with far less than that is taken to agree."""

    def __init__(self, old: Program, new: Program, seen: tuple[Trace, Trace], error: float, bound: float) -> None:
        self._old, self._new, self._error, self._bound = old, new, error, bound
        self._traces, self._sketches = seen, seen[0].sketches | seen[1].sketches
        self._matching = Alignment(old, new).matching
        self._errors: dict[tuple[Value, Value], float | None] = {}

    def first_difference(self, outputs: Iterable[Value]) -> Culprit | None:
        """`outputs` are values of the new program."""
        nodes = self._matching.nodes
        suspects = self._find_suspects(outputs)
        ours = _module_results(self._old)
        results = {value: ours[module] for module, value in _module_results(self._new).items() if module in ours}
        for value in filter(suspects.__contains__, self._traces[1].sketches):
            node = value.producer
            if node in nodes and (error := self._error_of_results(node)):
                return self._blame_operands(node) or self._blame_node(node, error)
            if node and value in results and (error := self._error_of(results[value], value)):
                return Culprit(node.site, "b", error)
        return self._blame_operands(self._new.graph.sink, suspects)

    def _find_suspects(self, outputs: Iterable[Value]) -> set[Value]:
        """What the outputs depend on, through values that differ or cannot be compared."""
        memory = Memory.declared(self._new)
        found, groups, pending = set[Value](), set[Value](), list(outputs)
        while pending:
            if (value := pending.pop()) in found:
                continue
            found.add(value)
            if (group := memory.group(value)) not in groups:
                groups.add(group)
                pending += (result for writer in memory.writers(value) for result in writer.results)
            node = value.producer
            if node is None or (node in self._matching.nodes and self._error_of_results(node) == 0):
                continue
            partner = self._matching.nodes.get(node)
            agreeing = {b for a, b in operand_pairs(partner, node) if self._error_of(a, b) == 0} if partner else set()
            pending += (operand for operand in node.operands if operand not in agreeing or memory.is_written(operand))
            pending += values_in([graph.outputs for graph in node.subgraphs])
        return found

    def _error_of_results(self, node: Node) -> float | None:
        partner = self._matching.nodes[node]
        errors = [self._error_of(*pair) for pair in zip(partner.results, node.results, strict=False)]
        return max((error for error in errors if error is not None), default=None)

    def _error_of(self, old: Value, new: Value) -> float | None:
        """The relative error; 0 if the two agree; None if they cannot be compared, or both are blank."""
        if (old, new) not in self._errors:
            ours, theirs, error = self._sketches.get(old), self._sketches.get(new), None
            if ours and theirs and ours.shape == theirs.shape:
                distance = Distance(ours.numbers, theirs.numbers)
                rounding = max(default_rtol(ours.dtype), default_rtol(theirs.dtype), self._bound)
                is_blank = not distance.largest and not bool(ours.numbers.nan_to_num(0).any())
                differs = distance.relative > min(rounding, self._error / 4)
                error = None if is_blank else distance.relative if differs else 0.0
            self._errors[old, new] = error
        return self._errors[old, new]

    def _blame_operands(self, node: Node, among: set[Value] | None = None) -> Culprit | None:
        """Where a node reads what only one program computes, and it differs, the fault lies in that computation."""
        nodes = self._matching.nodes
        for old, new in operand_pairs(nodes[node], node):
            if (among is None or new in among) and (error := self._error_of(old, new)):
                if new.producer and new.producer not in nodes:
                    return Culprit(new.producer.site, "b", error)
                if old.producer and old.producer not in nodes:
                    return Culprit(old.producer.site, "a", error)
                if among is not None and new.producer:
                    return Culprit(new.producer.site, "b", error)
        return None

    def _blame_node(self, node: Node, error: float) -> Culprit:
        for old, new in operand_pairs(self._matching.nodes[node], node):
            old, new = _find_outer_value(old), _find_outer_value(new)
            ours, theirs = self._old.weight_of(old), self._new.weight_of(new)
            if ours and theirs and self._matching.values.get(old) is new:
                if ours.blob.checksum() != theirs.blob.checksum():
                    return Culprit(node.site, "b", error, f"the weight {self._new.inputs[new].target} differs")
        return Culprit(node.site, "b", error)


def _module_results(program: Program) -> dict[Module, Value]:
    """For each call of a module that gives one tensor, that tensor. A module comes after those that hold it."""
    leaving: dict[Module, set[Value]] = {}
    for node in program.graph.walk():
        for value in node.results:
            for user in value.uses if value.is_tensor else ():
                if user.modules is not node.modules:
                    for module in set(node.modules).difference(user.modules):
                        leaving.setdefault(module, set()).add(value)
    return {module: leaving[module].pop() for module in sorted(leaving) if len(leaving[module]) == 1}


def _find_outer_value(value: Value) -> Value:
    """The operand that a subgraph's input receives."""
    while value.producer is None and value.graph.owner is not None:
        if (outer := dict(subgraphs.bindings(value.graph.owner)).get(value)) is None:
            break
        value = outer
    return value
