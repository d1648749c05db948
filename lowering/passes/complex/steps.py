"""The steps of the pass, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.analysis.conjugates import copy_where_resolved
from lowering.errors import CannotLower, Problem
from lowering.ir import samples, signature
from lowering.ir.graph import Node, Value
from lowering.ir.program import Data, InputKind, Program
from lowering.passes.complex import autocast, expansion, narrowing, regions, rules, singularity, table, vmaps
from lowering.passes.complex.rewriter import Rewriter
from lowering.passes.complex.sharing import aliased_at_sample
from lowering.passes.complex.spectral import framing
from lowering.rewrite import strides
from lowering.rewrite.tracer import Tracer

assert rules  # imported for its entries in the table


class Outcome(NamedTuple):
    refused: list[Problem]
    skipped: list[Problem]
    notes: list[Problem]
    narrowed: int


def needs_lowering(node: Node) -> bool:
    return regions.is_complex(node) or bool((found := table.find(node.op)) and found.always)


def lower(program: Program, chosen: Callable[[Node], bool], *, keep_signature: bool, truncate: bool) -> Outcome:
    graph, tracer = program.graph, Tracer(program)
    copy_where_resolved(graph, partial(aliased_at_sample, tracer))
    _remove_vmaps(program, chosen)
    dead_before = set(liveness.dead_nodes(program))
    narrowed = narrowing.narrow(tracer, keep_signature=keep_signature) if truncate else 0
    framing.prepare(tracer, chosen)
    prepared = set(tracer.added)
    nodes = [node for node in graph.walk() if needs_lowering(node)]
    picked = {node for node in nodes if node in prepared or chosen(node)}
    checks = singularity.checks(program, picked)
    autocast.widen_operands(tracer, picked)
    failed = expansion.expand(tracer, [node for node in nodes if node in picked])
    expanded = set(tracer.added)
    nodes = [node for node in graph.walk() if needs_lowering(node)]
    # The strides of a value that was expanded may have changed, and the rewriter reads them.
    strides.settle(tracer)
    nodes += (node for node in tracer.added - expanded if needs_lowering(node))
    rewriter = Rewriter(tracer, set(nodes), lambda node: node in picked or node in tracer.added, failed)
    _take_inputs(rewriter, program, keep_signature)
    written_to_weights = {position for position, spec in enumerate(program.outputs) if spec.target in program.weights}
    rewriter.rewrite(graph, complex_outputs=lambda position: keep_signature and position not in written_to_weights)
    refused = [Problem(_reason(node, why), node.site) for node, why in failed.items()]
    skipped = [
        Problem(f"{node.site.op} is not selected", node.site) for node in filter(regions.is_complex, rewriter.skipped)
    ]
    singularity.remove(program, [check for check, solver in checks.items() if solver not in failed])
    rewriter.remove_replaced()
    strides.settle(tracer)
    liveness.remove_dead_nodes(program, lambda node: node not in dead_before or node in tracer.added)
    autocast.shield(graph, tracer.added)
    program.remove_weights(value for value in tracer.constants if not value.is_used)
    return Outcome(refused, skipped, rewriter.notes, narrowed)


def _remove_vmaps(program: Program, chosen: Callable[[Node], bool]) -> None:
    """With a tracer of its own, so that the later steps take its nodes for the program's."""
    tracer = Tracer(program)
    vmaps.remove(tracer, lambda node: regions.is_complex(node) and chosen(node))
    strides.settle(tracer)


def _reason(node: Node, why: str) -> str:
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
    leaves = {value: sample.as_pairs() for value in given if isinstance(sample := stored.get(value), Data)}
    if program.samples.size and (unread := [value.name for value in given if value not in leaves]):
        raise CannotLower(
            f"the sample of the complex input {unread[0]} cannot be opened safely, so it cannot become real",
            hint="-p complex:io=keep leaves the signature as it is",
        )
    signature.set_samples(program, leaves)
