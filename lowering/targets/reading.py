"""Read a target: a built-in one by its name, or a user's TOML file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lowering.errors import BadInput, suggestion
from lowering.ir.types import DType
from lowering.support import userfiles
from lowering.targets.target import Limits, Target

VERSION = 1
BUILT_IN = ("onnx", "executorch", "litert", "openvino", "coreml")
DATA = Path(__file__).with_name("data")


def find(name: str | Path, folder: Path = Path()) -> Target:
    """A file's path is relative to `folder`."""
    if str(name) in BUILT_IN:
        return _built_in(str(name))
    if not str(name).endswith(".toml"):
        raise BadInput(f"there is no target {str(name)!r}", hint=suggestion(str(name), BUILT_IN))
    return replace(read(folder / name), files=(folder / name,))


@cache
def _built_in(name: str) -> Target:
    return replace(read(DATA / f"{name}.toml"), backend=name)


def read(path: Path) -> Target:
    table = userfiles.read_table(path)
    ops = {op: _limits(entry) for op, entry in table["ops"].items()}
    plain = {key: table[key] for key in ("description", "probed", "dynamic", "data_dependent", "state") if key in table}
    return Target(name=path.stem, ops=ops, limits=_limits(table), **plain)


def _limits(entry: dict[str, Any]) -> Limits:
    dtypes = frozenset(DType[name] for name in entry["dtypes"]) if "dtypes" in entry else None
    return Limits(dtypes, entry.get("max_rank"), tuple(frozenset(form.split()) for form in entry.get("refuses", ())))


def narrowed(target: Target, without: Iterable[str], max_rank: int | None) -> Target:
    """The target less some dtypes and ops, and with fewer axes."""
    names = set(without)
    lost = {DType[name] for name in names if name in DType.__members__}
    dtypes = frozenset(target.limits.dtypes or DType) - lost if lost else target.limits.dtypes
    ranks = [rank for rank in (max_rank, target.limits.max_rank) if rank is not None]
    limits = replace(target.limits, dtypes=dtypes, max_rank=min(ranks, default=None))
    return replace(target, limits=limits, without=target.without | names - DType.__members__.keys())
