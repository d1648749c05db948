"""The result of a verification, for people."""

from __future__ import annotations

import math

from lowering.support.sections import Table
from lowering.tools.verification.results import Comparison, Culprit, Layer, Verification

from .sections import print_table
from .terminal import print_line

_FAILURES = 5
_ROWS = 12
_LAYERS, _WORST = 60, 3  # how many are shown, and how many of those are numbered
_BAR, _BAR_DECIBELS, _QUIETEST = 20, 6, 150


def print_verification(result: Verification) -> None:
    if result.ok:
        print_line(f"verified: {result}", "")
    for failure in result.failures[:_FAILURES]:
        print_line(f"mismatch: {f'in {result.runtime}, ' if result.runtime else ''}{failure}", "")
        if failure.worst:
            print_line(failure.worst)
    if result.culprit and result.layers is None:
        _print_culprit(result.culprit)
    if result.ok and (names := [name for stage in result.stages for name in stage.passes]):
        print_line(f"held to their own tolerances: {', '.join(names)}")
    for note in result.notes:
        print_line(f"note: {note}", "")
    if len(result.comparisons) > 1 or result.ok:
        print()
        rows = [_row(comparison) for comparison in sorted(result.comparisons, key=lambda comparison: comparison.ok)]
        print_table(Table("", ["", "result", "on", "largest error", "relative", "tolerance"], rows, _ROWS))
    if result.layers is not None:
        print()
        _print_layers(result.layers)


def _print_layers(layers: list[Layer]) -> None:
    """In the order in which they run. A bar grows with the error: it is full at 0 dB, and empty at the quietest."""
    noisy = [layer for layer in layers if layer.added < math.inf]
    if not noisy:
        print_line("No module adds any error.", "")
        return
    floor = min(max(noisy[-1].added + _BAR_DECIBELS, _BAR_DECIBELS), _QUIETEST)
    ranks = {layer.module: rank for rank, layer in enumerate(noisy[:_WORST], 1)}

    def row(layer: Layer) -> tuple[str | int, ...]:
        bar = "#" * round(_BAR * min(max(1 - layer.added / floor, 0), 1))
        figures = (f"{figure:.1f}" if math.isfinite(figure) else "-" for figure in (layer.added, layer.accumulated))
        return layer.module or "(top level)", *figures, f"{bar} {ranks.get(layer.module, '')}".strip()

    shown = sorted(noisy[:_LAYERS], key=lambda layer: layer.depth)
    print_line("Signal to noise in dB, along the model", "")
    print_table(Table("", ["module", "added", "built up", "error added"], list(map(row, shown)), None))
    if hidden := len(layers) - len(shown):
        print_line(f"... and {hidden:,} more that add less (--json has all)")
    worst = noisy[0]
    print()
    print_line(f"The most error is added in {worst.module or 'the top level'}, at {worst.added:.1f} dB", "")
    if worst.site.line:
        print_line(f"at {worst.site.line}   {worst.site.code}")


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
