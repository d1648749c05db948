"""Choose the passes that a target needs, one at a time. Each pass says when it is needed. Imports no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lowering.analysis import obstacles
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Node
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.passes import registry
from lowering.passes.base import Choice, Phase
from lowering.support.sections import plural
from lowering.targets.fit import Calls, Fit
from lowering.targets.target import Limits, Target

__all__ = ["Choice", "Refusal", "find_refusals", "find_warnings", "next_pass", "offer_passes"]


class Refusal(NamedTuple):
    """Something that no pass mends."""

    what: str
    advice: str
    problems: Sequence[Problem] = ()  # its places
    nodes: Sequence[Node] = ()


def next_pass(program: Program, target: Target, done: Collection[str]) -> Choice | None:
    """The pass to run now, or None when all is done. `done` names the passes that were chosen before.

    Raises `CannotLower` with all that no pass mends.
    """
    fit = Calls(program).fit(target)
    choices = list(offer_passes(fit, done))
    if refusals := find_refusals(fit, choices):
        problems = [problem for refusal in refusals for problem in refusal.problems or [Problem(refusal.what)]]
        told = {node for refusal in refusals for node in refusal.nodes}
        told = told.union(*(choice.nodes for choice in choices))
        left = ((node, why) for node, why in fit.objections.items() if node not in told)
        problems += (Problem(f"{target.name} {why}, and no built-in rule mends it", node.site) for node, why in left)
        hint = "; ".join(dict.fromkeys(refusal.advice for refusal in refusals))
        raise CannotLower(f"no pass makes the program fit {target.name}", problems=problems, hint=hint)
    return choices[0] if choices else None


def offer_passes(fit: Fit, done: Collection[str] = ()) -> Iterator[Choice]:
    """In order, as far as can be told before any has run. Each pass sees the nodes that those before it leave."""
    for pass_class in sorted(map(registry.find, registry.names()), key=lambda pass_class: pass_class.phase):
        if pass_class.name not in done and (choice := pass_class.choose(fit)):
            yield choice
            fit = fit._replace(
                objections={node: why for node, why in fit.objections.items() if node not in choice.nodes}
            )


def find_refusals(fit: Fit, choices: Sequence[Choice]) -> list[Refusal]:
    """If a pass is to bind inputs, the sizes that are dynamic now may not stay so, and are not refused yet."""
    program, target = fit.program, fit.target
    found = [
        Refusal(what, "export the model with its weights, as plain tensors")
        for what in obstacles.describe_unreadable(program)
    ]
    training = fit.analyse(obstacles.find_training_nodes)
    any_dtype = replace(target, limits=Limits())
    if lacking := [node for node in training if node in fit.objections and any_dtype.objection(node)]:
        problems = [Problem(f"{target.name} cannot run {node.site.op} in training mode", node.site) for node in lacking]
        found.append(Refusal(f"{plural(len(lacking), 'node')} in training mode", obstacles.EVAL, problems, lacking))
    learns = any(map(effects.written_by, training))  # the statistics of a norm are not meant as state
    written = () if target.state and target.writes_inputs else fit.analyse(obstacles.find_written)
    if lost := [name for name in written if (learns and not target.state) or name not in program.weights]:
        limit = "writes only to buffers" if target.state else "keeps no state"
        problems = [Problem(f"{target.name} {limit}, and a call writes to {_abridge(lost)}")]
        advice = (
            obstacles.EVAL if learns else "make the model return the new contents of its inputs, and not write them"
        )
        found.append(Refusal(f"writes to {_abridge(lost)}", advice, problems))
    if lent := obstacles.find_lent_state(program):
        advice = "give --target to the run that cuts the program; if state still flows back, put -p stateless first"
        found.append(Refusal(f"it is a stage, and a later one writes its {_abridge(lent)}", advice))
    will_bind = any(type(choice.step).phase is Phase.BIND for choice in choices)
    if not target.dynamic and not will_bind and (inputs := list(obstacles.find_dynamic_inputs(program))):
        problems = [Problem(f"{target.name} takes only static sizes, and {problem.reason}") for problem in inputs]
        found.append(
            Refusal(plural(len(inputs), "dynamic input"), "-p specialize:shapes=NAME:1x128 fixes sizes", problems)
        )
    if misfits := [Problem(misfit) for choice in choices for misfit in choice.misfits]:
        found.append(Refusal("its inputs or outputs", "make the model take and return fewer axes", misfits))
    return found


def find_warnings(program: Program) -> list[str]:
    """What any target may take, and the user has probably not meant."""
    return [f"{what}: {obstacles.EVAL}" for what in obstacles.describe_training(program)]


def _abridge(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
