"""Print sections and their tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from lowering.support.sections import Section, Table

from . import layout
from .terminal import INDENT, columns, plain, print_line, styled

_SAME_IN = re.compile(r" \(the same in ([\d,]+ blocks)\)$")
_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]?\d+)?( ?(%|[kMGT]?B|m?s))?")


def cell_text(cell: object) -> str:
    return f"{cell:,}" if type(cell) is int else plain(cell)


def numeric_columns(rows: Sequence[Sequence[object]]) -> list[bool]:
    """Which columns hold numbers, sizes or times, and so are aligned to the right."""
    filled = ([text for text in map(cell_text, column) if text not in ("", "-")] for column in zip(*rows, strict=True))
    return [bool(texts) and all(map(_NUMBER.fullmatch, texts)) for texts in filled]


def _shorten_block_counts(rows: list[list[str]]) -> list[list[str]]:
    """Say more briefly how many blocks a row stands for: once, in the header, if that is the same for all."""
    counted = [found for first, *_ in rows if (found := _SAME_IN.search(first))]
    if len({found[1] for found in counted}) == 1 and all("*" in found.string for found in counted):
        (title, *others), *body = ([_SAME_IN.sub("", first), *rest] for first, *rest in rows)
        return [[f"{title} (* is each of {counted[0][1]})", *others], *body]
    return [[_SAME_IN.sub(r" (\1)", first), *rest] for first, *rest in rows]


def print_table(table: Table) -> None:
    if not table.rows:
        return
    if table.title:
        print_line(table.title)
    indent = INDENT * (2 if table.title else 1)
    # To say that one row is hidden takes as much room as the row.
    shown = table.rows if table.limit is None or len(table.rows) <= table.limit + 1 else table.rows[: table.limit]
    rows = [list(map(cell_text, row)) for row in (table.columns, *shown)]
    width = (width := columns()) and width - len(indent)
    if width and layout.natural_width(rows) > width:
        rows = _shorten_block_counts(rows)
    right, lines = numeric_columns(shown), list[str]()
    for group in layout.column_groups(rows, right, width):
        filled = [row for row in rows if not lines or any(row[column] for column in group[1:])]
        part = [[row[column] for column in group] for row in filled]
        header, *body = layout.table_lines(part or [[""] * len(group)], [right[column] for column in group], width)
        lines += ([""] if lines else []) + [styled(line, "dim") for line in header if line]
        lines += (line for row in body for line in row)
    if hidden := len(table.rows) - len(shown):
        lines.append(styled(f"... and {hidden:,} more (--json has all)", "dim"))
    print(*((indent + line).rstrip() for line in lines), sep="\n")


def print_sections(sections: Iterable[Section]) -> None:
    for position, section in enumerate(sections):
        if position:
            print()
        print(styled(plain(section.title), "bold"))
        for line in section.lines:
            print_line(line)
        for line in section.verbatim:
            print(INDENT * 2 + plain(line))
        for count, table in enumerate(table for table in section.tables if table.rows):
            if count or section.lines:
                print()
            print_table(table)
