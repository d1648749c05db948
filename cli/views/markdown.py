"""Sections as Markdown, for a pull request. No name from a model or a path becomes markup, a link or a mention."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from lowering.support.sections import Section, Table

from .sections import cell_text, numeric_columns
from .terminal import plain

if TYPE_CHECKING:
    from lowering.tools.diff.results import Hunk

_ROWS, _DIFF_LINES = 100, 300  # a comment on a pull request has a limit on its length
_OPEN_ROWS = 12
# Words that Markdown, or a host of pull requests, would take for more than text.
_ACTIVE = re.compile(r"[\\`*_\[\]<>&~$@#!|]|://|www\.|:\w+:")
_DOTTED_NAME = re.compile(r"\w\.[A-Za-z]")
_STARTS_A_BLOCK = re.compile(r"^(\d+)([.)])(?= |$)|^()([-+=])")


def _choose_fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _quote_as_code(text: str) -> str:
    fence = _choose_fence(text, 1)
    space = " " if text[0] == "`" or text[-1] == "`" else ""
    return f"{fence}{space}{text}{space}{fence}"


def inline(text: object) -> str:
    """Each word that could be read as markup is set as code, where nothing is. So are names, to look alike."""
    words = re.findall(r"(?:[^ \[]|\[[^\[\]]{0,80}\]|\[)+", plain(text))
    return " ".join(map(_escape_word, words))


def _escape_word(word: str) -> str:
    return "→" if word == "->" else _quote_as_code(word) if _ACTIVE.search(word) or _DOTTED_NAME.search(word) else word


def _render_table(table: Table) -> Iterator[str]:
    def row(cells: Iterable[object]) -> str:
        return "| " + " | ".join(inline(cell_text(cell)).replace("|", "\\|") for cell in cells) + " |"

    shown = table.rows[:_ROWS]
    is_folded = len(shown) > _OPEN_ROWS
    if table.title:
        yield f"{_escape_line(table.title)}\n"
    if is_folded:
        yield f"<details><summary>{len(table.rows):,} rows</summary>\n"
    yield row(table.columns)
    yield "|" + "".join(" ---: |" if is_number else " --- |" for is_number in numeric_columns(shown))
    yield from map(row, shown)
    if hidden := len(table.rows) - len(shown):
        yield f"\n... and {hidden:,} more"
    yield "\n</details>\n" if is_folded else ""


def _escape_line(text: str) -> str:
    return _STARTS_A_BLOCK.sub(lambda found: f"{found[1] or ''}\\{found[2] or found[4]}", inline(text))


def document(title: str, sections: Iterable[Section]) -> str:
    lines = [f"## {inline(title)}", ""]
    for section in sections:
        lines += [f"### {inline(section.title)}", ""]
        items = [line for line in section.lines if line.strip()]
        if items:
            lines += [("  - " if item.startswith(" ") else "- ") + _escape_line(item) for item in items] + [""]
        if code := "\n".join(map(plain, section.verbatim)):
            lines += [_choose_fence(code, 3), code, _choose_fence(code, 3), ""]
        lines += (line for table in section.tables if table.rows for line in _render_table(table))
    return "\n".join(lines).rstrip() + "\n"


def folded(summary: str, page: str) -> str:
    return f"<details><summary><code>{html.escape(plain(summary))}</code></summary>\n\n{page}\n</details>\n"


def diff(title: str, hunks: Iterable[Hunk]) -> str:
    lines = []
    for hunk in hunks:
        lines.append(f"@@ {hunk.module or '(top level)'} @@ {hunk.source}")
        lines += (f"{line.sign} {line.text}" for line in hunk.lines)
    if len(lines) > _DIFF_LINES:
        lines[_DIFF_LINES:] = [f"  ... and {len(lines) - _DIFF_LINES:,} more lines"]
    body = "\n".join(map(plain, lines))
    return f"### {inline(title)}\n\n{_choose_fence(body, 3)}diff\n{body}\n{_choose_fence(body, 3)}\n"
