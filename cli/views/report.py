"""The report of a run or a batch, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lowering.analysis.snapshot import Change
from lowering.driver.outcomes import Outcome
from lowering.driver.report import Lesson, PassReport, Report, TargetReport, changed_ops
from lowering.errors import Problem, by_reason
from lowering.support.sections import Section, Table, plural, size_text
from lowering.targets import delegation

from . import markdown
from .terminal import arrow

_OPS, _ROWS = 15, 10
_REASONS = 8
_RESULTS = {0: "done", 1: "mismatch", 2: "bad input", 3: "cannot lower", None: "skipped"}


def seconds_text(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def _op_text(op: str) -> str:
    return op.removesuffix(".default")


def sections(report: Report) -> list[Section]:
    """The result comes last, where a terminal leaves it in view."""
    has_several = len({entry.model for entry in report.passes}) > 1
    passes = [_describe_pass(entry, has_several) for entry in report.passes]
    tables = [table for table in _tabulate_changes(report) if table.rows]
    changes = [Section("Changes", tables=tables)] if tables else []
    target = [_describe_target(report, report.target, has_several)] if report.target else []
    return [*passes, *changes, *target, _describe_result(report)]


def _describe_target(report: Report, target: TargetReport, names_model: bool) -> Section:
    chosen = [
        f"chose {entry.spelling}{f' for {entry.model}' if names_model else ''}: {entry.reason}"
        for entry in report.passes
        if entry.reason
    ]
    signature = report.signature_changes or ["as it was"]
    if signature[_ROWS:]:
        signature[_ROWS:] = [f"{len(signature) - _ROWS:,} more changes (--json has all)"]
    lines = [
        *(chosen or ["chose no pass: the target takes the program as it is"]),
        *(f"signature: {change}" for change in signature),
        *(f"lossy: {_describe_loss(entry)}" for entry in report.lossy_passes),
        *([f"converted by {target.converter}"] if target.converter else []),
        *delegation.describe(list(target.fallen)),
        *(f"note: {note}" for note in target.notes),
        *(f"warning: {warning}" for warning in target.warnings),
    ]
    for lesson in target.lessons:
        lines += f"learnt: {Problem(_describe_lesson(lesson), lesson.site)}".split("\n")
        lines.append(f"  {lesson.message}")
    if target.lessons:
        lines.append("hint: with these lines as a target file, the next run needs no search")
    return Section(f"Target {target.name}", lines, verbatim=target.learnt_lines)


def _describe_lesson(lesson: Lesson) -> str:
    outcome = {"refused": "refuses", "wrong": "gives other numbers for"}.get(lesson.kind, f"{lesson.kind} on")
    return f"the back end {outcome} {'this form of ' if lesson.ban.form else ''}{lesson.site.op}, which was rewritten"


def _describe_loss(entry: PassReport) -> str:
    bound = entry.changes.error_bound
    return entry.spelling + (f", within a relative error of {bound:.3g}" if bound else "")


def _describe_pass(entry: PassReport, names_model: bool) -> Section:
    done = entry.changes
    lines = [*done.summary.split("\n"), *(f"warning: {warning}" for warning in done.warnings), *_list_left(done.left)]
    model = f" on {entry.model}" if names_model else ""
    return Section(f"{entry.spelling}{model} ({entry.fidelity}, {seconds_text(entry.seconds)})", lines, done.tables)


def _list_left(problems: Sequence[Problem]) -> Iterator[str]:
    """Each reason once, with its first place."""
    groups = by_reason(problems)
    for first, *others in groups[:_REASONS]:
        head, *source = str(first).split("\n")
        yield f"left: {head}" + (f", and {plural(len(others), 'more place')}" if others else "")
        yield from source
    if hidden := sum(map(len, groups[_REASONS:])):
        yield f"left: {hidden:,} more (--json has all)"


def _tabulate_changes(report: Report) -> Iterator[Table]:
    # The ops that are gone come first, and then those whose counts changed most.
    ops = sorted(changed_ops(report.before.ops, report.after.ops), key=lambda row: (row[2] > 0, -abs(row[2] - row[1])))
    yield Table("", ["op", "before", "after"], [(_op_text(op), old, new) for op, old, new in ops], _OPS)
    modules = [(group.module or "(top level)", group.before, group.after) for group in report.grouped_modules]
    if any(group.module for group in report.grouped_modules):
        yield Table("", ["nodes in module", "before", "after"], _sort_repeated_first(modules), _ROWS)
    yield Table("", ["input", "before", "after"], list(map(_format_change, report.changed("inputs"))), _ROWS)
    yield Table("", ["output", "before", "after"], list(map(_format_change, report.changed("outputs"))), _ROWS)
    kinds = Counter(map(_kind_of, report.changed("weights")))
    title = "Weights: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    weights = _sort_repeated_first(map(_format_change, report.grouped_weights))
    yield Table(title, ["weight", "before", "after"], weights, _ROWS)


def _sort_repeated_first(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """A table is cut short, and a row that stands for many blocks tells the most."""
    return sorted(rows, key=lambda row: not row[0].endswith(" blocks)"))


def _kind_of(change: Change) -> str:
    if change.before is None or change.after is None:
        return "removed" if change.before else "added"
    if change.before == change.after:
        return "rewritten"
    return "retyped" if change.before.partition("[")[0] != change.after.partition("[")[0] else "reshaped"


def _format_change(change: Change) -> tuple[str, str, str]:
    name, before, after = change.name, change.before or "-", change.after or "-"
    if before == after:
        return name, before, "new values"
    (old, _, old_shape), (new, _, new_shape) = before.partition("["), after.partition("[")
    return (name, old, new) if old_shape == new_shape else (name, before, after)


def _compare_sizes(before: int, after: int) -> str:
    percent = round(100 * (after - before) / before) if before else 0
    return arrow(size_text(before), size_text(after)) + (f" ({percent:+,}%)" if percent else "")


def _describe_result(report: Report) -> Section:
    before, after, verification = report.before, report.after, report.verification
    size = _compare_sizes(report.input_bytes, report.output_bytes)
    if report.is_size_estimated:
        size = f"{size_text(report.input_bytes)} -> about {size_text(report.output_bytes)}"
    lines = [
        f"nodes    {arrow(f'{before.nodes:,}', f'{after.nodes:,}')}",
        f"weights  {_compare_sizes(before.weight_bytes, after.weight_bytes)}",
        f"size     {size}" + (f", in {plural(len(report.files), 'program')}" if report.files else ""),
        *(f"beside   {name}" for name in report.companions),
        *(f"dumped   {path}" for path in report.dumps),
    ]
    if report.requirements:
        lines.append(f"meets    {', '.join(report.requirements)}")
    if verification is None:
        lines.append("not verified: --verify runs both programs and compares them")
    else:
        lines.append(f"{'verified' if verification else 'mismatch'}: {verification}")
        lines += (f"note: {note}" for note in verification.notes)
    state = "" if report.written else "dry run, " if verification is None or verification else "not written, "
    state += "" if report.passes or report.format != "pt2" else "a checked copy, "
    paths = f"{report.input} -> {report.output}" if report.output else report.input
    return Section(f"{paths} ({state}{seconds_text(report.seconds)})", lines)


def print_diffs(outcomes: Sequence[Outcome]) -> None:
    from .diff import print_diff

    for outcome in outcomes:
        for entry in outcome.report.passes if outcome.report else ():
            if diff := entry.diff:
                old, new = (side._replace(path=f"{outcome.input}, {side.path}") for side in (diff.old, diff.new))
                print_diff(replace(diff, old=old, new=new))
                print()


def error_text(outcome: Outcome) -> str:
    """In a batch, an error names its input."""
    text = outcome.failure.text if outcome.failure else ""
    return text if text.startswith(f"{outcome.input}:") else f"{outcome.input}: {text}"


def warnings_of(outcome: Outcome) -> list[str]:
    """For the views that leave out the rest. What a target did unasked to the numbers or the call is among them."""
    if (report := outcome.report) is None:
        return []
    texts = [f"{entry.name}: {warning}" for entry in report.passes for warning in entry.changes.warnings]
    if target := report.target:
        lossy = [f"chose a lossy pass, {_describe_loss(entry)}" for entry in report.lossy_passes if entry.reason]
        signature = report.signature_changes if any(entry.reason for entry in report.passes) else []
        texts += (f"{target.name}: {text}" for text in (*lossy, *signature, *target.warnings))
        texts += (f"{target.name}: {_describe_lesson(lesson)}" for lesson in target.lessons)
    return [f"{outcome.input}: {text}" for text in texts]


def _result_word(outcome: Outcome) -> str:
    is_verified = outcome.report is not None and outcome.report.verification
    return "verified" if is_verified and not outcome.failure else _RESULTS.get(outcome.status, "crashed")


def _list_chosen(outcome: Outcome) -> str:
    passes = outcome.report.passes if outcome.report else []
    return ", ".join(dict.fromkeys(entry.name for entry in passes if entry.reason))


def batch_sections(outcomes: Sequence[Outcome], seconds: float, *, dry_run: bool) -> list[Section]:
    def row(outcome: Outcome) -> tuple[str, ...]:
        if (report := outcome.report) is None:
            return outcome.input, _result_word(outcome), "", "", ""
        left = sum(len(entry.changes.left) for entry in report.passes)
        return (
            outcome.input,
            _result_word(outcome) + (f", {left:,} left" if left else ""),
            arrow(f"{report.before.nodes:,}", f"{report.after.nodes:,}"),
            arrow(size_text(report.input_bytes), size_text(report.output_bytes)),
            seconds_text(report.seconds),
        )

    counts = Counter("failed" if outcome.failure else _result_word(outcome) for outcome in outcomes)
    words = ("done", "verified", "failed", "skipped")
    summary = ", ".join(f"{counts[word]:,} {word}" for word in words if counts[word])
    lines = [f"warning: {warning}" for outcome in outcomes for warning in warnings_of(outcome)]
    if counts["done"]:
        lines.append("not verified: --verify runs both programs and compares them")
    if counts["skipped"]:
        lines.append("hint: --keep-going goes on after a failure")
    table = Table("", ["input", "result", "nodes", "size", "time"], list(map(row, outcomes)), None)
    if any(outcome.report and outcome.report.target for outcome in outcomes):
        rows = [(*cells, _list_chosen(outcome)) for cells, outcome in zip(table.rows, outcomes, strict=True)]
        table = table._replace(columns=[*table.columns, "chosen"], rows=rows)
    closing = f"{summary} ({'dry run, ' if dry_run else ''}{seconds_text(seconds)})"
    return [Section(plural(len(outcomes), "program"), tables=[table]), Section(closing, lines)]


def as_markdown(outcome: Outcome) -> str:
    """On a page the result comes first."""
    *details, result = sections(outcome.report) if outcome.report else [Section("Nothing was written")]
    if outcome.failure:
        result = result._replace(lines=[*result.lines, *f"error: {outcome.failure.text}".split("\n")])
    passes = outcome.report.passes if outcome.report else []
    changed = [(entry.name, entry.diff.hunks) for entry in passes if entry.diff and entry.diff.hunks]
    diffs = [markdown.diff(f"The diff of {name}", hunks) for name, hunks in changed]
    return "\n".join([markdown.document(f"lower-model: {outcome.input}", [result, *details]), *diffs])


def batch_as_markdown(outcomes: Sequence[Outcome], seconds: float, *, dry_run: bool) -> str:
    table, closing = batch_sections(outcomes, seconds, dry_run=dry_run)
    head = markdown.document(f"lower-model: {table.title}", [closing._replace(tables=table.tables)])
    started = [outcome for outcome in outcomes if outcome.status is not None]
    pages = (markdown.folded(f"{one.input}: {_result_word(one)}", as_markdown(one)) for one in started)
    return "\n".join([head, *pages])
