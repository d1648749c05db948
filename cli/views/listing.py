"""Fit a line of graph text to a width."""

from __future__ import annotations

from . import layout

HANG = "    "


def hanging(line: str, width: int | None) -> list[tuple[str, str]]:
    """The line in pieces, each with its indentation. It breaks best after the =."""
    body = line.lstrip(" ")
    indent = line[: len(line) - len(body)]
    if width is None or layout.width_of(line) <= width:
        return [(indent, body)]
    room = max(width - len(indent + HANG), 20)
    results, equals, call = body.partition(" = ")
    if equals and layout.width_of(f"{indent}{results} =") <= width and layout.width_of(call) <= room:
        first, rest = f"{results} =", [call]
    else:
        first, *rest = layout.wrap(body, room)
    return [(indent, first), *((indent + HANG, piece) for piece in rest)]
