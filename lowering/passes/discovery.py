"""Find the built-in passes. A module or package of this folder is one if it defines a `Pass` with its own name."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

import lowering.passes
from lowering.passes.base import Pass
from lowering.passes.options import normal


@cache
def module_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(lowering.passes.__path__))


def find_built_in(name: str) -> type[Pass] | None:
    """Imports only the module of that name."""
    if (key := normal(name)) not in module_names():
        return None
    members = vars(importlib.import_module(f"lowering.passes.{key}")).values()
    classes = (member for member in members if isinstance(member, type) and issubclass(member, Pass))
    return next((pass_class for pass_class in classes if vars(pass_class).get("name") == key), None)
