"""The programs between an original and a candidate, so that a lossy pass's bound excuses no other pass.

A run has them at hand. For two files they are made again from the original, by the passes in the candidate's history.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import lowering
from lowering.errors import CannotLower, LoweringError
from lowering.ir import history
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes import options, registry
from lowering.passes.applying import Checkpoint, apply_pass
from lowering.passes.base import Pass
from lowering.tools.verification.candidate import Candidate, parts_of
from lowering.tools.verification.closeness import MOST_LOSS, Tolerance
from lowering.tools.verification.inputs import split_given
from lowering.tools.verification.results import StageCheck, Verification

Verify = Callable[[Program, Program | Path, Tolerance, Mapping[str, Any]], Verification]


class Stage(NamedTuple):
    """One lossy pass, or the passes between two."""

    passes: list[str]
    before: Program
    after: Program | Path
    error_bound: float

    def __str__(self) -> str:
        return f"across {' and '.join(self.passes)} alone" if self.passes else "after the lossy pass"


class StageChecker:
    """Adds to a result that is within the bound of lossy passes what each stage shows at its own tolerance."""

    def __init__(self, result: Verification, reference: Program, given: Mapping[str, Any], verify: Verify) -> None:
        self._result, self._reference, self._verify = result, reference, verify
        self._given = split_given(given, reference)

    def check_run(self, found: Sequence[Stage]) -> None:
        """A single stage is the whole, which has been compared."""
        for stage in found if len(found) > 1 else ():
            if self._result.ok:
                self._add(stage, self._compare(stage))

    def check_history(self, archive: Program, source: Program, lowered: Program | Path, bound: float) -> None:
        """`source` is a model of `archive`. A replay that may round other weights than the run only adds a note."""
        entries, notes = history.entries_since(source, next(parts_of(lowered))), self._result.notes
        spellings = [spelling for entry in entries for spelling in history.passes_of(entry)]
        stages, has_skipped = _replay(source, lowered, spellings, bound)
        advice = "`run --verify` holds each pass to its own tolerance"
        if not stages:
            if len(spellings) > 1:
                notes.append(f"the lossy pass cannot be applied again, so its bound covers the others too; {advice}")
            return
        *earlier, last = stages
        self.check_run(earlier)
        if not self._result.ok:
            return
        part = self._compare(last)
        is_same_tool = all(entry.get("tool") == lowering.__version__ for entry in entries)
        is_exact = is_same_tool and not has_skipped and entries[0].get("input") == history.digest(archive)
        if part.ok or is_exact or _share_narrow_weights(last):
            self._add(last, part)
            if last.error_bound and len(last.passes) > 1:
                notes.append(f"one bound covers {' and '.join(last.passes)}; {advice}")
        else:
            notes.append(f"the lossy pass rounds other weights when applied again, so its bound covers all; {advice}")

    def _compare(self, stage: Stage) -> Verification:
        given = Candidate(self._reference, stage.before).translate(self._given)
        tolerance = Tolerance(error_bound=min(stage.error_bound, MOST_LOSS))
        try:
            return self._verify(stage.before, stage.after, tolerance, given)
        except CannotLower as error:
            error.message = f"{error.message} ({stage})"
            raise

    def _add(self, stage: Stage, part: Verification) -> None:
        result = self._result
        result.stages.append(StageCheck(stage.passes, part.ok, part.max_error, stage.error_bound or None))
        result.comparisons += (row._replace(case=f"{row.case}, {stage}") for row in part.failures)
        result.culprit = part.culprit


def of_steps(reference: Program, steps: Sequence[Checkpoint], candidate: Program | Path) -> list[Stage]:
    """The candidate stands for the result of the last step: it is what was written."""
    stages: list[Stage] = []
    before = reference
    for step in steps:
        after = candidate if step is steps[-1] else step.result
        if stages and not stages[-1].error_bound and not step.error_bound:
            stages[-1] = stages[-1]._replace(passes=[*stages[-1].passes, step.spelling], after=after)
        else:
            stages.append(Stage([step.spelling], before, after, step.error_bound))
        before = step.result
    return stages


def _replay(
    reference: Program, candidate: Program | Path, spellings: list[str], error_bound: float
) -> tuple[list[Stage], bool]:
    """Apply the passes up to the last lossy one. Return the stages, and whether a pass could not be applied."""
    remaining = list(spellings)
    program, steps, skipped = replace(reference, others=[]).copy(), list[Checkpoint](), list[str]()
    while remaining and error_bound:
        spelling = remaining.pop(0)
        result = program.copy()
        try:
            step = _parse_built_in(spelling)
            changes = apply_pass(result, step) if step else None
        except LoweringError:
            changes = None
        if changes:
            program, bound = result, changes.error_bound or 0
            steps.append(Checkpoint(spelling, result, bound))
            error_bound = history.bound_left(error_bound, bound)
        else:
            skipped.append(spelling)
    if not any(step.error_bound for step in steps):
        return [], True
    last = Stage([*skipped, *remaining], program, candidate, error_bound)  # with the bound that is left
    return [*of_steps(reference, steps, program), last], bool(skipped)


def _parse_built_in(spelling: str) -> Pass | None:
    """A file is data, so its history runs no plug-in and has no other file read."""
    if spelling.partition(":")[0] not in registry.names():
        return None
    step = registry.parse(spelling)
    if step.writes_folder or options.files_of(step):
        return None
    step.check_order([])
    return step


def _share_narrow_weights(stage: Stage) -> bool:
    """Whether the two hold the same numbers in 16 bits or fewer, so that a cast rounded both in the same way."""

    def checksums(source: Program | Path) -> set[int]:
        weights = (weight for part in parts_of(source) for weight in part.weights.values())
        return {weight.blob.checksum() for weight in weights if weight.type and _is_narrow(weight.type.dtype)}

    return checksums(stage.before) == checksums(stage.after)


def _is_narrow(dtype: DType) -> bool:
    return "float" in dtype.name and dtype.itemsize <= 2
