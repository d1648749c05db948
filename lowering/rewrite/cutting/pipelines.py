"""Give consecutive blocks to the stages of a pipeline.

A node that applies a matrix, or follows from one that does, belongs to one stage. The rest, such as masks, positions
and their counters, is cheap, and every stage that needs it computes it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from lowering.analysis.memory import Memory
from lowering.errors import CannotLower, Problem
from lowering.ir import targets
from lowering.ir.expressions import Sym
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import USER_OUTPUT, Program
from lowering.ir.sizes import Sizes
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.types import ScalarType
from lowering.rewrite.cutting import regions
from lowering.rewrite.cutting.cuts import Cutter
from lowering.rewrite.cutting.holdings import Holdings

_HINT = "use fewer stages, or make that state an input with -p stateless"


def cut(program: Program, count: int) -> dict[Node, int]:
    """The stage of each node, balanced by bytes. `no_grad` regions around several layers are dissolved."""
    opened = regions.open_all(program)
    take_sizes_from_inputs(program)
    pieces = Cutter(program, Holdings(program)).balanced(count)
    stages = {node: at for at, piece in enumerate(pieces) for node in piece.nodes}
    for at, piece in enumerate(pieces):
        kept = {node: tuple(one for one in opened.get(node, ()) if one.op == AUTOCAST) for node in piece.nodes}
        regions.close_all(program.graph, kept)
        stages |= {node: at for node in program.graph if node not in stages}
    return stages


class Pipeline:
    """A node that `known` lacks stands in the stage of the node before it."""

    def __init__(self, program: Program, known: Mapping[Node, int]) -> None:
        self._program, self._memory = program, Memory.declared(program)
        self.places: dict[Node, int] = {}
        stage = 0
        for node in program.graph:
            stage = self.places[node] = known.get(node, stage)
        weights = {program.inputs[value].target: value for value in program.weight_inputs}
        pairs = zip(program.graph.outputs, program.outputs, strict=True)
        self._renewed = {weights[spec.target]: new for new, spec in pairs if spec.target in weights}
        self._private: set[Value] = set()  # groups of memory that a stage writes
        self.owners: dict[Node, int] = {}
        while more := self._find_owners() - self._private:
            self._private |= more
        self._check_state()

    def _find_owners(self) -> set[Value]:
        """Return the memory that the nodes of stages write."""
        program, memory = self._program, self._memory
        written = memory.written_inputs()
        stored = [value for value in program.weight_inputs if value.is_tensor and value not in written]
        matrices = {value for value in stored if sum(size > 1 for size in value.tensor.sizes) > 1}
        computed = {*program.user_inputs, *written}
        for node in program.graph:
            is_computed, has_matrix = (not some.isdisjoint(node.operands) for some in (computed, matrices))
            computed.update(node.results if is_computed else ())
            matrices.update(node.results if has_matrix else ())
            is_private = any(memory.group(value) in self._private for value in (*node.operands, *node.results))
            follows = any(value.producer in self.owners for value in node.operands)
            is_random = not node.op.startswith(targets.COLLECTIVES) and effects.is_random(node)
            if (is_computed and has_matrix) or is_private or follows or is_random:
                self.owners[node] = self.places[node]
        values = (value for value in program.graph.values() if value.is_tensor)
        changed = [value for value in values if any(_outermost(node) in self.owners for node in memory.writers(value))]
        changed += (state for state, new in self._renewed.items() if self.stage_of(new) is not None)
        return set(map(memory.group, changed))

    def stage_of(self, value: Value) -> int | None:
        return self.owners.get(value.producer) if type(value) is Value and value.producer else None

    def _check_state(self) -> None:
        program, memory = self._program, self._memory
        for value in (value for value in program.graph.inputs if memory.group(value) in self._private):
            name = program.inputs[value].target
            if not name:
                raise CannotLower(f"a stage of the pipeline would write to the input {value.name}", hint=_HINT)
            users = [*value.uses, *map(_outermost, memory.writers(value))]
            users += [self._renewed[value].producer] if value in self._renewed else []
            if len({self.owners[node] for node in users if node in self.owners}) > 1:
                raise CannotLower(f"several stages of the pipeline would use the state {name}", hint=_HINT)
        for new, spec in zip(program.graph.outputs, program.outputs, strict=True):
            if spec.kind != USER_OUTPUT and spec.target not in program.weights and self.stage_of(new) is not None:
                raise CannotLower(f"a stage of the pipeline would write to the input {spec.target}", hint=_HINT)

    def find_crossings(self, stage: int) -> dict[Value, list[int]]:
        """Each value that a stage hands on, with the stages that read it."""
        found = {}
        later = next((node for node, place in self.places.items() if place > stage), self._program.graph.sink)
        for value in (value for node, owner in self.owners.items() if owner == stage for value in node.results):
            if readers := sorted({self.owners.get(node, stage) for node in value.uses} - {stage}):
                assert value.producer is not None
                if not value.is_tensor or self._memory.is_written_from(value, later):
                    why = "a later stage writes to it" if value.is_tensor else "it is a number that depends on data"
                    problem = Problem(f"{value.name} would pass between stages, and {why}", value.producer.site)
                    hint = "put -p decompose:to=functional before shard" if value.is_tensor else ""
                    raise CannotLower("the pipeline cannot be cut here", problems=[problem], hint=hint)
                found[value] = readers
        return found

    def find_weights(self, stage: int) -> set[Value]:
        """Those that a stage must hold."""
        graph = self._program.graph
        shared = (node for node in graph if node not in self.owners and not effects.is_pure(node) and node.results)
        pending = [*(node for node, owner in self.owners.items() if owner == stage), *shared, graph.sink]
        seen = set(pending)
        for node in pending:
            fresh = {value.producer for value in node.operands if value.producer} - seen - self.owners.keys()
            seen |= fresh
            pending += fresh
        return {value for node in pending for value in node.operands if self._program.weight_of(value)}


def take_sizes_from_inputs(program: Program) -> None:
    """So that a size does not tie a stage to the one whose tensor it was read from."""
    sizes = Sizes()
    for node in program.graph:
        if node.packet in ("aten.sym_size", "aten.sym_numel") and node.operands[0].producer:
            if isinstance(scalar := node.result.type, ScalarType) and isinstance(scalar.value, Sym):
                with suppress(CannotLower):
                    node.result.replace_uses(sizes.value(scalar.value, node))
                    program.graph.remove(node)


def _outermost(node: Node) -> Node:
    return _outermost(node.graph.owner) if node.graph and node.graph.owner else node
