"""Apply passes in order, and check the IR after each."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from lowering.driver.report import PassReport
from lowering.errors import BadInput, LoweringError
from lowering.ir import history
from lowering.ir.program import Program
from lowering.passes import options
from lowering.passes.applying import Checkpoint, apply_pass
from lowering.passes.base import Pass


def check_order(passes: Sequence[Pass]) -> None:
    for position, step in enumerate(passes):
        later = list(passes[position + 1 :])
        if step.writes_folder and later:
            both = any(other.writes_folder for other in later)
            raise BadInput(
                f"{step.name} splits the program into several, so {later[0].name} cannot follow it",
                hint="a run takes only one pass that writes a folder" if both else f"put {step.name} last",
            )
        step.check_order(later)


class Run:
    """Passes on one program, and on the other models of its archive. After an error the program is of no use."""

    def __init__(self, program: Program, passes: Sequence[Pass]) -> None:
        """`passes` are those that are known at the start."""
        check_order(passes)
        if program.others and passes and passes[-1].writes_folder:
            raise BadInput(f"{passes[-1].name} takes an archive with one model, and {program.label} has several")
        self.program = program
        self.reports: list[PassReport] = []
        self._digest = ""
        self._latest: list[PassReport] = []

    def apply(self, step: Pass, model: Program | None = None, reason: str = "", *, with_diff: bool = False) -> None:
        """To one model, or to all. `reason` is why a target chose the pass."""
        self._digest = self._digest or history.digest(self.program)
        earlier = self.program.copy() if with_diff and not step.writes_folder else None
        models = [model] if model else self.program.models
        reports = [_apply_one(each, step, bool(self.program.others))._replace(reason=reason) for each in models]
        if earlier is not None:
            from lowering.tools.diff import compare

            diff = compare(earlier, self.program, quick=True)
            diff.old = diff.old._replace(path=f"before {step.name}")
            diff.new = diff.new._replace(path=f"after {step.name}")
            reports[0] = reports[0]._replace(diff=diff)
        self.reports += reports
        self._latest = reports

    def take_checkpoints(self) -> list[Checkpoint]:
        """A copy of each model that the latest pass was applied to."""
        models = {model.name: model for model in self.program.copy().models}
        return [
            Checkpoint(report.spelling, models[report.model], report.changes.error_bound or 0)
            for report in self._latest
        ]

    def sign(self, program: Program) -> Program:
        """Record the passes so far in the history of the program, or of a copy of it."""
        for model in program.models:
            if done := [report for report in self.reports if report.model == model.name]:
                bound = sum(report.changes.error_bound or 0 for report in done)
                history.record(model, self._digest, [report.spelling for report in done], bound)
        return program


def apply(program: Program, passes: Sequence[Pass]) -> list[PassReport]:
    """Edit the program in place."""
    run = Run(program, passes)
    for step in passes:
        run.apply(step)
    run.sign(program)
    return run.reports


def fault_in(original: Callable[[], Program]) -> BadInput | None:
    """The input's fault, if one explains a crash. Every node is inferred anew, which is too slow for every run."""
    with contextlib.suppress(Exception):  # then the first error stands
        from lowering.rewrite.soundness import first_fault

        program = original()
        for problem in filter(None, map(first_fault, program.models)):
            return BadInput(f"{program.label}: the graph is malformed: {problem.reason} ({problem.site})")
    return None


def _apply_one(program: Program, step: Pass, is_one_of_several: bool) -> PassReport:
    start = time.perf_counter()
    try:
        changes = apply_pass(program, step)
    except LoweringError as error:
        place = f"{step.name}, in the model {program.name}" if is_one_of_several else step.name
        error.message = f"{place}: {error.message.removeprefix(f'{step.name}: ')}"
        raise
    fidelity = changes.fidelity or step.fidelity
    return PassReport(step.name, options.spell(step), program.name, fidelity, time.perf_counter() - start, changes)
