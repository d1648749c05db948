"""The result of a verification, for people."""

from __future__ import annotations

from lowering.support.sections import Table
from lowering.tools.verification.results import Comparison, Culprit, Verification

from .sections import print_table
from .terminal import print_line

_FAILURES = 5
_ROWS = 12


def print_verification(result: Verification) -> None:
    if result.ok:
        print_line(f"verified: {result}", "")
    for failure in result.failures[:_FAILURES]:
        print_line(f"mismatch: {f'in {result.runtime}, ' if result.runtime else ''}{failure}", "")
        if failure.worst:
            print_line(failure.worst)
    if result.culprit:
        _print_culprit(result.culprit)
    if result.ok and (names := [name for stage in result.stages for name in stage.passes]):
        print_line(f"held to their own tolerances: {', '.join(names)}")
    for note in result.notes:
        print_line(f"note: {note}", "")
    if len(result.comparisons) > 1 or result.ok:
        print()
        rows = [_row(comparison) for comparison in sorted(result.comparisons, key=lambda comparison: comparison.ok)]
        print_table(Table("", ["", "result", "on", "largest error", "relative", "tolerance"], rows, _ROWS))


def _row(row: Comparison) -> tuple[str, ...]:
    errors = ("-", "-") if row.problem else (f"{row.max_error:.2g}", f"{row.relative_error:.2g}")
    return "ok" if row.ok else "off", row.name, row.case.removeprefix("the "), *errors, row.tolerance


def _print_culprit(culprit: Culprit) -> None:
    print()
    print_line(f"The first difference is {culprit}", "")
    if culprit.site.line:
        print_line(f"at {culprit.site.line}   {culprit.site.code}")
    error = "" if culprit.relative_error is None else f"the relative error there is {culprit.relative_error:.2g}"
    print_line("; ".join(filter(None, [culprit.cause, error])))
