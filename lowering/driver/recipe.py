"""A recipe: the passes and checks of a run, in a TOML or JSON file. Its paths are relative to itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowering.driver import requirements
from lowering.errors import BadInput, TooNew, suggestion
from lowering.passes import options, registry
from lowering.passes.base import Pass
from lowering.support import userfiles
from lowering.targets import reading
from lowering.targets.target import Target

VERSION = 1
_SETTINGS = {"target": str, "verify": bool, "inputs": Path, "atol": float, "rtol": float, "require": tuple[str, ...]}
_KEYS = ("version", "passes", *_SETTINGS)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What is to be done to each input, and asked of each output."""

    passes: tuple[Pass, ...] = ()
    target: Target | None = None
    verify: bool = False
    inputs: Path | None = None
    atol: float | None = None
    rtol: float | None = None
    require: tuple[str, ...] = ()


def read(path: Path) -> Recipe:
    table = _drop_nulls(userfiles.read_table(path))
    keys = {options.normal(key): key for key in table}
    if key := keys.get("version"):
        with _locate_errors(path, key):
            _check_version(options.Option("version", int, None, "").read(table[key]))
    found: dict[str, Any] = {}
    for key, raw in table.items():
        name = options.normal(key)
        if name == "passes" and keys[name] == key:
            found[name] = _read_passes(path, key, raw)
        elif name != "version":
            with _locate_errors(path, key):
                if keys[name] != key:
                    raise BadInput(f"{name} is given twice")
                found[name] = _read_setting(name, raw, path.parent)
    if "passes" not in found and "target" not in found:
        hint = 'write passes = ["complex"], or [] for none, or target = "onnx"'
        raise BadInput(f"{path}: the recipe has no passes", hint=hint)
    return Recipe(**found)


@contextlib.contextmanager
def _locate_errors(path: Path, *words: str) -> Iterator[None]:
    """Give an error the line of the last of `words`."""
    try:
        yield
    except BadInput as error:
        place = userfiles.locate(path, *words)
        if isinstance(error, options.BadOption) and (closer := userfiles.locate(path, *words, error.key)) != str(path):
            place = closer
        error.message = f"{place}: {error.message}"
        raise


def _drop_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """JSON's null stands for the default."""
    return {key: raw for key, raw in table.items() if raw is not None}


def _check_version(version: int) -> None:
    if version > VERSION:
        raise TooNew(f"the recipe is of version {version}; this reads version {VERSION}")
    if version < 1:
        raise BadInput(f"there is no version {version}", hint=f"write version = {VERSION}")


def _read_setting(name: str, raw: Any, folder: Path) -> Any:
    if name not in _SETTINGS:
        if name in registry.names():
            hint = f'a pass is a table [[passes]] with name = "{name}"'
        else:
            hint = suggestion(name, _KEYS) or f"the keys are {', '.join(_KEYS)}"
        raise BadInput(f"a recipe has no key {name!r}", hint=hint)
    value = options.Option(name, _SETTINGS[name], None, "").read(raw, folder)
    if isinstance(value, float) and value < 0:
        raise BadInput(f"{name} cannot be negative")
    if name == "target":
        return reading.find(value, folder)
    return requirements.parse(value) if name == "require" else value


def _read_passes(path: Path, key: str, entries: Any) -> tuple[Pass, ...]:
    steps: list[Pass] = []
    seen: list[str] = []
    for entry in entries if isinstance(entries, list) else [entries]:
        given = _drop_nulls(entry) if isinstance(entry, dict) else {"name": entry}
        text = given.pop(next((word for word in given if options.normal(word) == "name"), ""), None)
        if not isinstance(text, str):
            with _locate_errors(path, key, *seen, *list(given)[:1]):
                raise BadInput(f"pass {len(steps) + 1} has no name", hint='write [[passes]], then name = "complex"')
        seen.append(text.partition(":")[0].strip())
        with _locate_errors(path, key, *seen):
            steps.append(_read_pass(text, given, path.parent))
    return tuple(steps)


def _read_pass(text: str, given: dict[str, Any], folder: Path) -> Pass:
    pass_class, inline = registry.split(text)
    if twice := inline.keys() & given.keys():
        raise BadInput(f"{pass_class.name}: {min(twice)} is given twice")
    try:
        return options.build(pass_class, inline | given, folder)
    except options.BadOption as error:
        if (key := options.normal(error.key)) in _KEYS and key not in options.options_of(pass_class):
            error.hint = f"{key} is a key of the recipe: move it above the first [[passes]]"
        raise
