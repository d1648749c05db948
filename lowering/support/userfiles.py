"""Read recipes, plans and configs, and find the line of a key in them."""

from __future__ import annotations

import io
import json
import os
import re
from typing import Any

from lowering.errors import BadInput

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
_TOML_PLACE = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
# tomllib needs memory for the square of a key's parts, so they are counted first, outside comments and strings.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?)"""
_NEXT_PART = rf"(?:[ \t]*+\.[ \t]*+{_KEY_PART})"
_LONG_STRINGS = (r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}', r"'{3}(?:[^']|'(?!''))*+'{0,5}")
_TOML_TOKEN = "|".join(["#.*", *_LONG_STRINGS, rf"{_KEY_PART}{_NEXT_PART}{{0,{MAX_DEPTH - 1}}}(?P<over>{_NEXT_PART})?"])
_TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels of tables, lists and dotted keys"


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, with no byte order mark and with "\\n" at the end of each line."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = "is a folder" if isinstance(error, IsADirectoryError) else getattr(error, "strerror", error)
        raise BadInput(f"{path}: {cause}") from error
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: is over {MAX_BYTES >> 20} MiB, too long for a recipe, plan or config")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise BadInput(
            f"{path}:{line}: is not valid {error.encoding.upper()}", hint="save the file as UTF-8"
        ) from error


def read_table(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A TOML or JSON file. One that is named `.json`, or starts with a brace, is JSON."""
    text = read_text(path)
    is_json = os.fspath(path).lower().endswith(".json") or text.lstrip().startswith("{")
    try:
        table = _parse_json(path, text) if is_json else _parse_toml(path, text)
    except RecursionError as error:
        raise BadInput(f"{path}: {_TOO_DEEP}") from error
    except ValueError as error:  # a number of thousands of digits
        raise BadInput(f"{path}: {error}") from error
    if not isinstance(table, dict):
        raise BadInput(f"{path}:1: expected a JSON object, {{...}}, at the top")
    _check_depth(path, table)
    return table


def _check_depth(path: str | os.PathLike[str], table: dict[str, Any]) -> None:
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        members = (member for outer in level for member in (outer.values() if isinstance(outer, dict) else outer))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise BadInput(f"{path}: {_TOO_DEEP}")


def locate(path: str | os.PathLike[str], *words: str) -> str:
    """Return "FILE:LINE" for a message: the line of the last word, with each word sought after the one before."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", read_text(path)) if os.path.isfile(path) else ""
    position = 0
    for word in words:
        if not (found := re.compile(rf"(?<![\w.-]){re.escape(word)}(?![\w-])").search(text, position)):
            return os.fspath(path)
        position = found.end()
    line = text.count("\n", 0, position) + 1
    return f"{path}:{line}"


def _parse_json(path: str | os.PathLike[str], text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table and table[key] != value:
                raise BadInput(f"{locate(path, key, key)}: {key!r} is given twice, with different values")
            table[key] = value
        return table

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _syntax_error(path, error.lineno, "JSON", cause) from error


def _parse_toml(path: str | os.PathLike[str], text: str) -> Any:
    import tomllib

    if deep := next((token for token in re.finditer(_TOML_TOKEN, text) if token["over"]), None):
        line = text.count("\n", 0, deep.start()) + 1
        raise BadInput(f"{path}:{line}: {_TOO_DEEP}")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = _TOML_PLACE.fullmatch(str(error))
        line = int(place[2]) if place and place[2] else text.rstrip().count("\n") + 1
        raise _syntax_error(path, line, "TOML", place[1] if place else str(error)) from error


def _syntax_error(path: str | os.PathLike[str], line: int, language: str, cause: str) -> BadInput:
    return BadInput(f"{path}:{line}: not valid {language}: {cause[:1].lower()}{cause[1:]}")
