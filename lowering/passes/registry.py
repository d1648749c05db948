"""Find a pass by its name, be it built in or a plug-in, and read its spelling."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from lowering.errors import BadInput, suggestion
from lowering.passes import custom, options
from lowering.passes.base import Pass
from lowering.passes.discovery import find_built_in, module_names

if TYPE_CHECKING:
    from lowering.ir.program import Program

_JOIN_HINT = "a list joins with +, as in key=a+b"


def names() -> list[str]:
    """The built-in passes. To name them or to find one loads no plug-in."""
    return list(filter(find_built_in, module_names()))


def find(name: str) -> type[Pass]:
    if pass_class := find_built_in(name) or custom.find(name.strip()):
        return pass_class
    raise BadInput(f"there is no pass {name!r}", hint=_advise(name.strip().lower(), [*names(), *custom.names()]))


def recorded_in(*programs: Program) -> list[type[Pass]]:
    """The built-in passes under whose names any of the programs is annotated."""
    keys = (name for name in module_names() if any(name in program.annotations for program in programs))
    return list(filter(None, map(find_built_in, keys)))


def abridge(key: str, annotation: Any) -> str | None:
    """None if no pass has short words for the annotation, or if it is malformed."""
    try:
        text = owner.abridge(annotation) if (owner := find_built_in(key)) and owner.name == key else None
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return text if text and text.isprintable() else None


def _advise(name: str, known: list[str]) -> str:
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
    pass_class, given = find(name), dict[str, str]()
    for entry in filter(str.strip, rest.split(",")):
        key, equals, value = entry.partition("=")
        if not equals:
            _check_flag(pass_class, entry, follows_another=bool(given))
            value = "true"
        if key.strip() in given:
            raise BadInput(f"{pass_class.name}: {key} is given twice", hint=_JOIN_HINT)
        given[key.strip()] = value
    return pass_class, given


def _check_flag(pass_class: type[Pass], key: str, *, follows_another: bool) -> None:
    known = options.options_of(pass_class)
    if (named := known.get(options.normal(key))) and "true" in named.choices:
        return
    if meant := [option.name for option in known.values() if key in option.choices]:
        hint = f"did you mean {meant[0]}={key}?"
    elif named:
        hint = f"write {named.name}={named.takes}"
    else:
        hint = suggestion(key, known) or (
            _JOIN_HINT if follows_another else f"`lower-model passes {pass_class.name}` lists the options"
        )
    raise BadInput(f"{pass_class.name}: {key!r} is not of the form key=value", hint=hint)


def parse(text: str) -> Pass:
    return options.build(*split(text))
