"""Read and spell a pass's options, from the types of its fields."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lowering.errors import BadInput, suggestion
from lowering.passes.base import Pass

_BOOLS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str

    @property
    def takes(self) -> str:
        return _describe(self.type)


def options_of(kind: type[Pass]) -> dict[str, Option]:
    hints = typing.get_type_hints(kind)
    return {
        field.name: Option(field.name, _required(hints[field.name]), field.default, field.metadata.get("help", ""))
        for field in dataclasses.fields(kind)
    }


def _required(hint: Any) -> Any:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return next(member for member in typing.get_args(hint) if member is not type(None))
    return hint


def _describe(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return " | ".join(typing.get_args(hint))
    if typing.get_origin(hint) is tuple:
        return f"{_describe(typing.get_args(hint)[0])}+..."
    return {bool: "true | false", int: "N", float: "NUMBER", Path: "FILE"}.get(hint, "TEXT")


def build(kind: type[Pass], given: Mapping[str, Any]) -> Pass:
    """Make a pass from options given as text, or as a recipe's values."""
    known, values = options_of(kind), {}
    for key, raw in given.items():
        name = key.lower().replace("-", "_")
        if name not in known:
            others = f"its options are {', '.join(known)}" if known else "it takes none"
            raise BadInput(f"{kind.name} has no option {key!r}", hint=suggestion(key, known) or others)
        try:
            values[name] = _convert(raw, known[name].type)
        except (ValueError, KeyError) as error:
            hint = suggestion(str(raw), known[name].takes.split(" | "))
            raise BadInput(f"{kind.name}: {name} takes {known[name].takes}, not {raw!r}", hint=hint) from error
    return kind(**values)


def _convert(raw: Any, hint: Any) -> Any:
    if typing.get_origin(hint) is tuple:
        items = raw if isinstance(raw, list | tuple) else str(raw).split("+")
        return tuple(_convert(item, typing.get_args(hint)[0]) for item in items)
    text = str(raw).strip()
    if not text or isinstance(raw, list | tuple | dict):
        raise ValueError(raw)
    if typing.get_origin(hint) is Literal:
        return {choice.lower(): choice for choice in typing.get_args(hint)}[text.lower()]
    return _BOOLS[text.lower()] if hint is bool else hint(text)


def text_of(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(text_of, value))
    return value.name if isinstance(value, Path) else str(value).lower() if isinstance(value, bool) else str(value)


def spell(step: Pass) -> str:
    """The pass as typed after -p, with defaults left out and files named without their folders."""
    values = ((name, getattr(step, name), option.default) for name, option in options_of(type(step)).items())
    chosen = ",".join(f"{name}={text_of(value)}" for name, value, default in values if value != default)
    return f"{step.name}:{chosen}" if chosen else step.name
