"""Compare two files, or two folders that `partition` or `offload` wrote."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from lowering.analysis.snapshot import changes
from lowering.errors import BadInput
from lowering.ir import bundle, storage
from lowering.tools.diff import compare
from lowering.tools.diff.results import Diff, Side


def compare_paths(old: Path, new: Path, labels: tuple[str, str] | None = None, **options: Any) -> Diff:
    """`options` are those of `compare`."""
    if old.is_dir() and new.is_dir():
        return _compare_folders(old, new, options)
    if old.is_dir() or new.is_dir():
        folder, other = (old, new) if old.is_dir() else (new, old)
        if not other.exists():
            raise BadInput(f"{other}: No such file or directory")
        if not (folder / other.name).is_file():
            hint = "name a file in it; `lower-model verify` compares a program's results with a folder's"
            raise BadInput(f"{folder} is a folder, and {other} is not", hint=hint)
        old, new = (other, folder / other.name) if folder is new else (folder / other.name, other)
    diff = compare(storage.load(old), storage.load(new), **options)
    names = labels or (str(old), str(new))
    diff.old = diff.old._replace(path=names[0], bytes=old.stat().st_size)
    diff.new = diff.new._replace(path=names[1], bytes=new.stat().st_size)
    return diff


def _compare_folders(old: Path, new: Path, options: dict[str, Any]) -> Diff:
    if options.get("modules"):
        raise BadInput("--module takes two files, not folders", hint="name a file in each")
    ours, theirs = bundle.read_manifest(old), bundle.read_manifest(new)
    names = (name for name in ours["files"] if name in theirs["files"])
    models = {name: compare_paths(old / name, new / name, **options) for name in names}

    def side(folder: Path, manifest: dict[str, Any], shared: list[Side]) -> Side:
        size = sum((folder / name).stat().st_size for name in manifest["files"])
        return Side(str(folder), size, sum(file.nodes for file in shared), sum(file.weight_bytes for file in shared))

    entries = ({f"manifest {key}": json.dumps(entry) for key, entry in manifest.items()} for manifest in (ours, theirs))
    return Diff(
        side(old, ours, [diff.old for diff in models.values()]),
        side(new, theirs, [diff.new for diff in models.values()]),
        archive=changes(*entries),
        models=models,
    )
