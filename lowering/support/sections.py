"""What a report or `inspect` shows, as plain text and data. Only `cli` decides how it looks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int]]  # a column of ints is aligned to the right
    limit: int | None = 20  # how many rows a terminal shows


class Section(NamedTuple):
    """`lines` and `tables` are for people. `data` is for JSON output, and so is a promise."""

    title: str
    lines: Sequence[str] = ()
    tables: Sequence[Table] = ()
    data: Mapping[str, Any] = {}
    verbatim: Sequence[str] = ()  # lines to be copied, which are never wrapped


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.0f} B" if unit == "B" else f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
