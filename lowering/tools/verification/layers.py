"""The error that each module adds, beside the error that has built up there.

Where two nodes correspond, so do their operands. The candidate runs twice. In the second run each such operand is
measured and then set to the original's, so its error is only what was added since the operands before it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lowering.analysis.dependence import Dependence
from lowering.analysis.memory import Memory
from lowering.analysis.structure.scopes import Scopes
from lowering.bridge import batching
from lowering.bridge.interpreter import Values
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.matching import operand_pairs
from lowering.tools.verification.candidate import Candidate
from lowering.tools.verification.closeness import Distance, as_real
from lowering.tools.verification.inputs import Supply, convert_complex, split_given
from lowering.tools.verification.results import Layer
from lowering.tools.verification.runner import Runner

Place = tuple[Node, Value]  # an operand, as a node reads it
_WEIGHTED = families.LINEARS | families.ALL_CONVOLUTIONS | families.EMBEDDINGS
_MOVING = effects.VIEWS | effects.MAYBE_VIEWS | families.CLONES | families.CASTS
_FUSED = families.CLAMPS | families.aten("relu_ relu6_ hardtanh_ clamp_")  # into the layer before, by quantizers


class _Visitor(Runner, ABC):
    """Calls `visit` for each of the places, the first time that it is reached."""

    def __init__(self, deadline: float | None, places: Mapping[Node, list[Value]]) -> None:
        super().__init__(deadline)
        self._due = dict(places)

    @abstractmethod
    def visit(self, place: Place, values: Values) -> None: ...

    def _visit_operands(self, node: Node, values: Values) -> None:
        for value in self._due.pop(node, ()):
            if not batching.is_batched(values[value]):
                self.visit((node, value), values)

    def step(self, node: Node, values: Values) -> None:
        self._visit_operands(node, values)
        super().step(node, values)

    def run_graph(self, graph: Graph, values: Values) -> list[Any]:
        outputs = super().run_graph(graph, values)
        self._visit_operands(graph.sink, values)
        return outputs


class _Keeper(_Visitor):
    def __init__(self, deadline: float | None, places: Mapping[Node, list[Value]], memory: Memory) -> None:
        super().__init__(deadline, places)
        self.kept: dict[Place, torch.Tensor] = {}
        self._memory = memory

    def visit(self, place: Place, values: Values) -> None:
        tensor = values[place[1]]
        self.kept[place] = tensor.clone() if self._memory.is_written(place[1]) else tensor


class _Measurer(_Visitor):
    """With `memory`, it also corrects each operand."""

    def __init__(self, deadline: float | None, truth: Mapping[Place, torch.Tensor], memory: Memory | None) -> None:
        super().__init__(deadline, _by_node(truth))
        self.errors: dict[Place, float] = {}
        self._truth, self._memory = truth, memory

    def visit(self, place: Place, values: Values) -> None:
        value, expected = place[1], self._truth[place]
        want, got = as_real(expected), as_real(actual := values[value])
        if want.shape != got.shape:
            return
        self.errors[place] = Distance(want, got).relative
        if self._memory is None or not self.errors[place]:
            return
        expected = convert_complex(expected, to_complex=actual.is_complex())
        if 0 in actual.stride():  # it is expanded, and cannot be written to
            values[value] = expected.to(actual.dtype)
        else:
            values[value] = (actual if self._memory.is_pinned(value) else torch.empty_like(actual)).copy_(expected)


def _by_node(places: Iterable[Place]) -> dict[Node, list[Value]]:
    grouped: dict[Node, list[Value]] = {}
    for node, value in places:
        grouped.setdefault(node, []).append(value)
    return grouped


def measure(reference: Program, program: Program, given: Mapping[str, Any], deadline: float | None) -> list[Layer]:
    """The worst first."""
    candidate, places = Candidate(reference, program), _pair_places(reference, program)
    case = Supply(reference, split_given(given, reference), candidate.bound, [], candidate.sizes).first()
    keeper = _Keeper(deadline, _by_node(set(places.values())), Memory.declared(reference))
    keeper.run(reference, [case.inputs[value] for value in reference.user_inputs])
    truth = {place: keeper.kept[theirs] for place, theirs in places.items() if theirs in keeper.kept}
    free, corrected = _Measurer(deadline, truth, None), _Measurer(deadline, truth, Memory.declared(program))
    candidate.run(case, free)
    candidate.run(case, corrected)
    scopes, order = Scopes(program), {node: at for at, node in enumerate(program.graph.walk())}
    added: dict[str, dict[Value, float]] = {}  # a value of the original counts once, however many nodes read it
    last: dict[str, tuple[Node, float]] = {}
    for place, error in corrected.errors.items():
        owner = _find_owner(place)
        errors = added.setdefault(module := scopes.of(owner).path, {})
        errors[places[place][1]] = max(error, errors.get(places[place][1], 0))
        last[module] = owner, free.errors.get(place, math.nan)
    by_depth = sorted(last, key=lambda module: order[last[module][0]])
    layers = [
        Layer(
            module,
            depth,
            _decibels(math.hypot(*added[module].values())),
            _decibels(last[module][1]),
            last[module][0].site,
        )
        for depth, module in enumerate(by_depth)
    ]
    return sorted(layers, key=lambda layer: layer.added)


def _pair_places(reference: Program, program: Program) -> dict[Place, Place]:
    """The original's, by the candidate's. A weight is none: its error shows in the layer that reads it."""
    partners, is_computed = Alignment(reference, program).matching.nodes, Dependence(program).is_computed
    return {
        (node, new): (partners[node], old)
        for node in (*program.graph.walk(), *(graph.sink for graph in program.graph.graphs()))
        if node in partners and (node.results or node.op == "output")
        for old, new in operand_pairs(partners[node], node)
        if new.producer and _is_inexact(old) and _is_inexact(new) and is_computed(new)
    }


def _is_inexact(value: Value) -> bool:
    return value.is_tensor and (value.is_complex or "float" in value.tensor.dtype.name)


def _find_owner(place: Place) -> Node:
    """The node that made a value. Quantization belongs to the layer before it, or else to the one that it feeds."""
    reader, node = place[0], place[1].producer
    assert node is not None
    if not node.op.startswith(families.QUANTIZING_PREFIXES):
        return node
    while node.op.startswith(families.QUANTIZING_PREFIXES) and (earlier := node.operands[0].producer):
        node = earlier
    layer = node
    while (layer.packet in _FUSED or layer.packet in _MOVING) and (earlier := layer.operands[0].producer):
        layer = earlier
    if layer.packet in _WEIGHTED:
        return layer
    return reader if reader.packet in _WEIGHTED or node.op.startswith(families.QUANTIZING_PREFIXES) else node


def _decibels(relative_error: float) -> float:
    """Signal to noise."""
    return math.inf if relative_error == 0 else -20 * math.log10(relative_error)
