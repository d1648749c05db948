"""Read and spell a pass's options, from the types of its fields."""

from __future__ import annotations

import contextlib
import dataclasses
import keyword
import math
import os
import re
import types
import typing
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, NewType

from lowering.errors import BadInput, suggestion
from lowering.passes.base import Pass

Size = NewType("Size", int)  # a count of bytes, which may be given with a unit

REQUIRED = dataclasses.MISSING
_BOOLS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SCALARS = {bool: "true | false", int: "N", float: "NUMBER", Path: "FILE", str: "TEXT", Size: "SIZE"}
_SIZE_HINT = "write bytes, as in 65536, 500kB or 2MiB"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?(?:e\+?\d{1,2})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str

    @property
    def field(self) -> str:
        """An option that is named by a Python keyword, such as `from`, is a field with an underscore after it."""
        return f"{self.name}_" if keyword.iskeyword(self.name) else self.name

    @property
    def takes(self) -> str:
        return _describe(self.type)

    @property
    def choices(self) -> list[str]:
        """The fixed words among the values that it takes."""
        words = (("true", "false") if member is bool else _words(member) for member in _alternatives(self.type))
        return [word for group in words for word in group]

    def read(self, raw: Any, folder: Path = Path()) -> Any:
        """The value of text, or of what a recipe holds. A path is relative to `folder`."""
        try:
            return _convert(raw, self.type, folder)
        except ValueError as error:
            hint = _SIZE_HINT if self.type is Size else suggestion(str(raw), self.choices)
            raise BadInput(f"{self.name} takes {self.takes}, not {raw!r}", hint=hint) from error


class BadOption(BadInput):
    """Carries the key as it was given, so that a recipe can name its line."""

    key = ""


@cache
def options_of(pass_class: type[Pass]) -> dict[str, Option]:
    hints = typing.get_type_hints(pass_class)
    found = {}
    for field in dataclasses.fields(pass_class):
        name = field.name[:-1] if field.name.endswith("_") and keyword.iskeyword(field.name[:-1]) else field.name
        if field.init:
            found[name] = Option(name, hints[field.name], field.default, field.metadata.get("help", ""))
    return found


def _alternatives(hint: Any) -> list[Any]:
    """Fixed words come first: in `Path | Literal["auto"]`, "auto" is not a file."""
    members = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else [hint]
    return sorted((member for member in members if member is not type(None)), key=lambda member: not _words(member))


def _words(hint: Any) -> dict[str, Any]:
    return {str(word): word for word in typing.get_args(hint)} if typing.get_origin(hint) is Literal else {}


def _pair_of(hint: Any) -> tuple[Any, ...]:
    """The two members of a pair such as `auto+FILE`."""
    members = typing.get_args(hint) if typing.get_origin(hint) is tuple else ()
    return members if len(members) == 2 and _words(members[0]) and members[1] is Path else ()


def _item_of(hint: Any) -> Any:
    return typing.get_args(hint)[0] if typing.get_origin(hint) in (tuple, list) and typing.get_args(hint) else None


def can_read(hint: Any) -> bool:
    members = _alternatives(hint)
    return bool(members) and all(
        _words(member) or member in _SCALARS or (_item_of(member) and can_read(_item_of(member))) for member in members
    )


def _describe(hint: Any) -> str:
    return " | ".join(
        "+".join(map(_describe, _pair_of(member)))
        if _pair_of(member)
        else f"{_describe(_item_of(member))}+..."
        if _item_of(member)
        else " | ".join(_words(member)) or _SCALARS.get(member, "TEXT")
        for member in _alternatives(hint)
    )


def normal(word: str) -> str:
    """Keys and fixed words mean the same in any letter case, with dashes or with underscores."""
    return word.strip().lower().replace("-", "_")


def build(pass_class: type[Pass], given: Mapping[str, Any], folder: Path = Path()) -> Pass:
    """Make a pass from options given as text, or as a recipe's values."""
    known, values = {normal(name): option for name, option in options_of(pass_class).items()}, {}
    known |= {option.field: option for option in known.values() if option.field in given}
    for key, raw in given.items():
        try:
            if not (option := known.get(normal(key))):
                others = f"its options are {', '.join(known)}" if known else "it takes none"
                raise BadInput(f"there is no option {key!r}", hint=suggestion(key, known) or others)
            if option.field in values:
                raise BadInput(f"{option.name} is given twice")
            values[option.field] = option.read(raw, folder)
        except BadInput as error:
            fault = BadOption(f"{pass_class.name}: {error.message}", hint=error.hint)
            fault.key = key
            raise fault from error
    for option in known.values():
        if option.default is REQUIRED and option.field not in values:
            raise BadInput(f"{pass_class.name} needs {option.name}={option.takes}")
    return pass_class(**values)


def _convert(raw: Any, hint: Any, folder: Path) -> Any:
    *others, last = _alternatives(hint)
    for other in others:
        with contextlib.suppress(ValueError):
            return _convert(raw, other, folder)
    if pair := _pair_of(last):
        parts = raw if isinstance(raw, list) else str(raw).split("+", 1)
        return tuple(_convert(part, member, folder) for part, member in zip(parts, pair, strict=True))
    if item := _item_of(last):
        items = raw if isinstance(raw, list) else str(raw).split("+") if isinstance(raw, str) else [raw]
        return typing.get_origin(last)(_convert(entry, item, folder) for entry in items)
    if isinstance(raw, list) and last is str:
        return "+".join(_convert(entry, str, folder) for entry in raw)
    if not isinstance(raw, str | int | float) or not (text := text_of(raw).strip()):
        raise ValueError(raw)
    if words := _BOOLS if last is bool else {normal(word): meaning for word, meaning in _words(last).items()}:
        if (word := normal(text).removeprefix("torch.")) not in words:
            raise ValueError(raw)
        return words[word]
    if last in (int, Size) and isinstance(raw, float) and raw.is_integer():
        return int(raw)
    if last is Size:
        return read_size(text)
    if last is Path:
        return _read_path(text, folder)
    if isinstance(value := last(text), float) and not math.isfinite(value):
        raise ValueError(raw)
    return value


def read_size(text: str) -> int:
    """The whole bytes in text such as 65536, 1.5MB or 2GiB. Raises `ValueError`."""
    if not (match := _SIZE.fullmatch(text.strip().replace("_", ""))):
        return int(text)
    power = " kmgt".index((match[2] or " ").lower())
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def _read_path(text: str, folder: Path) -> Path:
    """A shell does not expand the `~` of `plan=~/plan.toml`, and a recipe may have been written on Windows."""
    if "\0" in text:
        raise ValueError(text)
    path, slashed = (folder / os.path.expanduser(form) for form in (text, text.replace("\\", "/")))
    return slashed if not os.path.exists(path) and os.path.exists(slashed) else path


def text_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "+".join(map(text_of, value))
    return value.name if isinstance(value, Path) else str(value).lower() if isinstance(value, bool) else str(value)


def spell(step: Pass) -> str:
    """The pass as typed after -p, with defaults left out and files named without their folders."""
    values = ((name, getattr(step, option.field), option.default) for name, option in options_of(type(step)).items())
    chosen = ",".join(f"{name}={text_of(value)}" for name, value, default in values if value != default)
    return f"{step.name}:{chosen}" if chosen else step.name


def files_of(step: Pass) -> list[Path]:
    """The files that a pass reads."""
    values = (getattr(step, option.field) for option in options_of(type(step)).values())
    items = (item for value in values for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in items if isinstance(item, Path)]
