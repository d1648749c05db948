"""The report of a run, for people."""

from __future__ import annotations

from lowering.report import PassReport, Report
from lowering.sections import Section, Table, size_text
from lowering.snapshot import changes

from .terminal import print_sections


def print_report(report: Report) -> None:
    print_sections([*map(_pass, report.passes), _totals(report)])


def _pass(entry: PassReport) -> Section:
    done = entry.changes
    lines = [done.summary, *(f"warning: {it}" for it in done.warnings)]
    lines += (line for problem in done.left for line in f"left: {problem}".split("\n"))
    return Section(f"{entry.spelling} ({entry.fidelity}, {entry.seconds:.2f} s)", lines, done.tables)


def _totals(report: Report) -> Section:
    before, after = report.before, report.after
    ops = [(op, before.ops[op], after.ops[op]) for op in sorted(before.ops | after.ops)]
    tables = [Table("", ["op", "before", "after"], [row for row in ops if row[1] != row[2]])]
    for part in ("inputs", "outputs", "weights"):
        rows = [
            (it.name, it.before or "-", it.after or "-") for it in changes(getattr(before, part), getattr(after, part))
        ]
        tables.append(Table("", [part[:-1], "before", "after"], rows))
    verification = report.verification
    lines = [
        f"nodes {before.nodes:,} -> {after.nodes:,}",
        f"size {size_text(report.input_bytes)} -> {size_text(report.output_bytes)}",
        "not verified (--verify runs both programs)" if verification is None else f"verified: {verification}",
        *(verification.notes if verification else ()),
    ]
    return Section(f"{report.input} -> {report.output}", lines, tables)
