"""What a stage must store for the weights that it reads, and which weights are state that outlives a call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lowering.analysis.memory import Memory
from lowering.archive.blobs import Blob
from lowering.ir.elements import trimmed
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.program import Data, InputKind, Program, Weight


class Holdings:
    def __init__(self, program: Program) -> None:
        # A custom op may well update a buffer, such as a cache. One that wrote to parameters would be training.
        self.memory = Memory.declared(program)
        with_custom_ops = Memory.of(program)

        def is_written(value: Value) -> bool:
            spec = program.inputs[value]
            memory = self.memory if spec.kind is InputKind.PARAMETER else with_custom_ops
            return spec.kind is InputKind.OBJECT or memory.is_written(value)

        stored = {value: program.weights[program.inputs[value].target] for value in program.weight_inputs}
        written = self.memory.written_inputs(also=is_written)
        # By the memory that they share. Such weights are stored once, and passed on to later stages.
        self.state: dict[Blob, list[Value]] = {}
        self.written_inputs = [value for value in program.user_inputs if value.is_tensor and value in written]
        self.weights: dict[Value, Weight] = {}
        windows: dict[Any, Blob] = {}
        for value, weight in stored.items():
            if value in written:
                self.state.setdefault(weight.blob, []).append(value)
            elif weight.type and not weight.is_pickled and not self.memory.is_pinned(value):
                # Weights may be slices of one flat storage, which no stage should carry whole.
                tensor_type, blob = trimmed(Data(weight.type, weight.blob))
                blob = windows.setdefault((weight.blob, weight.type.extent, blob.size), blob)
                weight = replace(weight, type=tensor_type, blob=blob)
            self.weights[value] = weight
        by_target = {program.inputs[value].target: value for value in stored}
        # Of a functional program: the state that it writes, and the output that holds the new contents.
        self.renewed: dict[Value, Value] = {
            by_target[spec.target]: output
            for output, spec in zip(program.graph.outputs, program.outputs, strict=True)
            if spec.kind in ("buffer_mutation", "parameter_mutation") and type(output) is Value
        }
        self._renewed_by = {new.producer: state for state, new in self.renewed.items()}
        self._sizes = {weight.blob: weight.nbytes for weight in self.weights.values()}

    def is_state(self, value: Value) -> bool:
        return value in self.weights and self.weights[value].blob in self.state

    def read_by(self, node: Node) -> list[Value]:
        """The weights among a node's operands, and those that its annotations refer to."""
        return [value for value in (*node.operands, *values_in(node.annotations)) if value in self.weights]

    def blobs(self, nodes: Sequence[Node]) -> set[Blob]:
        """What a stage of these nodes may have to store: the weights that they read, and the state that they renew."""
        values = [value for node in nodes for value in self.read_by(node)]
        values += (self._renewed_by[node] for node in nodes if node in self._renewed_by)
        return {self.weights[value].blob for value in values}

    def sizes(self, blobs: Iterable[Blob]) -> dict[Blob, int]:
        return {blob: self._sizes[blob] for blob in blobs}

    def size_of(self, blobs: Iterable[Blob]) -> int:
        return sum(self.sizes(blobs).values())
