"""Fit text and tables to a width. Rich would do it, but importing it takes as long as a small `inspect`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

GAP = "  "
_NARROWEST = 12
# A line breaks after a space; within a word that is too long, after a dot, comma or the like.
_WORDS = re.compile(r"(?:\[[^\[\]]{0,40}\]|\([^()]{0,14}\)|[^ ])+ *| +")
_PIECES = re.compile(r"[^ .,/+_]*[ .,/+_]* *")


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrap(text: str, width: int, hang: str = "") -> list[str]:
    """Each line after the first starts with `hang`."""
    if width_of(text) <= width:
        return [text]
    lines = [""]
    for piece in _split_at_breaks(text, width - len(hang)):
        if lines[-1].strip() and width_of((lines[-1] + piece).rstrip()) > width:
            lines.append(hang)
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def _split_at_breaks(text: str, width: int) -> Iterator[str]:
    for word in _WORDS.findall(text):
        for piece in [word] if width_of(word.rstrip()) <= width else _PIECES.findall(word):
            yield from [piece] if width_of(piece.rstrip()) <= width else piece


def _measure_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(width_of, column)) for column in zip(*rows, strict=True)]


def natural_width(rows: Sequence[Sequence[str]]) -> int:
    return sum(_measure_columns(rows)) + len(GAP) * (len(rows[0]) - 1)


def table_lines(rows: Sequence[Sequence[str]], right: Sequence[bool], width: int | None) -> list[list[str]]:
    """The lines of each row. The widest columns of text wrap until the table fits."""
    widths = _measure_columns(rows)
    if width is not None and natural_width(rows) > width:
        widths = _squeeze_columns(widths, _find_least_widths(rows, right, width), width - len(GAP) * (len(widths) - 1))

    def padded(text: str, column: int) -> str:
        space = " " * (widths[column] - width_of(text))
        return space + text if right[column] else text + space

    def lines(row: Sequence[str]) -> list[str]:
        cells = (wrap(text, widths[column], "" if column else GAP) for column, text in enumerate(row))
        return [GAP.join(map(padded, line, range(len(row)))).rstrip() for line in zip_longest(*cells, fillvalue="")]

    return [lines(row) for row in rows]


def _find_least_widths(rows: Sequence[Sequence[str]], right: Sequence[bool], width: int) -> list[int]:
    """The least width at which each column still reads well: no word is cut, and no entry of a tree wraps."""

    def needed(text: str) -> int:
        if text.startswith(" ") or width_of(text) <= _NARROWEST:
            return width_of(text)
        return max(_NARROWEST, *(width_of(piece.rstrip()) for piece in _PIECES.findall(text)))

    columns = zip(zip(*rows, strict=True), right, strict=True)
    widest = width // 2 - len(GAP)
    return [min(max(map(width_of if is_number else needed, cells)), widest) for cells, is_number in columns]


def column_groups(rows: Sequence[Sequence[str]], right: Sequence[bool], width: int | None) -> list[list[int]]:
    """A table that cannot be made to fit is shown as several, each of which repeats the first column."""
    if width is None or natural_width(rows) <= width:
        return [list(range(len(right)))]
    floors, groups = _find_least_widths(rows, right, width), [[0]]
    for column in range(1, len(floors)):
        if sum(floors[member] + len(GAP) for member in groups[-1]) + floors[column] > width:
            groups.append([0])
        groups[-1].append(column)
    return groups


def _squeeze_columns(widths: list[int], floors: list[int], room: int) -> list[int]:
    def capped(cap: int) -> list[int]:
        return [max(floor, min(width, cap)) for width, floor in zip(widths, floors, strict=True)]

    return capped(next((cap for cap in range(room, 0, -1) if sum(capped(cap)) <= room), 0))
