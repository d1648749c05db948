"""Find passes by name. A built-in pass is the module of that name here, and is imported when asked for."""

from __future__ import annotations

import importlib
import os
import re
from functools import cache
from typing import TYPE_CHECKING, Any

from lowering.errors import BadInput, suggestion
from lowering.passes import options
from lowering.passes.base import Pass

if TYPE_CHECKING:
    from lowering.ir.program import Program

_NOT_PASSES = ("base", "options", "registry", "custom")


@cache
def _built_in() -> tuple[str, ...]:
    folder = os.path.dirname(__file__)
    found = (
        name.removesuffix(".py")
        for name in os.listdir(folder)
        if name.endswith(".py") or os.path.exists(os.path.join(folder, name, "__init__.py"))
    )
    return tuple(sorted(it for it in found if it.isidentifier() and it[0] != "_" and it not in _NOT_PASSES))


def names() -> list[str]:
    """The built-in passes. To name them or to find one loads no plug-in."""
    return list(_built_in())


def find(name: str) -> type[Pass]:
    if (key := name.strip().lower()) in names():
        members = vars(importlib.import_module(f"lowering.passes.{key}")).values()
        kinds = (it for it in members if isinstance(it, type) and issubclass(it, Pass))
        return next(kind for kind in kinds if vars(kind).get("name") == key)
    from lowering.passes import custom

    if kind := custom.find(name.strip()):
        return kind
    raise BadInput(f"there is no pass {name!r}", hint=_advice(key, [*names(), *custom.names()]))


def recorded_in(*programs: Program) -> list[type[Pass]]:
    """The built-in passes under whose names any of the programs is annotated."""
    return [find(name) for name in names() if any(name in program.annotations for program in programs)]


def abridge(key: str, annotation: Any) -> str | None:
    """None if no pass has short words for the annotation, or if it is malformed."""
    try:
        text = find(key).abridge(annotation) if key in _built_in() else None
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return text if text and text.isprintable() else None


def _advice(name: str, known: list[str]) -> str:
    first, *rest = re.split(r"[,+=; ]+", name)
    if first in known and rest:
        if all(word in known for word in rest):
            return "give each pass its own -p: " + " ".join(f"-p {word}" for word in (first, *rest))
        return f"options follow a colon: {first}:key=value,key=value"
    if name.endswith((".toml", ".json")):
        return "a file of passes is given with --recipe"
    if "." in name:
        return "--import MODULE makes its functions passes, as -p MODULE.FUNCTION"
    return suggestion(name, known) or "`lower-model passes` lists them"


def split(text: str) -> tuple[type[Pass], dict[str, str]]:
    """Read `name` or `name:key=value,key=value`. A key that takes true or false may stand alone, for true."""
    name, _, rest = text.partition(":")
    kind, given = find(name), dict[str, str]()
    for entry in filter(str.strip, rest.split(",")):
        key, equals, value = entry.partition("=")
        if not equals:
            known = options.options_of(kind)
            option, value = known.get(options.normal(key)), "true"
            if option is None or value not in option.choices:
                meant = [f"{it.name}={key}" for it in known.values() if key in it.choices]
                hint = f"write {option.name}={option.takes}" if option else suggestion(key, [*meant, *known])
                lacking = (
                    "a list joins with +, as in key=a+b"
                    if given
                    else f"`lower-model passes {kind.name}` lists the options"
                )
                hint = f"did you mean {meant[0]}?" if meant else hint or lacking
                raise BadInput(f"{kind.name}: {entry!r} is not of the form key=value", hint=hint)
        if key.strip() in given:
            raise BadInput(f"{kind.name}: {key} is given twice", hint="a list joins with +, as in key=a+b")
        given[key.strip()] = value
    return kind, given


def parse(text: str) -> Pass:
    return options.build(*split(text))
