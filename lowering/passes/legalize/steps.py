"""The steps of the pass, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lowering.analysis import liveness
from lowering.analysis.dependence import Dependence
from lowering.analysis.memory import Memory
from lowering.errors import CannotLower, Problem
from lowering.ir import subgraphs
from lowering.ir.expressions import depends_on_data
from lowering.ir.graph import Node
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.ir.types import DType, expressions_in
from lowering.passes.legalize import axes, dtypes, edges, integers, measuring
from lowering.passes.legalize.outcome import Outcome
from lowering.rewrite import catalogue, unrolling, vmaps
from lowering.rewrite.catalogue.ranks import FEW, rank_of
from lowering.rewrite.catalogue.views import is_check
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.functional.decomposer import make_functional
from lowering.rewrite.selections import begins_selection, remove_selections
from lowering.support import plugins
from lowering.support.sections import plural
from lowering.targets import widths
from lowering.targets.legality import Legality
from lowering.targets.target import Target

_CONTROL = (unrolling.COND, unrolling.MAP, unrolling.SCAN, unrolling.ASSOCIATIVE)
_MOST_ROUNDS = 3  # rules for the narrowed ops may bring in wide values of their own


class Legalizer:
    """`banned` dtypes leave the signature too. Any other that the target lacks is converted at the edge."""

    def __init__(self, program: Program, target: Target, banned: set[DType]) -> None:
        self._program, self._target, self._banned = program, target, banned
        self._lacking = edges.find_lacking(target)
        taken = target.limits.dtypes
        limits = replace(target.limits, dtypes=None if taken is None else taken | self._lacking)
        self._legality = Legality(program, replace(target, limits=limits))  # rules may leave what is narrowed later
        self._rules, self._editor, self._outcome = catalogue.load(), Editor(program), Outcome()
        self._original: set[Node] = set()  # the nodes that the report counts, unlike those that rules made
        self._reasons: dict[Node, str] = {}  # why a node was left illegal

    def run(self) -> Outcome:
        program, editor, outcome = self._program, self._editor, self._outcome
        outcome.warnings += plugins.load_rules(plugins.RULES)
        self._remove_dead_obstacles()
        dead_before = set(liveness.dead_nodes(program))
        with editor:
            editor.may_go = lambda node: node not in dead_before
            editor.sharing.minds_shared_outputs = self._target.ops is None  # no back end returns views
            self._straighten()
            self._original = set(program.graph.walk())
            # Without writes, a buffer of zeros that was filled from an input is seen to depend on it.
            editor.tracer.dependence = self._legality.dependence = Dependence(program)
            self._rewrite()
            for _ in range(_MOST_ROUNDS):
                if not self._substitute_dtypes():
                    break
                self._rewrite()
        self._check()
        if not self._target.takes_constants:
            program.persist_weights()
        outcome.notes += editor.notes
        return outcome

    def _objection(self, node: Node) -> str:
        """The final word: what rules may leave to the substitution of dtypes counts too."""
        held = (value.tensor.dtype for value in widths.values_held(node)) if self._lacking else ()
        lacked = next((dtype for dtype in held if dtype in self._lacking), None)
        return f"{self._target.name} takes no {lacked} in {node.site.op}" if lacked else self._legality.objection(node)

    def _remove_dead_obstacles(self) -> None:
        doomed: set[Node | None] = set()
        for node in liveness.dead_nodes(self._program):
            if self._objection(node) or any(value.producer in doomed for value in node.operands):
                doomed.add(node)
        if doomed:
            liveness.remove_dead_nodes(self._program, doomed.__contains__)

    def _straighten(self) -> None:
        """Take away what rules cannot see through: vmap, writes, regions, and control flow that the target lacks."""
        program, editor, outcome = self._program, self._editor, self._outcome
        hides_axes = self._target.limits.max_rank is not None  # inside a vmap, a type is that of one entry
        vmaps.remove(editor, lambda node: hides_axes or bool(self._objection(node)))
        editor.forget_memory()
        if is_functional := self._needs_functional():
            outcome.writes, outcome.regions = make_functional(editor)
            _detach_state(program)
            editor.forget_memory()
        for node in reversed([node for node in program.graph.walk() if node.op in _CONTROL]):  # the innermost first
            if not self._legality.is_legal(node):
                try:
                    outcome.rules[node.site.op, unrolling.flatten(editor, node)] += 1
                except CannotLower as error:
                    self._reasons[node] = error.message
                editor.forget_memory()
        for node in remove_selections(editor, self._legality.is_legal) if is_functional else ():
            outcome.rules[node.site.op, remove_selections.__name__] += 1
        editor.settle()

    def _needs_functional(self) -> bool:
        if self._target.ops is not None or not self._target.state:
            return True
        memory = Memory.declared(self._program)
        for node in filter(self._objection, self._program.graph.walk()):
            is_reshaped = any(edges.has_too_many_axes(value, self._target) for value in (*node.operands, *node.results))
            shared = (*node.operands, *node.results) if is_reshaped or self._lacking else effects.aliased_by(node)
            if any(map(memory.is_written, shared)) or node.op in subgraphs.WRAPPERS or _is_under_autocast(node):
                return True
            if begins_selection(node) or (is_reshaped and node.graph is not self._program.graph):
                return True
        return False

    def _rewrite(self) -> None:
        """First with reshapes to many axes allowed, since most cancel; then for those that did not."""
        editor, legality, max_rank = self._editor, self._legality, self._target.limits.max_rank
        few = min(FEW, max_rank or FEW)
        self._drive(lambda node: legality.is_legal(node) or (node.op == axes.RESHAPE and rank_of(node) > few))
        axes.fuse_reshapes(editor, legality.is_legal)
        editor.settle()
        if any(node.op.startswith(families.NUMBER_PREFIXES) for node in self._reasons):
            for graph in self._program.graph.graphs():
                measuring.read_sizes_off_tensors(graph, legality.is_legal)
            editor.forget_memory()
        liveness.remove_dead_nodes(self._program, editor.may_go)
        if max_rank is not None:
            self._outcome.relabelled += axes.relabel_weights(editor, max_rank)
            editor.settle()
        if not all(legality.is_legal(node) or node in self._reasons for node in self._program.graph.walk()):
            self._drive(legality.is_legal)

    def _drive(self, is_legal: Callable[[Node], bool]) -> None:
        editor, outcome = self._editor, self._outcome

        def is_final(node: Node) -> bool:
            """Where no op is listed, `prims` are legal too. But one is no use in place of its twin in ATen."""
            return is_legal(node) and (node in self._original or not node.op.startswith("prims."))

        driver = Driver(editor, self._rules, is_final, objection=self._legality.objection)
        driver.run()
        self._reasons |= {node: reason or self._reasons.get(node, "") for node, reason in driver.refused.items()}
        for node, rule in driver.replaced.items():
            if is_check(node):
                outcome.checks += 1
                if _checks_data(node) and node in self._original:
                    outcome.data_checks.append(node.site)
            elif node in self._original:
                outcome.rules[node.site.op, rule] += 1

    def _substitute_dtypes(self) -> bool:
        """For the dtypes that the target lacks, and those that it refuses in a node that no rule has mended."""
        program, editor, outcome = self._program, self._editor, self._outcome
        refusals = [self._legality.objection(node) for node in self._reasons if node.graph]
        refused = {dtype for dtype in (DType.int64, DType.float64) if any(dtype.name in text for text in refusals)}
        is_changed = False
        for dtype in edges.SUBSTITUTES:
            if dtype not in self._lacking and (dtype not in refused or dtype in outcome.substituted):
                continue
            keeps_signature = dtype not in self._banned
            if not (values := dtypes.find_values(program, dtype, keeps_signature=keeps_signature)):
                continue
            if dtype is DType.int64:
                try:
                    assumptions, warnings = integers.prove_fit(program, values)
                except CannotLower:
                    if dtype in self._lacking:
                        self._check(self._legality.objection)
                        raise
                    continue
                outcome.notes += (note for note in map(Problem, assumptions) if note not in outcome.notes)
                outcome.warnings += (text for text in warnings if text not in outcome.warnings)
            dtypes.substitute(editor, dtype, values, keeps_signature=keeps_signature)
            outcome.substituted[dtype] += len(values)
            is_changed = True
        if is_changed:
            self._reasons = {node: reason for node, reason in self._reasons.items() if node.op in _CONTROL}
        return is_changed

    def _check(self, objection: Callable[[Node], str] | None = None) -> None:
        """Hold the result against the target, and raise one error for all that is left."""
        problems = []
        for node in self._program.graph.walk():
            if found := (objection or self._objection)(node):
                problems.append(
                    Problem(f"{found}, and {self._reasons.get(node) or 'there is no rule for it'}", node.site)
                )
        if problems:
            raise CannotLower(f"{plural(len(problems), 'node')} cannot be made legal", problems=problems)


def _detach_state(program: Program) -> None:
    """Export marks a buffer that was given a layer's output as needing a gradient. Converters then cannot write it."""
    written = {spec.target for spec in program.outputs if spec.kind == "buffer_mutation"}
    for value in program.weight_inputs:
        if (target := program.inputs[value].target) in written:
            value.type = replace(value.tensor, requires_grad=False)
            if (weight := program.weights[target]).type:
                program.weights[target] = replace(weight, type=replace(weight.type, requires_grad=False))


def _is_under_autocast(node: Node) -> bool:
    owner = node.graph.owner if node.graph else None
    return owner is not None and (owner.op == subgraphs.AUTOCAST or _is_under_autocast(owner))


def _checks_data(node: Node) -> bool:
    if node.op == effects.METADATA_ASSERT:
        return False
    sizes = (size for value in node.operands for size in expressions_in(value.type))
    return any(value.is_tensor for value in node.operands) or any(
        depends_on_data(name) for size in sizes for name in size.symbols
    )
