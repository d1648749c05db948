"""Walk a program once, as if running it without its inputs.

Numbers that turn out to be known are inlined, asserts on them are checked and dropped, and symbols take their
values. Tensors are only marked as known here; `storing` chooses which of them become constants.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from lowering.analysis.memory import Memory
from lowering.bridge import tensors
from lowering.bridge.interpreter import RunError
from lowering.errors import CannotLower, Problem
from lowering.ir import subgraphs
from lowering.ir.expressions import Sym
from lowering.ir.graph import Argument, Graph, Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.types import ScalarType, TensorType, Type
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding import eligibility, indexing
from lowering.rewrite.folding.contents import Contents
from lowering.rewrite.folding.dependence import is_data_dependent
from lowering.rewrite.folding.symbols import Symbols, data_symbols
from lowering.rewrite.folding.turns import TooManyTurns

# The factors of what each op says about a tensor.
_QUERIES: dict[str, Callable[..., Sequence[Any]]] = {
    "aten.sym_size.int": lambda tensor, dim: [tensor.shape[dim]],
    "aten.sym_stride.int": lambda tensor, dim: [tensor.strides[dim]],
    "aten.sym_storage_offset.default": lambda tensor: [tensor.offset],
    "aten.sym_numel.default": lambda tensor: tensor.shape,
}


class Knowledge:
    def __init__(self, program: Program, editor: Editor) -> None:
        self.program, self.editor = program, editor
        self.memory = Memory.of(program)
        self.contents = Contents(program)
        self.visited: list[Node] = []  # sinks too
        self.known: set[Value] = set()
        self.spoilt = eligibility.unpredictable_memory(program, self.memory)  # groups whose contents are unknown
        self.decided: dict[Node, Graph] = {}  # each `cond` whose predicate is known, and the branch that it takes
        self.asserts = 0
        self._symbols = Symbols(program)
        self._open: set[str] = set()  # symbols that only running the program can settle
        self._contradictions: list[Problem] = []

    def gather(self) -> Knowledge:
        self.known.update(eligibility.readable_weights(self.program))
        self._walk(self.program.graph, certain=True, autocast=False)
        if self._contradictions:
            raise CannotLower("the program was exported for other values", problems=self._contradictions[:1])
        self._symbols.apply()
        return self

    def _is_known(self, value: Value) -> bool:
        return value in self.known and self.memory.group(value) not in self.spoilt

    def _tensor(self, value: Value) -> torch.Tensor | None:
        return self.contents[value] if self._is_known(value) else None

    def _walk(self, graph: Graph, *, certain: bool, autocast: bool) -> None:
        """`certain` says that the graph runs whenever the program does, so that an error in it is the program's."""
        for node in graph:
            self.visited.append(node)
            for value in node.results:
                self._symbols.resolve(value)
            if self._answer_size(node):
                continue
            if all(map(self._is_known, node.operands)) and eligibility.can_compute(node, autocast=autocast):
                try:
                    self._compute(node, now=not certain)
                    continue
                except RunError as error:
                    if certain:
                        raise _failure(node, error) from error
            if node.op.startswith("higher_order."):
                self._enter(node, certain=certain, autocast=autocast)
            else:
                self._spoil_if_written(effects.written_by(node))
                self._settle_sizes(node, certain=certain)
            self._open.update(*(data_symbols(value.type) for value in node.results))
        self.visited.append(graph.sink)

    def _spoil_if_written(self, values: Sequence[Value]) -> None:
        self.spoilt.update(self.memory.group(value) for value in values if self.memory.is_written(value))

    def _answer_size(self, node: Node) -> bool:
        if node.op not in _QUERIES:
            return False
        operand = node.operands[0]
        if operand.producer is not None and is_data_dependent(operand.producer):
            return False  # its type may state a size that only the asserts on this very node make true
        self._symbols.resolve(operand)
        sizes = _QUERIES[node.op](operand.tensor, *node.args[1:], **node.kwargs)
        if not all(type(size) is int for size in sizes):
            return False
        self.contents[node.result] = prod(sizes)
        self._inline(node.result)
        if not node.result.is_used:
            node.result.graph.remove(node)
        return True

    def _compute(self, node: Node, *, now: bool) -> None:
        assert node.graph is not None
        if not node.results:
            if node.op != effects.METADATA_ASSERT:
                self.contents.run(node)
                self.asserts += 1
            node.graph.remove(node)
            return
        is_sized = all(value.is_tensor and value.tensor.is_static for value in node.results)
        is_written = any(map(self.memory.is_written, (*node.operands, *node.results)))
        is_open = any(data_symbols(value.type) for value in node.results) or is_data_dependent(node)
        if now or is_written or is_open or not is_sized:
            self.contents.run(node)
            for value in node.results:
                self._record(value, node)
        self.contents.nodes[node] = len(self.contents.nodes)
        self.known.update(node.results)
        for value in node.results:
            if not value.is_tensor:
                self._inline(value)
        if is_data_dependent(node) and len(node.results) == 1 and self.memory.is_written(node.result):
            self._start_from_constant(node)

    def _record(self, value: Value, node: Node) -> None:
        """Give a computed value its real type, and learn the symbols that its recorded one held."""
        content, recorded = self.contents[value], value.type
        actual: Type
        if isinstance(recorded, TensorType):
            actual = replace(recorded, shape=tuple(content.shape), strides=content.stride())
            actual = replace(actual, offset=content.storage_offset())
        else:
            assert isinstance(recorded, ScalarType)
            actual = ScalarType(recorded.kind, content)
            if is_data_dependent(node) and type(recorded.value) is int and recorded.value != content:
                self._contradictions.append(Problem(f"it read {recorded.value} here, and gets {content}", node.site))
        self._symbols.learn(recorded, actual, data_symbols(recorded) - self._open)
        value.type = actual

    def _inline(self, number: Value) -> None:
        """A higher-order op and a subgraph's output take a number only as a value."""
        self.known.add(number)
        keep = [
            user
            for user in number.uses
            if user.op.startswith("higher_order.") or (user is number.graph.sink and number.graph.owner is not None)
        ]
        number.replace_uses(self.contents[number], keep=keep)

    def _start_from_constant(self, node: Node) -> None:
        """Memory that is written later may have to be made anew on each run, but never by a data-dependent op."""
        assert node.graph is not None
        was = node.result.tensor
        constant = self.editor.constant(f"folded_{node.name}", tensors.to_data(self.contents[node.result], was.device))
        inner = subgraphs.capture(node.graph, constant)
        self.known.update((constant, inner))
        if inner is not constant:
            self.contents.links[inner] = constant
        node.retarget("aten.clone.default", [Argument("self", inner)])
        node.result.type = constant.type
        self.editor.note_strides(node.result, was)

    def _settle_sizes(self, node: Node, *, certain: bool) -> None:
        """A node that cannot be computed may still have sizes that follow from what is now known."""
        rewritten = certain and indexing.make_static(node, self._tensor, self.editor)
        fresh = set().union(*(data_symbols(value.type) for value in node.results)) - self._open
        if not (fresh or rewritten) or not effects.is_known(node) or is_data_dependent(node):
            return
        if any(data_symbols(value.type) for value in node.operands if not value.is_tensor):
            return
        try:
            inferred = self.editor.tracer.infer(node)
        except CannotLower as error:
            if certain and not any(data_symbols(value.type) for value in node.operands):
                problem = Problem(error.message, node.site)
                raise CannotLower(f"{node.site.op} fails on the known values", problems=[problem]) from error
            return
        for value, found in zip(leaves_of(node.outputs), inferred, strict=False):
            if type(value) is Value and isinstance(found, TensorType):
                self._symbols.learn(value.type, found, fresh)
                value.type = replace(value.tensor, shape=found.shape, strides=found.strides, offset=found.offset)

    def _enter(self, node: Node, *, certain: bool, autocast: bool) -> None:
        if node.op == "higher_order.cond" and (type(flag := node.arg(0)) is not Value or self._is_known(flag)):
            self.decided[node] = node.subgraphs[0 if (self.contents[flag] if type(flag) is Value else flag) else 1]
        if node in self.decided or not eligibility.can_enter(node):
            self._spoil_if_written(node.operands)
            return
        is_wrapper = node.op in subgraphs.WRAPPERS
        autocast = autocast or (node.op == subgraphs.AUTOCAST and bool(node.args[2]))
        passed = subgraphs.passed_by(node)
        start = subgraphs.first_invariant(node)
        for graph in node.subgraphs:
            for value in graph.inputs:
                self._symbols.resolve(value)
            for inner, outer in list(zip(graph.inputs, passed, strict=False))[start:]:
                if type(outer) is Value and (is_wrapper or not self.memory.is_written(outer)):
                    self._link(inner, outer)
            self._walk(graph, certain=certain and is_wrapper, autocast=autocast)
        if is_wrapper:
            for result, inner in zip(node.outputs, node.subgraphs[0].outputs, strict=False):
                if type(result) is type(inner) is Value:
                    self._symbols.learn(result.type, inner.type, data_symbols(result.type) - self._open)
                    self._symbols.resolve(result)
                    self._link(result, inner)

    def _link(self, value: Value, origin: Value) -> None:
        if self._is_known(origin):
            self.contents.links[value] = origin
            self.known.add(value)
            if isinstance(value.type, ScalarType):
                if isinstance(value.type.value, Sym):
                    value.type = origin.type
                self._inline(value)


def _failure(node: Node, error: RunError) -> CannotLower:
    if isinstance(error, TooManyTurns):
        return CannotLower(error.message, problems=error.problems, hint=error.hint)
    at_node = any(problem.site and problem.site.node == node.name for problem in error.problems)
    what = "an assert of the program fails" if at_node and not node.results else error.message
    return CannotLower(f"{what} on the known values", problems=error.problems)
