"""Choose the known tensors that become constants, and put them in. The nodes behind them are then dead."""

from __future__ import annotations

from collections import Counter
from hashlib import sha256
from typing import Any, NamedTuple

import torch

from lowering.bridge import tensors
from lowering.errors import CannotLower, Problem
from lowering.ir import subgraphs
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.program import InputKind
from lowering.ir.types import FLOATING, DType
from lowering.rewrite.folding.dependence import is_data_dependent
from lowering.rewrite.folding.knowledge import Knowledge
from lowering.support.sections import size_text

_NOT_NARROW = 1 << 10  # an item size that no dtype exceeds


class Policy(NamedTuple):
    limit: int  # the bytes that one new constant may have, unless it replaces weights as large
    weights: bool = True  # whether to fold what follows from parameters and buffers alone


class _Source(NamedTuple):
    """Of all that a value is computed from, the tensor with the most elements."""

    numel: int
    itemsize: int
    only_weights: bool = False


class Store:
    def __init__(self, knowledge: Knowledge, policy: Policy, bound: set[Value]) -> None:
        self.left: list[Problem] = []
        self._knowledge, self._policy, self._bound = knowledge, policy, bound
        self._program, self._memory, self._nodes = knowledge.program, knowledge.memory, knowledge.contents.nodes
        group = self._memory.group
        self._weight_in = {group(value): value for value in self._program.weight_inputs}
        self._sharers = Counter(weight.blob for weight in self._program.weights.values())
        self._laid_out = {
            group(value) for node in filter(effects.reads_layout, knowledge.visited) for value in node.operands
        }
        graphs = self._program.graph.graphs()
        sinks = [graph.sink for graph in graphs if not graph.owner or graph.owner.op not in subgraphs.WRAPPERS]
        self._returned = {group(value) for sink in sinks for value in sink.operands}
        self._sources: dict[Value, _Source] = {}
        for node in self._nodes:
            self._trace_sources(node)
        self._paid_for = self._find_weight_replacements()
        self._constants: dict[Any, Value] = {}

    def apply(self) -> None:
        readers = self._choose()
        made: dict[Value, Value] = {}

        def take(value: Value, content: torch.Tensor) -> None:
            made[value] = self._constant(value, content)

        self._knowledge.contents.deliver(readers, take)
        changes: dict[Node, dict[Value, Value]] = {}
        for value, nodes in readers.items():
            for node in nodes:
                changes.setdefault(node, {})[value] = self._operand(made[value], value, node)
        for node, change in changes.items():
            node.substitute(change)

    def _choose(self) -> dict[Value, list[Node]]:
        """Each value to store, with the nodes that are to read the constant. Others keep their producers."""
        knowledge, readers = self._knowledge, dict[Value, list[Node]]()
        pending = [node for node in knowledge.visited if node.graph is not None and node not in self._nodes]
        staying, replayed = set(pending), set()
        for node in pending:
            for value in dict.fromkeys(node.operands):
                if value not in knowledge.known:
                    continue
                if value.is_tensor and self._can_store(value, node):
                    readers.setdefault(value, []).append(node)
                    continue
                needed = [value.producer]
                if (group := self._memory.group(value)) not in replayed:
                    replayed.add(group)
                    needed += self._memory.writers(group)
                for other in needed:
                    if other is not None and other in self._nodes and other not in staying:
                        staying.add(other)
                        pending.append(other)
                        if node not in self._nodes and other is value.producer and self._is_too_large(value):
                            size = size_text(value.tensor.nbytes)
                            self.left.append(Problem(f"{value.type} is constant, but would add {size}", other.site))
        return readers

    def _can_store(self, value: Value, reader: Node) -> bool:
        group, producer = self._memory.group(value), value.producer
        if group in self._knowledge.spoilt or group in self._laid_out or self._memory.is_written_from(value, reader):
            return False
        if producer is None:
            return value in self._bound and (not value.tensor.is_contiguous or reader is self._program.graph.sink)
        if is_data_dependent(producer):
            return True
        if producer.op == "aten.clone.default" and producer.operands[0].producer is None and group in self._returned:
            return False  # this is already how a constant is returned
        source = self._source(value)
        if (source.only_weights and not self._policy.weights) or self._is_widened(value):
            return False
        if self._is_large(value):
            return value in self._paid_for
        weight = self._weight_in.get(group)  # many small views could add up to a second copy of a large weight
        return weight is None or not self._is_large(weight) or self._is_freed(weight)

    def _is_large(self, value: Value) -> bool:
        return value.is_tensor and value.tensor.nbytes > self._policy.limit

    def _is_too_large(self, value: Value) -> bool:
        """Whether its size is the one reason that a value is not stored."""
        if not self._is_large(value) or value in self._paid_for or self._memory.group(value) in self._weight_in:
            return False
        return not self._is_widened(value) and (self._policy.weights or not self._source(value).only_weights)

    def _is_widened(self, value: Value) -> bool:
        """Whether storing it would undo the narrow dtype that a weight is kept in."""
        dtype = value.tensor.dtype
        return dtype in FLOATING and dtype.itemsize > self._source(value).itemsize

    def _source(self, value: Value) -> _Source:
        value = self._knowledge.contents.origin(value)
        if value not in self._sources:
            tensor, spec = value.tensor, self._program.inputs.get(value)
            is_stored = spec is not None and value not in self._bound and tensor.dtype is not DType.bool
            is_weight = spec is not None and spec.kind is not InputKind.CONSTANT
            self._sources[value] = _Source(tensor.numel, tensor.dtype.itemsize if is_stored else _NOT_NARROW, is_weight)
        return self._sources[value]

    def _trace_sources(self, node: Node) -> None:
        if sources := [self._source(value) for value in node.operands if value.is_tensor]:
            largest = max(sources, key=lambda source: (source.numel, -source.itemsize))
            # A position table that is resized follows from the grid too, though only through literal sizes.
            only_weights = all(source.only_weights for source in sources) and "upsample" not in node.op
            source = largest._replace(only_weights=only_weights)
            self._sources.update(dict.fromkeys(node.results, source))

    def _is_freed(self, weight: Value) -> bool:
        stored = self._program.weight_of(weight)
        is_alone = stored is not None and self._sharers[stored.blob] == 1 and not weight.mentions
        return is_alone and all(node in self._nodes for node in weight.uses)

    def _find_weight_replacements(self) -> set[Value]:
        """Large values that can be stored because the large weights that they come from then go."""
        paid: set[Value] = set()
        seen: set[Node] = set()
        for first in self._nodes:
            if first in seen:
                continue
            seen.add(first)
            region, values = [first], dict[Value, None]()
            for node in region:
                for value in (*node.operands, *node.results):
                    if self._is_large(value) and value not in values:
                        values[value] = None
                        for other in (value.producer, *value.uses):
                            if other is not None and other in self._nodes and other not in seen:
                                seen.add(other)
                                region.append(other)
            made = (value for value in values if value.producer)
            exits = [value for value in made if any(node not in self._nodes for node in value.uses)]
            if any(self._memory.group(value) in self._weight_in or self._is_widened(value) for value in exits):
                continue  # that one is not stored, and so keeps its weights; a view costs nothing as it is
            weights = (value for value in values if value in self._program.inputs)
            freed = sum(weight.tensor.nbytes for weight in weights if self._is_freed(weight))
            if sum(value.tensor.nbytes for value in exits) <= freed + self._policy.limit:
                paid.update(exits)
        return paid

    def _constant(self, value: Value, content: torch.Tensor) -> Value:
        was = value.tensor
        data = tensors.to_data(content, was.device)
        if (data.type.dtype, data.type.shape) != (was.dtype, was.shape):
            site = value.producer.site if value.producer else None
            problem = Problem(f"it made {was} here, and gets {data.type}", site)
            raise CannotLower("the program was exported for other values", problems=[problem])
        is_alike = was.lies_like(data.type)
        digest = sha256()
        for chunk in data.blob.chunks():
            digest.update(chunk)
        key = (data.type, None if is_alike else was.axis_order, digest.digest())
        if key not in self._constants:
            self._constants[key] = self._program.add_weight(f"folded_{value.name}", data)
            if not is_alike:
                self._knowledge.editor.restrided[self._constants[key]] = was
        return self._constants[key]

    def _operand(self, constant: Value, value: Value, reader: Node) -> Value:
        """What a caller gets back is theirs to write to, so it is never the constant's own memory."""
        graph = reader.graph
        assert graph is not None
        operand = subgraphs.capture(graph, constant)
        restrided = self._knowledge.editor.restrided
        passes_on = reader is graph.sink or reader.subgraphs or value in values_in(effects.aliased_by(reader))
        if passes_on and self._memory.group(value) in self._returned:
            like = value.producer or (graph.first if len(graph) else None)
            operand = graph.add("aten.clone.default", {"self": operand}, constant.type, before=reader, like=like).result
        if constant in restrided:
            restrided[operand] = restrided[constant]
        return operand
