"""Apply passes in order, and check the IR after each."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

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
        self._latest: dict[Program, PassReport] = {}
        self._applied: dict[Program, list[PassReport]] = {model: [] for model in program.models}
        self._checkpoints: dict[Program, list[Checkpoint]] = {}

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
        self._latest = dict(zip(models, reports, strict=True))
        for new in self.program.models:
            if new not in self._applied:  # the pass has made it from the one model that there was
                self._applied[new] = list(self._applied[self.program])
                self._checkpoints[new] = list(self._checkpoints.get(self.program, ()))
                self._latest[new] = reports[0]
        for each, report in self._latest.items():
            self._applied[each].append(report)

    def take_checkpoints(self) -> None:
        """Keep a copy of each model that the latest pass was applied to."""
        for model, report in self._latest.items():
            checkpoint = Checkpoint(report.spelling, replace(model, others=[]).copy(), report.changes.error_bound or 0)
            self._checkpoints.setdefault(model, []).append(checkpoint)

    def pop_checkpoints(self) -> dict[str, list[Checkpoint]]:
        """Those so far, by the name that their model has now."""
        found, self._checkpoints = self._checkpoints, {}
        return {model.name: checkpoints for model, checkpoints in found.items()}

    def sign(self, program: Program) -> Program:
        """Record the passes so far in the history of the program, or of a copy of it."""
        for model, own in zip(program.models, self.program.models, strict=True):
            if done := self._applied[own]:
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


@contextlib.contextmanager
def blaming_input(original: Callable[[], Program]) -> Iterator[None]:
    """A crash becomes `BadInput` if a fault in the program explains it."""
    try:
        yield
    except (LoweringError, MemoryError):
        raise
    except Exception as error:
        if fault := _find_fault(original):
            raise fault from error
        raise


def _find_fault(original: Callable[[], Program]) -> BadInput | None:
    """Every node is inferred anew, which is too slow for every run."""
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
