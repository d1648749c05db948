"""A folder of programs with a manifest, as `partition` and `offload` write."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from lowering.archive.blobs import MemoryBlob
from lowering.archive.staging import staged_folder
from lowering.errors import BadInput, TooNew
from lowering.ir import history, storage, threaded
from lowering.ir.codec import text
from lowering.ir.program import Program
from lowering.ir.validation import validate

MANIFEST = "manifest.json"
FORMAT, VERSION = "lower-model", 1
KINDS = ("partition", "offload")
_FILE_NAME = re.compile(r"\w+\.pt2", re.ASCII)
_MANIFEST_BYTES = 64 << 20


class Bundle(NamedTuple):
    kind: str
    # Called once, after all passes. Each program is written, and dropped, before the next is asked for.
    programs: Callable[[], Iterable[tuple[str, Program]]]
    # The kind's own fields of the manifest. Called after `programs`.
    manifest: Callable[[], Mapping[str, Any]]


def staged(destination: Path) -> AbstractContextManager[Path]:
    return staged_folder(destination, lambda: _check_replaceable(destination))


def _check_replaceable(destination: Path) -> None:
    """Only a folder that is empty, or holds an earlier bundle and nothing else, is replaced."""
    if destination.exists() and not destination.is_dir():
        raise BadInput(f"cannot write the folder {destination}: a file has that name")
    if destination.exists() and (present := {path.name for path in destination.iterdir()} - {".DS_Store"}):
        ours = {MANIFEST, *read_manifest(destination, whole=False)["files"]} if MANIFEST in present else set()
        if strangers := sorted(present - ours):
            raise BadInput(f"will not replace {destination}: it holds {strangers[0]}, which lower-model did not write")


def write(bundle: Bundle, whole: Program, folder: Path) -> int:
    """Write the parts of `whole` into an empty folder, and return their size.

    Each part carries the whole's history and bound inputs, so that `verify` can read them from the first.
    """
    files = []
    for name, program in bundle.programs():
        assert _FILE_NAME.fullmatch(name), name
        program.annotate("history", history.entries(whole))
        program.members = whole.members | program.members
        validate(program)
        with (folder / name).open("wb") as file:
            storage.write(program, file)
        files.append(name)
    inputs = [
        {"name": value.name, "dtype": str(value.tensor.dtype) if value.is_tensor else None}
        for value in whole.user_inputs
    ]
    common = {"format": FORMAT, "version": VERSION, "kind": bundle.kind, "files": files, "inputs": inputs}
    if state := threaded.names_of(whole):
        common["threaded_state"] = state
    (folder / MANIFEST).write_text(json.dumps(common | dict(bundle.manifest()), indent=2) + "\n")
    return sum(path.stat().st_size for path in folder.iterdir())


def read_manifest(folder: Path, *, whole: bool = True) -> dict[str, Any]:
    """The manifest, with its common fields checked. With `whole`, each of `files` is a file inside the folder."""
    path = folder / MANIFEST
    if not path.is_file():
        raise BadInput(f"{folder} has no {MANIFEST}: it is not a folder that partition or offload wrote")
    with text.reading(str(path)):
        if path.stat().st_size > _MANIFEST_BYTES:
            raise ValueError(f"it is over the limit of {_MANIFEST_BYTES} bytes")
        manifest: dict[str, Any] = text.loads(MemoryBlob(path.read_bytes().removeprefix(b"\xef\xbb\xbf")))
        if manifest["format"] != FORMAT:
            raise ValueError("lower-model did not write it")
        if text.checked(manifest["version"], int) > VERSION or manifest["kind"] not in KINDS:
            raise TooNew(f"{path} was written by a newer lower-model")
        for entry in text.checked(manifest["inputs"], list):
            text.checked(entry["name"], str)
            if entry["dtype"] is not None:
                text.checked(entry["dtype"], str)
        for name in text.checked(manifest.get("threaded_state", []), list):
            text.checked(name, str)
        if not text.checked(manifest["files"], list):
            raise ValueError("it lists no file")
        for name in manifest["files"]:
            if not _FILE_NAME.fullmatch(name) or (folder / name).resolve().parent != folder.resolve():
                raise BadInput(f"{path} points outside its folder: {name}")
            if whole and not (folder / name).is_file():
                raise BadInput(f"{folder / name} is missing")
    return manifest
