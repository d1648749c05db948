"""Layers that apply a weight: matrix products, convolutions and embeddings, found by their rules and not by names."""

from __future__ import annotations

from typing import NamedTuple

from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.placements import Shard
from lowering.analysis.sharding.rules.kinds import Einsum
from lowering.ir.graph import Value
from lowering.ir.ops import effects


class Layer(NamedTuple):
    step: Step
    port: int  # of the weight, which may have been dequantized or transposed on its way
    weight: Value  # as it is stored
    row: int  # the dim at `port` that is summed over: input features, or the vocabulary
    column: int  # the dim of the output features

    @property
    def is_embedding(self) -> bool:
        return self.step.node.packet == "aten.embedding"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.step.operands[self.port].tensor.sizes


class Layers:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.stored: dict[Value, Value] = {}  # for a value computed from weights alone: the largest of them
        self.from_inputs: set[Value] = set()  # values that depend on the elements of the caller's inputs
        self.by_step: dict[Step, Layer] = {}
        for step in flow.steps:
            self._visit(step)

    def _visit(self, step: Step) -> None:
        read = [value for port, value in enumerate(step.operands) if not step.rule or port not in step.rule.unread]
        if step.role is Role.WEIGHT:
            self.stored[step.results[0]] = step.results[0]
        elif step.role is Role.INPUT or not self.from_inputs.isdisjoint(read):
            self.from_inputs.update(step.results)
        if read and all(value in self.stored for value in read):
            if not effects.is_random(step.node):
                largest = max((self.stored[value] for value in read), key=lambda value: value.tensor.numel)
                self.stored.update(dict.fromkeys(step.results, largest))
        elif isinstance(step.rule, Einsum) and step.rule.summed and (layer := self._layer(step, step.rule)):
            self.by_step[step] = layer

    def _layer(self, step: Step, rule: Einsum) -> Layer | None:
        labelled = (port for port in range(len(step.operands)) if any(label is not None for label in rule.labels[port]))
        factors = [port for port in labelled if port not in rule.added]
        stored = [port for port in factors if step.operands[port] in self.stored]
        if len(factors) != 2 or len(stored) != 1:
            return None
        (port,) = stored
        labels, other = rule.labels[port], rule.labels[sum(factors) - port]
        free = [label for label in rule.labels[-1] if label not in other]
        rows = [dim for dim, label in enumerate(labels) if label is not None and label in rule.summed]
        columns = [dim for dim, label in enumerate(labels) if label is not None and label in free]
        return Layer(step, port, self.stored[step.operands[port]], rows[0], columns[0]) if rows and columns else None

    def as_stored(self, layer: Layer, shard: Shard) -> Shard | None:
        """The split of the stored weight that gives the layer this split."""
        value = layer.step.operands[layer.port]
        while value is not layer.weight:
            step, port = self._flow.sources[value]
            strategy = step.rule and step.rule.follow(port, shard)
            at = next(at for at, operand in enumerate(step.operands) if self.stored.get(operand) is layer.weight)
            if not strategy or not isinstance(found := strategy[at], Shard):
                return None
            value, shard = step.operands[at], found
        return shard
