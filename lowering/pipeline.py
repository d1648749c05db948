"""Apply passes in order, and check the IR after each."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from lowering import history
from lowering.errors import BadInput, LoweringError
from lowering.ir import liveness
from lowering.ir.program import Program
from lowering.ir.validation import Invalid, validate
from lowering.passes import options
from lowering.passes.base import Pass
from lowering.report import PassReport


def check_order(passes: Sequence[Pass]) -> None:
    for position, step in enumerate(passes):
        later = list(passes[position + 1 :])
        if step.writes_folder and later:
            raise BadInput(
                f"{step.name} splits the program into several, so {later[0].name} cannot follow it",
                hint=f"put -p {step.name} last",
            )
        step.check_order(list(passes[:position]), later)


def apply(program: Program, passes: Sequence[Pass], announce: Callable[[str], None] | None = None) -> list[PassReport]:
    """Edit the program, and the other models of its archive, in place. After an error it is of no use."""
    check_order(passes)
    if program.others and passes and passes[-1].writes_folder:
        raise BadInput(f"{passes[-1].name} takes an archive with one model, and {program.label} has several")
    reports: list[PassReport] = []
    for model in (program, *program.others) if passes else ():
        done = []
        for step in passes:
            if announce:
                announce(step.name)
            done.append(_apply_one(model, step))
        history.record(model, [it.spelling for it in done], sum(it.changes.error_bound or 0 for it in done))
        reports += done
    return reports


def _apply_one(program: Program, step: Pass) -> PassReport:
    start = time.perf_counter()
    try:
        changes = step.apply(program)
        liveness.drop_unused_ranges(program)
        validate(program)
    except LoweringError as error:
        error.message = f"{step.name}: {error.message}"
        raise
    except Invalid as error:
        raise AssertionError(f"the pass {step.name} left an invalid program: {error}") from error
    fidelity = changes.fidelity or step.fidelity
    return PassReport(step.name, options.spell(step), program.name, fidelity, time.perf_counter() - start, changes)
