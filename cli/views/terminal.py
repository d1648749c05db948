"""Print text, tables and JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from lowering.sections import Section, Table

if TYPE_CHECKING:
    from rich.console import Console

_PIPE_WIDTH = 200


def plain(text: object) -> str:
    """Spell out control characters, so that no name from a file can move the cursor or change colours."""
    text = str(text)
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


@cache
def console() -> Console:
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, highlight=False, emoji=False, width=width)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_error(message: str) -> None:
    print("error: " + "\n".join(map(plain, message.split("\n"))), file=sys.stderr)


def print_table(table: Table) -> None:
    from rich.padding import Padding
    from rich.table import Table as Grid

    if not table.rows:
        return
    if table.title:
        console().print("  " + plain(table.title), style="italic")
    grid = Grid(box=None, pad_edge=False, header_style="dim")
    for column, first in zip(table.columns, table.rows[0], strict=True):
        grid.add_column(plain(column), justify="right" if isinstance(first, int) else "left", overflow="fold")
    shown = table.rows[: table.limit]
    for row in shown:
        grid.add_row(*(f"{cell:,}" if isinstance(cell, int) else plain(cell) for cell in row))
    console().print(Padding(grid, (0, 0, 0, 2), expand=False))
    if hidden := len(table.rows) - len(shown):
        console().print(f"  ... and {hidden:,} more (--json has all)", style="dim")


def print_sections(sections: Iterable[Section]) -> None:
    for position, section in enumerate(sections):
        if position:
            console().print()
        console().print(plain(section.title), style="bold")
        for line in section.lines:
            console().print("  " + plain(line), soft_wrap=True)
        for table in section.tables:
            print_table(table)
