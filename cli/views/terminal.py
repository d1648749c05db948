"""Print text and JSON. A terminal gets colour and wrapped lines; a pipe gets plain, whole lines."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from typing import Any, TextIO

from . import layout

INDENT = "  "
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


def plain(text: object) -> str:
    """Spell out control characters, so that no name from a file can move the cursor or change colours."""
    text = str(text)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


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
        return json.dumps(_replace_non_finite(document), indent=2)


def _replace_non_finite(item: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(item, dict):
        return {key: _replace_non_finite(entry) for key, entry in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_replace_non_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def print_json(document: Any) -> None:
    print(json_text(document))


def print_error(message: str, traceback: str = "") -> None:
    _print_diagnostic(f"{traceback}error: {message}")


def print_warning(message: str) -> None:
    _print_diagnostic(f"warning: {message}")


def _print_diagnostic(text: str) -> None:
    try:
        print(*(_style_label(plain(line), sys.stderr) for line in text.split("\n")), sep="\n", file=sys.stderr)
    except BrokenPipeError:
        raise
    except OSError:
        pass  # a log on a full disk must not change the exit status


def _style_label(line: str, stream: TextIO | None = None) -> str:
    return _LABEL.sub(lambda found: found[1] + styled(found[2] + ":", _LABELS[found[2]], stream), line)


def print_line(line: str, indent: str = INDENT) -> None:
    """Print one line of prose. Where it wraps, the rest hangs below it."""
    text = plain(line).lstrip(" ")
    indent += " " * (len(line) - len(line.lstrip(" ")))
    width = columns()
    # A command stays on one line, so that it can be copied.
    is_whole = width is None or text.startswith(("lower-model ", "$ "))
    first, *rest = [text] if is_whole else layout.wrap(text, max((width or 0) - len(indent), 10), INDENT)
    print((indent + _style_label(first)).rstrip(), *(indent + other for other in rest), sep="\n")


def arrow(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"
