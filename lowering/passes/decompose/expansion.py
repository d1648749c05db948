"""Decompose node by node, so that each distinct call is traced once and untouched nodes stay as they are."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from lowering.analysis import liveness
from lowering.analysis.aliases import Aliases
from lowering.analysis.conjugates import copy_where_resolved
from lowering.bridge import decompositions, operators
from lowering.bridge.core_aten import is_core
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Argument, Node
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.passes.decompose import conjugates
from lowering.passes.decompose.regions import inline_regions
from lowering.passes.decompose.splice import splice
from lowering.passes.decompose.writes import remove_writes
from lowering.rewrite import strides
from lowering.rewrite.tracer import TraceError, Tracer, at

_ROUNDS = 20  # far more than it takes; a round repairs what the last one's new strides and writes disturbed


@dataclass
class Done:
    decomposed: Counter[str] = field(default_factory=Counter)
    writes: int = 0
    regions: int = 0
    left: list[Problem] = field(default_factory=list)


def decompose(program: Program, *, to_core: bool) -> Done:
    return _Expander(program).run(to_core)


def _overload(node: Node) -> operators.Overload | None:
    try:
        op = operators.resolve(node.op)
    except operators.Unavailable:
        return None
    return op if isinstance(op, operators.Overload) else None


def _is_opaque(node: Node) -> bool:
    """A custom op that is not registered here, so that nothing says whether it writes to its operands."""
    return not node.op.startswith("higher_order.") and not effects.is_known(node) and _overload(node) is None


class _Expander:
    def __init__(self, program: Program) -> None:
        self._program, self._tracer = program, Tracer(program)
        self._done = Done()
        self._failed: dict[Node, TraceError] = {}
        self._original: dict[Node, str] = {}

    def run(self, to_core: bool) -> Done:
        program, tracer, done = self._program, self._tracer, self._done
        done.regions = inline_regions(tracer, program.graph)
        self._original = {node: node.op for node in program.graph.walk()}
        copy_where_resolved(program.graph)
        self._alias_idle_ops()
        self._expand("functional")
        self._expose_aliases()
        done.writes = remove_writes(tracer)
        for _ in range(_ROUNDS):
            strides.settle(tracer)
            if not (self._expand("core" if to_core else "functional") or conjugates.resolve_before_viewing(tracer)):
                break
            strides.settle(tracer)
            remove_writes(tracer)
        else:
            raise AssertionError("the decompositions do not come to an end")
        liveness.remove_dead_nodes(program, lambda node: node in tracer.added or node.packet in effects.VIEWS)
        self._finish(to_core)
        return done

    def _expand(self, level: str) -> bool:
        """Whether any node was replaced."""
        changed, aliases = False, Aliases(self._program.graph, trust_custom_ops=True)
        for node in self._program.graph.walk():
            if node in self._failed or (op := _overload(node)) is None:
                continue
            if decompositions.LEVELS[level](op):
                changed |= self._replace(node, level, aliases)
            elif level == "core" and node.op.startswith("aten.") and decompositions.further(op):
                changed |= self._replace(node, "further", aliases)
        return changed

    def _replace(self, node: Node, level: str, aliases: Aliases) -> bool:
        is_pinned = any(map(aliases.is_pinned, node.results))
        is_view = bool(effects.aliased_by(node))
        call = (node.op, level, node.args, node.kwargs, is_pinned and is_view)
        rule = decompositions.expanded if is_view else decompositions.expanded_into_new_memory
        try:
            splice(self._tracer, node, rule, *call, keep_layout=is_pinned and not is_view)
        except TraceError as error:
            self._failed[node] = error
            return False
        if node in self._original:
            self._done.decomposed[self._original[node]] += 1
        return True

    def _alias_idle_ops(self) -> None:
        """A dropout that is off returns its operand, as `dequantize` does a float one. Neither decomposes to that."""
        aliases = Aliases(self._program.graph, trust_custom_ops=True)
        for node in self._program.graph.walk():
            is_dropout = node.packet.endswith("dropout") and node.packet in effects.MAYBE_VIEWS
            is_dequantized = node.op == "aten.dequantize.self" and bool(effects.aliased_by(node))
            is_idle = is_dequantized or (is_dropout and not effects.is_random(node))
            if is_idle and aliases.is_mutated(node.result):
                node.retarget("aten.alias.default", [Argument("self", node.operands[0])])

    def _expose_aliases(self) -> None:
        """Where memory is written, each op that may share it must say for certain whether it does."""
        aliases = Aliases(self._program.graph, trust_custom_ops=True)
        unsure = []
        for node in self._program.graph.walk():
            if _is_opaque(node) and (effects.written_by(node) if not node.results else effects.is_in_place(node)):
                unsure.append(Problem(f"{node.site.op} is not registered, and seems to write in place", node.site))
            elif node in self._failed and (effects.written_by(node) or any(map(aliases.is_mutated, node.operands))):
                unsure.append(at(node, self._failed[node]))
            elif any(map(aliases.is_mutated, effects.aliased_by(node))):
                if (
                    (op := _overload(node))
                    and decompositions.aliasing(op)
                    and not self._replace(node, "aliasing", aliases)
                ):
                    unsure.append(at(node, self._failed[node]))
        if unsure:
            hint = "--import MODULE loads the module that defines a custom op"
            raise CannotLower("cannot tell which memory is written", problems=unsure, hint=hint)

    def _finish(self, to_core: bool) -> None:
        program, left = self._program, self._done.left
        nodes = list(program.graph.walk())
        for node in nodes:
            if to_core and is_core(node.op):
                continue
            if node in self._failed:
                left.append(at(node, self._failed[node]))
            elif to_core:
                left.append(Problem(f"{node.site.op} has no Core ATen form", node.site))
        if not program.is_functional and not any(map(_is_opaque, nodes)):
            program.fields = {**program.fields, "verifiers": ["ATEN"]}
