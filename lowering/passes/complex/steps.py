"""The steps of the pass, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.analysis.conjugates import copy_where_resolved
from lowering.errors import CannotLower, Problem
from lowering.ir import samples, signature
from lowering.ir.graph import Node, Value
from lowering.ir.program import Data, InputKind, Program
from lowering.ir.types import DType, TensorType
from lowering.passes.complex import autocast, expansion, regions, rules, shortcuts, singularity, table
from lowering.passes.complex.rewriter import Rewriter
from lowering.passes.complex.spectral import framing
from lowering.rewrite import narrowing, vmaps
from lowering.rewrite.editor import Editor

assert rules  # imported for its entries in the table
_SINGLE = {DType.float64: DType.float32, DType.complex128: DType.complex64}


class Lowered(NamedTuple):
    refused: list[Problem]
    skipped: list[Problem]
    notes: list[Problem]
    narrowed: int


def needs_lowering(node: Node) -> bool:
    return regions.is_complex(node) or bool((found := table.find(node.op)) and found.always)


def lower(
    program: Program, chosen: Callable[[Node], bool], stft: str = "factored", *, keep_signature: bool, truncate: bool
) -> Lowered:
    with Editor(program) as editor:  # an editor of its own, so that the later steps take its nodes for the program's
        editor.may_go = None
        copy_where_resolved(program.graph, editor.sharing.sources)
        vmaps.remove(editor, lambda node: regions.is_complex(node) and chosen(node))
        editor.forget_memory()
        shortcuts.apply(editor, chosen, stft)
    dead_before = set(liveness.dead_nodes(program))
    with Editor(program) as editor:
        editor.may_go = lambda node: node not in dead_before
        narrowed = _truncate_doubles(editor, keep_signature) if truncate else 0
        refused, skipped, notes = _lower_nodes(editor, chosen, keep_signature)
    autocast.shield(program.graph, editor.added)
    return Lowered(refused, skipped, notes, narrowed)


def _truncate_doubles(editor: Editor, keep_signature: bool) -> int:
    """Narrow complex128, and the float64 that is computed with it. Returns how many values that is."""
    groups = regions.connected(editor.program.graph, lambda value: value.is_tensor and value.tensor.dtype in _SINGLE)
    values = [value for group in groups if any(member.is_complex for member in group) for value in group]
    kept = [value for value in editor.program.user_inputs if keep_signature or not value.is_complex]
    narrowing.narrow(editor, _SINGLE, values, keep_inputs=kept, keep_outputs=keep_signature)
    return len(values)


def _lower_nodes(
    editor: Editor, chosen: Callable[[Node], bool], keep_signature: bool
) -> tuple[list[Problem], list[Problem], list[Problem]]:
    """Return the nodes that were refused, those that were not selected, and the rules' notes."""
    program, graph = editor.program, editor.program.graph
    framing.prepare(editor, chosen)
    prepared = set(editor.added)
    nodes = [node for node in graph.walk() if needs_lowering(node)]
    picked = {node for node in nodes if node in prepared or chosen(node)}
    checks = singularity.checks(program, picked)
    autocast.widen_operands(editor, picked)
    failed = expansion.expand(editor, [node for node in nodes if node in picked])
    expanded = set(editor.added)
    nodes = [node for node in graph.walk() if needs_lowering(node)]
    # The strides of a value that was expanded may have changed, and the rewriter reads them.
    editor.settle()
    nodes += (node for node in editor.added - expanded if needs_lowering(node))
    rewriter = Rewriter(editor, set(nodes), lambda node: node in picked or node in editor.added, failed)
    _take_inputs(rewriter, program, keep_signature)
    written_to_weights = {position for position, spec in enumerate(program.outputs) if spec.target in program.weights}
    rewriter.rewrite(graph, complex_outputs=lambda position: keep_signature and position not in written_to_weights)
    refused = [Problem(_word_refusal(node, why), node.site) for node, why in failed.items()]
    skipped = [
        Problem(f"{node.site.op} is not selected", node.site) for node in filter(regions.is_complex, rewriter.skipped)
    ]
    singularity.remove(program, [check for check, solver in checks.items() if solver not in failed])
    rewriter.remove_replaced()
    return refused, skipped, editor.notes


def _word_refusal(node: Node, why: str) -> str:
    return f"{why} for {node.site.op}" if why == expansion.NO_REAL_FORM else f"{node.site.op}: {why}"


def _take_inputs(rewriter: Rewriter, program: Program, keep_signature: bool) -> None:
    """A complex tensor has the bytes of its pairs, so a weight is only relabelled."""
    first = program.graph.first
    values = [value for value in program.graph.inputs if value.is_complex]
    given = [value for value in values if program.inputs[value].kind is InputKind.USER]
    if given and not keep_signature:
        _retype_samples(program, given)
    kept = set(given) if keep_signature else set()
    for value in values:
        if weight := program.weight_of(value):
            target = program.inputs[value].target
            if weight.is_pickled or weight.type is None:
                raise CannotLower(f"the complex weight {target} is a pickled tensor subclass, which is never opened")
            if weight.type.is_complex:
                program.weights[target] = replace(weight, type=weight.type.as_pairs())
        elif value in kept:
            rewriter.hold_native(value, first, first)
    pairs = {value: rewriter.relabel(value) for value in values if value not in kept}
    program.graph.inputs[:] = [pairs.get(value, value) for value in program.graph.inputs]
    program.inputs = {pairs.get(value, value): spec for value, spec in program.inputs.items()}


def _retype_samples(program: Program, given: list[Value]) -> None:
    stored = samples.read(program)
    with_data = {value: sample.as_pairs() for value in given if isinstance(sample := stored.get(value), Data)}
    leaves = with_data | samples.retype_dataless(program, given, TensorType.as_pairs)
    if program.samples.size and (unread := [value.name for value in given if value not in leaves]):
        raise CannotLower(
            f"the sample of the complex input {unread[0]} cannot be opened safely, so it cannot become real",
            hint="-p complex:io=keep leaves the signature as it is",
        )
    signature.set_samples(program, leaves)
