"""Print text, tables and JSON. A terminal gets colour and wrapped lines; a pipe gets plain, whole lines."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from lowering.sections import Section, Table

from . import layout

_INDENT = "  "
_CODES = {"bold": 1, "dim": 2, "reverse": 7, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
# A line that starts with one of these words and a colon shows the word in colour.
_LABELS = {
    "error": "bold red",
    "warning": "yellow",
    "left": "yellow",
    "hint": "cyan",
    "note": "cyan",
    "verified": "green",
    "not verified": "yellow",
    "mismatch": "bold red",
}
_LABEL = re.compile(rf"^( *)({'|'.join(_LABELS)}):")
_SAME_IN = re.compile(r" \(the same in ([\d,]+ blocks)\)$")
_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]?\d+)?( ?(%|[kMGT]?B|m?s))?")


def plain(text: object) -> str:
    """Spell out control characters, so that no name from a file can move the cursor or change colours."""
    text = str(text)
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def is_coloured(stream: TextIO | None = None) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR", "0") not in ("", "0"):
        return True
    return (stream or sys.stdout).isatty() and os.environ.get("TERM") != "dumb"


def columns(stream: TextIO | None = None) -> int | None:
    """The width to fit: that of COLUMNS or of the terminal. A pipe has none."""
    if (asked := os.environ.get("COLUMNS", "")).isdecimal() and int(asked):
        return max(int(asked), 30)
    try:
        return max(os.get_terminal_size((stream or sys.stdout).fileno()).columns or 80, 30)
    except (OSError, ValueError):
        return None


def styled(text: str, style: str, stream: TextIO | None = None) -> str:
    """`text`, which is already `plain`, in a style such as "bold red" if the stream takes colour."""
    if not (style and text and is_coloured(stream)):
        return text
    return f"\x1b[{';'.join(str(_CODES[word]) for word in style.split())}m{text}\x1b[0m"


def json_text(document: Any) -> str:
    try:
        return json.dumps(document, indent=2, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(document), indent=2)


def _finite(item: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(item, dict):
        return {key: _finite(entry) for key, entry in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def print_json(document: Any) -> None:
    print(json_text(document))


def print_error(message: str, traceback: str = "") -> None:
    _print_diagnostic(f"{traceback}error: {message}")


def print_warning(message: str) -> None:
    _print_diagnostic(f"warning: {message}")


def _print_diagnostic(text: str) -> None:
    print(*(_labelled(plain(line), sys.stderr) for line in text.split("\n")), sep="\n", file=sys.stderr)


def _labelled(line: str, stream: TextIO | None = None) -> str:
    return _LABEL.sub(lambda found: found[1] + styled(found[2] + ":", _LABELS[found[2]], stream), line)


def print_line(line: str, indent: str = _INDENT) -> None:
    """Print one line of prose. Where it wraps, the rest hangs below it."""
    text = plain(line).lstrip(" ")
    indent += " " * (len(line) - len(line.lstrip(" ")))
    width = columns()
    # A command stays on one line, so that it can be copied.
    is_whole = width is None or text.startswith(("lower-model ", "$ "))
    first, *rest = [text] if is_whole else layout.wrap(text, max((width or 0) - len(indent), 10), _INDENT)
    print((indent + _labelled(first)).rstrip(), *(indent + it for it in rest), sep="\n")


def arrow(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"


def cell_text(cell: object) -> str:
    return f"{cell:,}" if type(cell) is int else plain(cell)


def numeric_columns(rows: Sequence[Sequence[object]]) -> list[bool]:
    """Which columns hold numbers, sizes or times, and so are aligned to the right."""
    filled = ([text for text in map(cell_text, column) if text not in ("", "-")] for column in zip(*rows, strict=True))
    return [bool(texts) and all(map(_NUMBER.fullmatch, texts)) for texts in filled]


def _shortened(rows: list[list[str]]) -> list[list[str]]:
    """Say more briefly how many blocks a row stands for: once, in the header, if that is the same for all."""
    counted = [found for first, *_ in rows if (found := _SAME_IN.search(first))]
    if len({it[1] for it in counted}) == 1 and all("*" in it.string for it in counted):
        (title, *others), *body = ([_SAME_IN.sub("", first), *rest] for first, *rest in rows)
        return [[f"{title} (* is each of {counted[0][1]})", *others], *body]
    return [[_SAME_IN.sub(r" (\1)", first), *rest] for first, *rest in rows]


def print_table(table: Table) -> None:
    if not table.rows:
        return
    if table.title:
        print_line(table.title)
    indent = _INDENT * (2 if table.title else 1)
    # To say that one row is hidden takes as much room as the row.
    shown = table.rows if table.limit is None or len(table.rows) <= table.limit + 1 else table.rows[: table.limit]
    rows = [list(map(cell_text, row)) for row in (table.columns, *shown)]
    width = (width := columns()) and width - len(indent)
    if width and layout.natural_width(rows) > width:
        rows = _shortened(rows)
    right, lines = numeric_columns(shown), list[str]()
    for group in layout.column_groups(rows, right, width):
        part = [[row[it] for it in group] for row in rows if not lines or any(row[it] for it in group[1:])]
        header, *body = layout.table_lines(part or [[""] * len(group)], [right[it] for it in group], width)
        lines += [""] * bool(lines) + [styled(line, "dim") for line in header if line]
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
        for count, table in enumerate(it for it in section.tables if it.rows):
            if count or section.lines:
                print()
            print_table(table)
