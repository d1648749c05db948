"""Find a target: a built-in one by its name, or a user's TOML file. docs/targets.md has the format."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from lowering.errors import BadInput, suggestion
from lowering.ir.types import DType
from lowering.targets.target import FORM_LISTS, Ban, Limits, Preferences, Target

VERSION = 1
BUILT_IN = ("onnx", "executorch", "litert", "openvino", "coreml")
DATA = Path(__file__).with_name("data")
# The fields of a target that a file gives as they are, with their types.
SETTINGS = {field.name: type(field.default) for field in fields(Target) if type(field.default) in (str, bool)}


def find(name: str | Path, folder: Path = Path()) -> Target:
    """A file's path is relative to `folder`."""
    found = locate(name, folder)
    return read(found) if isinstance(found, Path) else _read_built_in(found)


def locate(name: str | Path, folder: Path) -> str | Path:
    """The name of a built-in target, or the path of a file."""
    if str(name) in BUILT_IN:
        return str(name)
    path = folder / name
    if path.suffix.lower() == ".toml":
        return path
    files = [file.name for file in path.parent.glob("*.toml")] if os.path.isdir(path.parent) else []
    hint = suggestion(path.name, [*BUILT_IN, *files]) or f"the targets are {', '.join(BUILT_IN)}, or a .toml file"
    raise BadInput(f"there is no target {str(name)!r}", hint=hint)


def read(path: Path) -> Target:
    """A user's file, with all checks, on top of those that it extends."""
    from lowering.targets.userfile import TargetFile

    files, base = [TargetFile(path)], Target()
    while (parent := files[-1].find_base([file.path for file in files])) is not None:
        if not isinstance(parent, Path):
            base = _read_built_in(parent)
            break
        files.append(TargetFile(parent))
    for file in reversed(files):
        base = file.apply_to(base)
    return base


@cache
def _read_built_in(name: str) -> Target:
    """A test gives these files the checks that a user's file gets."""
    head, _, body = (DATA / f"{name}.toml").read_text(encoding="utf-8").partition("\n[ops]\n")
    table = tomllib.loads(head)
    speeds, faults = _read_tables("speed.toml")[name], _read_tables("faults.toml")[name]
    settings = {key: setting for key, setting in (table | faults).items() if key in SETTINGS}
    table["dtypes"] = [dtype for dtype in table["dtypes"] if dtype not in faults.get("without", ())]
    preferences = Preferences(**speeds | {key: _read_calls(speeds.get(key, ())) for key in FORM_LISTS})
    target = Target(name, backend=name, ops=_LazyOps(body), limits=_read_limits(table), preferences=preferences)
    return replace(target, bans=_read_calls(faults["bans"]), **settings)


@cache
def _read_tables(file: str) -> dict[str, Any]:
    return tomllib.loads((DATA / file).read_text(encoding="utf-8"))


def _read_calls(texts: Iterable[str]) -> tuple[Ban, ...]:
    return tuple(Ban(op, frozenset(facts)) for op, *facts in map(str.split, texts))


def for_pass(name: str | Path | None, bans: Iterable[str]) -> Target:
    """The target that a pass's options give. Without a name, it takes everything."""
    from lowering.targets import spelling

    return replace(find(name) if name else Target(), learnt=tuple(map(spelling.read_ban, bans)))


class _LazyOps(Mapping[str, Limits]):
    """A built-in table has one line for each op. A program asks for few of them, so only those are parsed."""

    def __init__(self, text: str) -> None:
        self._entries = dict(re.findall(r'(?m)^"(.+?)" = (.*)', text))

    def __getitem__(self, op: str) -> Limits:
        return _parse_entry(self._entries[op])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@cache
def _parse_entry(text: str) -> Limits:
    return _read_limits(tomllib.loads(f"entry = {text}")["entry"])


def _read_limits(entry: Mapping[str, Any]) -> Limits:
    dtypes = frozenset(DType[name] for name in entry["dtypes"]) if "dtypes" in entry else None
    return Limits(dtypes, entry.get("max_rank"), tuple(frozenset(form.split()) for form in entry.get("refuses", ())))


def narrowed(target: Target, without: Iterable[str], max_rank: int | None) -> Target:
    """The target less some dtypes and ops, and with fewer axes."""
    from lowering.targets import spelling, userfile

    if max_rank is not None:
        ranks = (userfile.read_rank(max_rank), target.limits.max_rank)
        target = replace(
            target, limits=replace(target.limits, max_rank=min(rank for rank in ranks if rank is not None))
        )
    return userfile.remove(target, list(map(spelling.read_op_or_dtype, without)))
