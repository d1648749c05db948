"""Find passes by name. A built-in pass is the module of that name here, and is imported when asked for."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path

from lowering.errors import BadInput, suggestion
from lowering.passes import options
from lowering.passes.base import Pass

_NOT_PASSES = ("base", "options", "registry")


def names() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return sorted(module.name for module in modules if module.name not in _NOT_PASSES)


def find(name: str) -> type[Pass]:
    if (key := name.strip().lower()) not in names():
        raise BadInput(
            f"there is no pass {name!r}", hint=suggestion(name, names()) or "`lower-model passes` lists them"
        )
    members = vars(importlib.import_module(f"lowering.passes.{key}")).values()
    return next(it for it in members if isinstance(it, type) and issubclass(it, Pass) and vars(it).get("name") == key)


def parse(text: str) -> Pass:
    """Read `name` or `name:key=value,key=value`."""
    name, _, rest = text.partition(":")
    kind, given = find(name), {}
    for entry in filter(None, rest.split(",")):
        key, equals, value = entry.partition("=")
        if not equals:
            raise BadInput(f"{kind.name}: {entry!r} is not of the form key=value", hint="a list joins with +")
        if key.strip() in given:
            raise BadInput(f"{kind.name}: {key} is given twice", hint="a list joins with +")
        given[key.strip()] = value
    return options.build(kind, given)
