"""What a target adds to a run: the passes that are chosen for it, and the check of the output against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lowering.analysis.obstacles import find_lent_state, find_written_weights
from lowering.errors import BadInput, CannotLower, LoweringError
from lowering.ir.program import Program
from lowering.passes import registry
from lowering.passes.applying import apply_pass
from lowering.passes.base import Pass, Trait
from lowering.support.sections import plural
from lowering.targets.legality import Legality
from lowering.targets.target import Target


class Step(NamedTuple):
    step: Pass
    model: Program | None = None  # None for each model of the archive
    reason: str = ""  # why it was chosen; empty for a pass that the user gave


def steps(
    program: Program, given: Sequence[Pass], target: Target | None, spared: Trait | None = None
) -> Iterator[Step]:
    """The passes of a run. Each is to be applied before the next is asked for, since a choice depends on its result.

    Those with the trait `spared` are not chosen.
    """
    split = _count_early(given, target) if target else len(given)
    yield from map(Step, given[:split])
    if target:
        if _share_state(program.models):  # a back end would give each its own
            target = replace(target, state=False)
        for model in program.models:
            barred = [name for name in registry.names() if spared in registry.find(name).traits]
            yield from _choose(model, target, barred, is_one_of_several=bool(program.others))
    yield from map(Step, given[split:])


def _share_state(models: Sequence[Program]) -> bool:
    written = [{model.weights[name].blob for name in find_written_weights(model)} for model in models if models[1:]]
    return sum(map(len, written)) > len(set().union(*written))


def _count_early(given: Sequence[Pass], target: Target) -> int:
    """How many of the passes come before the first that no rewrite may follow."""
    for position, step in enumerate(given):
        try:
            step.check_order([*given[position + 1 :], _legalizer(target)])
        except BadInput:
            return position
        if step.writes_folder:
            return position
    return len(given)


def _legalizer(target: Target) -> Pass:
    return next(filter(None, (registry.find(name).for_target(target) for name in registry.names())))


def _choose(model: Program, target: Target, barred: list[str], *, is_one_of_several: bool) -> Iterator[Step]:
    """Each pass is chosen once. The legalizer may follow any other again, since that can bring in a banned form."""
    from lowering.tools.choosing import next_pass

    legalizer, done = _legalizer(target).name, list[str]()
    try:
        while choice := next_pass(model, target, barred + done):
            yield Step(choice.step, model, choice.reason)
            done = [*(name for name in done if name != legalizer), choice.step.name]
    except LoweringError as error:
        if is_one_of_several:
            error.message = f"in the model {model.name}: {error.message}"
        raise


def check(program: Program, target: Target, given: Sequence[Pass]) -> None:
    """Raise `CannotLower` unless the target takes every node of each model."""
    problems = [problem for model in program.models for problem in Legality(model, target).problems().values()]
    if problems:
        late = " and ".join(step.name for step in given[_count_early(given, target) :])
        raise CannotLower(
            f"{target.name} does not take {plural(len(problems), 'node')} of the output",
            problems=problems,
            hint=f"no rewrite may follow {late}: run without it, or for another target" if late else "",
        )


def legalize_part(name: str, part: Program, target: Target) -> int:
    """Splitting a program adds nodes of its own. Return how many of this part's had to be rewritten."""
    if lent := find_lent_state(part):
        message = f"{name} holds {', '.join(lent)}, which a later stage writes, and so would never change"
        raise CannotLower(message, hint="-p stateless makes such state an input and an output; or cut fewer stages")
    count = len(Legality(part, target).problems())
    if count:
        try:
            apply_pass(part, _legalizer(target))
            check(part, target, ())
        except CannotLower as error:
            error.message = f"{name}: {error.message}"
            raise
    return count
