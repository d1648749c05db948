"""Decompose node by node, so that each distinct call is traced once and untouched nodes stay as they are."""

from __future__ import annotations

from functools import partial

from lowering.analysis import liveness
from lowering.analysis.conjugates import copy_where_resolved
from lowering.analysis.memory import Memory
from lowering.bridge import decompositions, operators
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Argument, Node
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.functional.conjugates import resolve_before_viewing
from lowering.rewrite.functional.regions import inline_regions
from lowering.rewrite.functional.writes import remove_writes, written_places
from lowering.rewrite.rules import Match, Rules


def make_functional(editor: Editor) -> tuple[int, int]:
    """Leave no write and no autocast or no_grad region, and return how many writes and regions there were.

    A composite op is decomposed only if it writes, or may alias memory that is written.
    """
    program, decomposer = editor.program, Decomposer(editor)
    regions = inline_regions(editor, program.graph)
    if not _find_nodes_on_written_memory(program):
        return 0, regions
    copy_where_resolved(program.graph)
    decomposer.alias_idle_ops()
    editor.forget_memory()
    while decomposer.expand("functional", _find_nodes_on_written_memory(program)):
        editor.forget_memory()
    decomposer.expose_aliases()
    writes = remove_writes(editor)
    editor.settle()
    if decomposer.replaced and resolve_before_viewing(editor):
        editor.settle()
    liveness.remove_dead_nodes(program, partial(is_leftover, editor))
    declare_functional(program)
    return writes, regions


def _find_nodes_on_written_memory(program: Program) -> list[Node]:
    """Those that write to it or may alias it. Any result of a custom op may be a view."""
    memory, nodes = Memory.declared(program), list(program.graph.walk())
    by_schema = {memory.group(place) for node in nodes for place in written_places(node)}
    found = []
    for node in nodes:
        shared = effects.aliased_by(node) if effects.is_known(node) else (*node.operands, *node.results)
        if any(memory.is_written(value) or memory.group(value) in by_schema for value in shared):
            found.append(node)
    return found


def is_leftover(editor: Editor, node: Node) -> bool:
    """Whether the node may go if it is dead: a rule made it, or it is a view, which may have served only a write."""
    return node in editor.added or node.packet in effects.VIEWS


def declare_functional(program: Program) -> None:
    """Call it when no write is left. The dialect stays if an op that is not registered may hide one."""
    if not program.is_functional and not any(map(_is_opaque, program.graph.walk())):
        program.fields = {**program.fields, "verifiers": ["ATEN"]}


def _is_opaque(node: Node) -> bool:
    """A custom op that is not registered here, so that nothing says whether it writes to its operands."""
    return (
        not node.op.startswith("higher_order.")
        and not effects.is_known(node)
        and operators.find_overload(node.op) is None
    )


def _level_for(node: Node, goal: str) -> str | None:
    """The level of PyTorch's decompositions that takes the node towards the goal; None if it is there, or has none."""
    if (op := operators.find_overload(node.op)) is None:
        return None
    if decompositions.LEVELS[goal](op):
        return goal
    return "further" if goal == "core" and node.op.startswith("aten.") and decompositions.further(op) else None


def _match_decomposition(goal: str, node: Node, memory: Memory) -> Match:
    layout_stays = bool(effects.aliased_by(node)) and any(map(memory.is_pinned, node.results))
    call = (node.op, _level_for(node, goal), node.args, node.kwargs, layout_stays)
    return Match("PyTorch's decomposition", decompositions.expanded, call)


class Decomposer:
    """Applies PyTorch's decompositions to nodes, and remembers how each fared."""

    def __init__(self, editor: Editor) -> None:
        self.replaced: list[Node] = []
        self.failed: dict[Node, str] = {}
        self._program, self._editor = editor.program, editor

    def expand(self, goal: str, nodes: list[Node] | None = None) -> bool:
        """Whether any node was replaced."""
        rules = Rules()
        rules.general()(partial(_match_decomposition, goal))
        driver = Driver(
            self._editor, rules, lambda node: node in self.failed or not _level_for(node, goal), stepwise=True
        )
        driver.sweep(nodes)
        self.failed |= driver.refused
        self.replaced += driver.replaced
        return bool(driver.replaced)

    def alias_idle_ops(self) -> None:
        """A dropout that is off returns its operand, as `dequantize` does a float one. Neither decomposes to that."""
        memory = Memory.declared(self._program)
        for node in self._program.graph.walk():
            is_dequantized = node.op == "aten.dequantize.self" and bool(effects.aliased_by(node))
            is_idle = is_dequantized or (node.packet in families.DROPOUTS and not effects.is_random(node))
            if is_idle and memory.is_written(node.result):
                node.retarget("aten.alias.default", [Argument("self", node.operands[0])])

    def expose_aliases(self) -> None:
        """Where memory is written, each op that may share it must say for certain whether it does."""
        memory, nodes = Memory.declared(self._program), list(self._program.graph.walk())
        self._editor.forget_memory()
        self.expand("aliasing", [node for node in nodes if any(map(memory.is_written, effects.aliased_by(node)))])
        unsure = []
        for node in nodes:
            if _is_opaque(node) and (effects.written_by(node) if not node.results else effects.is_in_place(node)):
                unsure.append(Problem(f"{node.site.op} is not registered, and seems to write in place", node.site))
            elif node in self.failed:
                if effects.written_by(node) or any(map(self._editor.memory.is_written, node.operands)):
                    unsure.append(node.problem(self.failed[node]))
        if unsure:
            hint = "--import MODULE loads the module that defines a custom op"
            raise CannotLower("cannot tell which memory is written", problems=unsure, hint=hint)
