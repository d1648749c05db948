"""Decompose node by node, so that each distinct call is traced once and untouched nodes stay as they are."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from lowering.analysis.conjugates import copy_where_resolved
from lowering.analysis.memory import Memory
from lowering.bridge import decompositions, operators
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Argument, Node
from lowering.ir.ops import effects, families, is_core
from lowering.ir.program import Program
from lowering.passes.decompose import conjugates
from lowering.passes.decompose.regions import inline_regions
from lowering.passes.decompose.writes import remove_writes
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.rules import Match, Rules

_ROUNDS = 20  # far more than it takes; a round repairs what the last one's new strides and writes disturbed


@dataclass
class Done:
    decomposed: Counter[str] = field(default_factory=Counter)
    writes: int = 0
    regions: int = 0
    left: list[Problem] = field(default_factory=list)


def decompose(program: Program, *, to_core: bool) -> Done:
    with Editor(program) as editor:
        editor.may_go = lambda node: node in editor.added or node.packet in effects.VIEWS
        expander = _Expander(editor)
        expander.run(to_core)
    return expander.finish(to_core)


def _overload(node: Node) -> operators.Overload | None:
    try:
        op = operators.resolve(node.op)
    except operators.Unavailable:
        return None
    return op if isinstance(op, operators.Overload) else None


def _is_opaque(node: Node) -> bool:
    """A custom op that is not registered here, so that nothing says whether it writes to its operands."""
    return not node.op.startswith("higher_order.") and not effects.is_known(node) and _overload(node) is None


def _level_for(node: Node, goal: str) -> str | None:
    """The level of PyTorch's decompositions that takes the node towards the goal; None if it is there, or has none."""
    if (op := _overload(node)) is None:
        return None
    if decompositions.LEVELS[goal](op):
        return goal
    return "further" if goal == "core" and node.op.startswith("aten.") and decompositions.further(op) else None


def _match_decomposition(goal: str, node: Node, memory: Memory) -> Match:
    layout_stays = bool(effects.aliased_by(node)) and any(map(memory.is_pinned, node.results))
    call = (node.op, _level_for(node, goal), node.args, node.kwargs, layout_stays)
    return Match("PyTorch's decomposition", decompositions.expanded, call)


class _Expander:
    def __init__(self, editor: Editor) -> None:
        self._program, self._editor = editor.program, editor
        self._done = Done()
        self._failed: dict[Node, str] = {}
        self._original: dict[Node, str] = {}

    def run(self, to_core: bool) -> None:
        program, editor, done = self._program, self._editor, self._done
        done.regions = inline_regions(editor, program.graph)
        self._original = {node: node.op for node in program.graph.walk()}
        copy_where_resolved(program.graph)
        self._alias_idle_ops()
        self._expand("functional")
        self._expose_aliases()
        done.writes = remove_writes(editor)
        for _ in range(_ROUNDS):
            editor.settle()
            if not (self._expand("core" if to_core else "functional") or conjugates.resolve_before_viewing(editor)):
                return
            editor.settle()
            remove_writes(editor)
        raise AssertionError("the decompositions do not come to an end")

    def _expand(self, goal: str, nodes: list[Node] | None = None) -> bool:
        """Whether any node was replaced."""
        rules = Rules()
        rules.general(partial(_match_decomposition, goal))
        driver = Driver(
            self._editor, rules, lambda node: node in self._failed or not _level_for(node, goal), stepwise=True
        )
        driver.sweep(nodes)
        self._failed |= driver.refused
        self._done.decomposed.update(self._original[node] for node in driver.replaced if node in self._original)
        return bool(driver.replaced)

    def _alias_idle_ops(self) -> None:
        """A dropout that is off returns its operand, as `dequantize` does a float one. Neither decomposes to that."""
        memory = Memory.declared(self._program)
        for node in self._program.graph.walk():
            is_dequantized = node.op == "aten.dequantize.self" and bool(effects.aliased_by(node))
            is_idle = is_dequantized or (node.packet in families.DROPOUTS and not effects.is_random(node))
            if is_idle and memory.is_written(node.result):
                node.retarget("aten.alias.default", [Argument("self", node.operands[0])])

    def _expose_aliases(self) -> None:
        """Where memory is written, each op that may share it must say for certain whether it does."""
        memory, nodes = Memory.declared(self._program), list(self._program.graph.walk())
        self._editor.forget_memory()
        self._expand("aliasing", [node for node in nodes if any(map(memory.is_written, effects.aliased_by(node)))])
        unsure = []
        for node in nodes:
            if _is_opaque(node) and (effects.written_by(node) if not node.results else effects.is_in_place(node)):
                unsure.append(Problem(f"{node.site.op} is not registered, and seems to write in place", node.site))
            elif node in self._failed:
                if effects.written_by(node) or any(map(self._editor.memory.is_written, node.operands)):
                    unsure.append(node.problem(self._failed[node]))
        if unsure:
            hint = "--import MODULE loads the module that defines a custom op"
            raise CannotLower("cannot tell which memory is written", problems=unsure, hint=hint)

    def finish(self, to_core: bool) -> Done:
        program, left = self._program, self._done.left
        nodes = list(program.graph.walk())
        for node in nodes:
            if to_core and is_core(node.op):
                continue
            if node in self._failed:
                left.append(node.problem(self._failed[node]))
            elif to_core:
                left.append(Problem(f"{node.site.op} has no Core ATen form", node.site))
        if not program.is_functional and not any(map(_is_opaque, nodes)):
            program.fields = {**program.fields, "verifiers": ["ATEN"]}
        return self._done
