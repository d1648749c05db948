"""Apply passes in order, and check the IR after each."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.driver.report import PassReport
from lowering.errors import BadInput, LoweringError
from lowering.ir import history
from lowering.ir.program import Program
from lowering.ir.validation import Invalid, validate
from lowering.passes import options, registry
from lowering.passes.base import Pass


def check_order(passes: Sequence[Pass]) -> None:
    for position, step in enumerate(passes):
        later = list(passes[position + 1 :])
        if step.writes_folder and later:
            both = any(it.writes_folder for it in later)
            raise BadInput(
                f"{step.name} splits the program into several, so {later[0].name} cannot follow it",
                hint="a run takes only one pass that writes a folder" if both else f"put {step.name} last",
            )
        step.check_order(list(passes[:position]), later)


class Step(NamedTuple):
    """One model as a pass left it."""

    spelling: str
    result: Program
    error_bound: float


class Run:
    """Passes on one program, and on the other models of its archive. After an error the program is of no use."""

    def __init__(self, program: Program, passes: Sequence[Pass]) -> None:
        check_order(passes)
        if program.others and passes and passes[-1].writes_folder:
            raise BadInput(f"{passes[-1].name} takes an archive with one model, and {program.label} has several")
        self.program = program
        self.reports: list[PassReport] = []
        self._digest = history.digest(program) if passes else ""

    def apply(self, step: Pass, *, with_diff: bool = False) -> None:
        earlier = self.program.copy() if with_diff and not step.writes_folder else None
        reports = [_apply_one(model, step, bool(self.program.others)) for model in self.program.models]
        if earlier is not None:
            from lowering.tools.diff import compare

            diff = compare(earlier, self.program, quick=True)
            diff.old, diff.new = (
                diff.old._replace(path=f"before {step.name}"),
                diff.new._replace(path=f"after {step.name}"),
            )
            reports[0] = reports[0]._replace(diff=diff)
        self.reports += reports

    def latest_steps(self) -> list[Step]:
        """A copy of each model as the latest pass left it."""
        models = self.program.copy().models
        return [
            Step(report.spelling, model, report.changes.error_bound or 0)
            for model, report in zip(models, self.reports[-len(models) :], strict=True)
        ]

    def sign(self, program: Program) -> Program:
        """Record the passes so far in the history of the program, or of a copy of it."""
        for model in program.models:
            if done := [it for it in self.reports if it.model == model.name]:
                bound = sum(it.changes.error_bound or 0 for it in done)
                history.record(model, self._digest, [it.spelling for it in done], bound)
        return program


def apply(program: Program, passes: Sequence[Pass]) -> list[PassReport]:
    """Edit the program in place."""
    run = Run(program, passes)
    for step in passes:
        run.apply(step)
    run.sign(program)
    return run.reports


def fault_in(original: Callable[[], Program]) -> BadInput | None:
    """Whether a crash is the input's doing. Every node is inferred anew, which is too slow to do on every run."""
    with contextlib.suppress(Exception):  # then the first error stands
        from lowering.rewrite.soundness import first_fault

        program = original()
        for problem in filter(None, map(first_fault, program.models)):
            return BadInput(f"{program.label}: the graph is malformed: {problem.reason} ({problem.site})")
    return None


def _reconciled(parts: Iterable[tuple[str, Program]], kinds: list[type[Pass]]) -> Iterator[tuple[str, Program]]:
    for name, part in parts:
        for kind in kinds:
            kind.reconcile(part)
        yield name, part


def _apply_one(program: Program, step: Pass, is_one_of_several: bool) -> PassReport:
    start = time.perf_counter()
    try:
        others = [kind for kind in registry.recorded_in(program) if kind.name != step.name]
        for kind in others:
            kind.make_way(program, step)
        changes = step.apply(program)
        changes.warnings += (warning for kind in others for warning in kind.reconcile(program))
        if others and (parts := changes.bundle):
            changes.bundle = parts._replace(programs=lambda: _reconciled(parts.programs(), others))
        liveness.drop_unused_ranges(program)
        validate(program)
    except LoweringError as error:
        place = f"{step.name}, in the model {program.name}" if is_one_of_several else step.name
        error.message = f"{place}: {error.message.removeprefix(f'{step.name}: ')}"
        raise
    except Invalid as error:
        raise AssertionError(f"the pass {step.name} left an invalid program: {error}") from error
    fidelity = changes.fidelity or step.fidelity
    return PassReport(step.name, options.spell(step), program.name, fidelity, time.perf_counter() - start, changes)
