"""A diff for people: the summary, then the hunks."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from lowering.analysis.snapshot import Change
from lowering.ir.paths import fold_paths
from lowering.support.sections import Table, size_text
from lowering.tools.diff.results import Diff, Hunk, WeightChange

from . import layout
from .listing import HANG, hanging
from .sections import print_table
from .terminal import arrow, columns, is_coloured, plain, print_line, styled

_LIMIT = 20
_LONGEST = 300  # characters of one entry of the summary
_STYLES = {"-": "red", "+": "green", "~": "yellow", " ": ""}
_LONGEST_REMARK = 140
_SHAPE = re.compile(r"^\w+(\[.*?\])")
_TOKENS = re.compile(r"[\w.@']+|.")


def print_diff(diff: Diff, *, everything: bool = False) -> None:
    print(styled(f"--- {plain(diff.old.path)}", "bold"), styled(f"+++ {plain(diff.new.path)}", "bold"), sep="\n")
    _print_body(diff, None if everything else _LIMIT)
    print()
    print_line(_format_totals(diff), "")


def _print_body(diff: Diff, limit: int | None) -> None:
    _print_entries("Signature", map(_format_change, diff.signature), limit)
    if diff.ops:
        _print_title("Ops")
        ordered = sorted(diff.ops, key=lambda count: (count.after > 0, -abs(count.after - count.before)))
        rows = [(count.op, count.before, count.after, f"{count.after - count.before:+,}") for count in ordered]
        print_table(Table("", ["op", "before", "after", "change"], rows, limit))
    _print_entries(_weights_title(diff.weights), _weight_entries(diff.weights, fold=limit is not None), limit)
    _print_entries(f"Scales: {len(diff.scales):,} changed", map(_format_change, diff.scales), limit)
    _print_entries("Annotations", map(_format_change, diff.annotations), limit)
    _print_entries("Archive", map(_format_change, diff.archive), limit)
    _print_entries("Not counted as differences", map(_format_change, diff.notes), limit)
    _print_hunks(diff.hunks, shorten=limit is not None)
    for name, model in diff.models.items():
        if model.differs:
            _print_title(f"=== {name}: {_format_totals(model)}")
            _print_body(model, limit)


def print_lone_file(path: str, old: str | None = None, new: str | None = None) -> None:
    """For git: a file that is new, deleted or unmerged."""
    if old is None or new is None:
        print(styled(f"{plain(path)}: unmerged", "bold"))
        return
    what, file = ("new", new) if old == os.devnull else ("deleted", old)
    print(styled(f"{plain(path)}: {what} file, {size_text(os.path.getsize(file))}", "bold"))


def _format_totals(diff: Diff) -> str:
    if not diff.differs:
        return "The programs are the same."
    counts = [f"{count:,} {kind}" for kind, count in diff.nodes.items() if count]
    old, new = diff.old, diff.new
    parts = [f"nodes {arrow(f'{old.nodes:,}', f'{new.nodes:,}')}" + (f" ({', '.join(counts)})" if counts else "")]
    parts.append(f"weights {arrow(size_text(old.weight_bytes), size_text(new.weight_bytes))}")
    if old.bytes is not None and new.bytes is not None:
        parts.append(f"size {arrow(size_text(old.bytes), size_text(new.bytes))}")
    return "; ".join(parts)


def _print_title(title: str) -> None:
    print("\n" + styled(plain(title), "bold"))


def _format_change(change: Change) -> tuple[str, str]:
    name, before, after = change
    if before is None or after is None:
        return "+" if before is None else "-", f"{name}: {_clip(before or after or '')}"
    start = max(len(os.path.commonprefix([before, after])) - _LONGEST // 2, 0)
    return "~", f"{name}: {_clip(before, start)} -> {_clip(after, start)}"


def _clip(text: str, start: int = 0, longest: int = _LONGEST) -> str:
    return ("..." if start else "") + text[start : start + longest] + ("..." if len(text) > start + longest else "")


def _weights_title(weights: Sequence[WeightChange]) -> str:
    counts = Counter("changed in value" if weight.change == "value" else weight.change for weight in weights)
    return "Weights: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.items())


def _weight_entries(weights: Sequence[WeightChange], *, fold: bool) -> Iterator[tuple[str, str]]:
    rows = [(change.name, _weight_words(change)) for change in weights]
    return ((sign, f"{name}: {text}") for name, (sign, text) in (fold_paths(rows) if fold else rows))


def _weight_words(change: WeightChange) -> tuple[str, str]:
    before, after = change.before or "", change.after or ""
    if change.change in ("added", "removed"):
        return "+" if after else "-", before or after
    if change.change == "retyped" and before != after and _SHAPE.findall(before) == _SHAPE.findall(after) != []:
        before, after = (text.replace(_SHAPE.findall(text)[0], "", 1) for text in (before, after))
    if before.endswith(", parameter") and after.endswith(", frozen parameter"):
        before, after = before.removesuffix(", parameter"), after.removesuffix(" parameter")
    text = {"renamed": f"renamed from {before}", "value": "values differ"}.get(change.change) or arrow(before, after)
    return "~", f"{text} ({change.detail})" if change.detail else text


def _print_entries(title: str, entries: Iterable[tuple[str, str]], limit: int | None) -> None:
    if not (entries := list(entries)):
        return
    _print_title(title)
    shown = entries if limit is None or len(entries) <= limit + 1 else entries[:limit]
    width = columns()
    for sign, text in shown:
        first, *rest = layout.wrap(plain(text), width - 4 - len(HANG)) if width else [plain(text)]
        print(f"  {styled(sign, _STYLES[sign])} {first}", *(f"    {HANG}{line}" for line in rest), sep="\n")
    if hidden := len(entries) - len(shown):
        print(styled(f"  ... and {hidden:,} more (--all shows them)", "dim"))


def _print_hunks(hunks: Sequence[Hunk], *, shorten: bool) -> None:
    width, coloured = columns(), is_coloured()
    for hunk in hunks:
        lines = ["", *_render_header(hunk, width)]
        texts = [plain(line.text) for line in hunk.lines]
        remarks = [at for at, text in enumerate(texts) if text.lstrip().startswith("# ")]
        if shorten and len({hunk.lines[at].sign for at in remarks}) == 1:  # else the cut could hide what differs
            for at in remarks:
                texts[at] = _clip(texts[at], longest=_LONGEST_REMARK)
        marks = _mark_differences([line.sign for line in hunk.lines], texts) if coloured else {}
        for at, (line, text) in enumerate(zip(hunk.lines, texts, strict=True)):
            style = _STYLES[line.sign] if coloured else ""
            lines += _render_line(line.sign, text, width, style, marks.get(at, range(0)))
        print("\n".join(lines))


def _render_header(hunk: Hunk, width: int | None) -> list[str]:
    title = f"@@ {plain(hunk.module) or '(top level)'} @@"
    count = len(hunk.modules)
    rest = "  ".join(filter(None, [f"the same in {count:,} places" if count > 1 else "", plain(hunk.source)]))
    if width and rest and layout.width_of(f"{title} {rest}") > width:
        return [styled(title, "cyan"), styled(f"   {rest}", "dim")]
    return [f"{styled(title, 'cyan')} {styled(rest, 'dim')}".rstrip()]


def _mark_differences(signs: Sequence[str], texts: Sequence[str]) -> dict[int, range]:
    """Where as many lines are added as removed, the characters in which each differs from its partner."""
    marks: dict[int, range] = {}
    for is_kept, group in groupby(range(len(signs)), lambda at: signs[at] == " "):
        run = list(group)
        half = sum(signs[at] == "-" for at in run)
        for pair in zip(run[:half], run[half:], strict=True) if not is_kept and 2 * half == len(run) else ():
            ours, theirs = (_TOKENS.findall(texts[at]) for at in pair)
            start = os.path.commonprefix([ours, theirs])
            end = os.path.commonprefix([ours[len(start) :][::-1], theirs[len(start) :][::-1]])
            head, tail = len("".join(start)), len("".join(end))
            if 2 * (head + tail) >= max(len(texts[at]) for at in pair):
                marks |= {at: range(head, len(texts[at]) - tail) for at in pair}
    return marks


def _render_line(sign: str, text: str, width: int | None, style: str, marked: range) -> Iterator[str]:
    """A line of a hunk. Where it wraps, the rest hangs below it, with no sign."""
    done = 0
    for indent, piece in hanging(text, width and width - 2):
        done = text.index(piece, done)
        start, stop = (min(max(edge - done, 0), len(piece)) for edge in (marked.start, marked.stop))
        parts = f"{sign} {indent}{piece[:start]}", piece[start:stop], piece[stop:]
        styles = style, f"reverse {style}", style
        yield "".join(map(styled, parts, styles)) if start < stop else styled("".join(parts), style)
        sign, done = " ", done + len(piece)
