"""Outputs are written beside their destination, synced, then renamed, so that none is ever half there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from lowering.errors import BadInput


@contextlib.contextmanager
def staged_file(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write. It takes the destination's place if the block ends without an error."""
    target = Path(os.path.realpath(destination))
    with _write_errors(destination):
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise BadInput(f"cannot write {destination}: it is {kind}")
        draft = _draft_path(target)
        try:
            draft.touch(exist_ok=False)
            yield draft
            if target.exists():
                draft.chmod(target.stat().st_mode & 0o777)
            _sync(draft)
            draft.replace(target)
            _sync(target.parent)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def staged_folder(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Like `staged_file`, for a flat folder. The caller makes sure that an existing one may be replaced."""
    import shutil

    target = Path(os.path.realpath(destination))
    with _write_errors(destination):
        draft = _draft_path(target)
        try:
            draft.mkdir()
            yield draft
            for path in (*draft.iterdir(), draft):
                _sync(path)
            if target.exists():
                _exchange(draft, target)
            else:
                draft.rename(target)
            _sync(target.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def write_text(destination: str | os.PathLike[str], text: str) -> None:
    with staged_file(destination) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


@contextlib.contextmanager
def _write_errors(destination: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInput(f"cannot write {destination}: {error.strerror or error}") from error


def _draft_path(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.partial")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one step where the system can, so that `target` is whole at every moment."""
    import ctypes

    current_folder, exchange = -100, 2
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(current_folder, bytes(draft), current_folder, bytes(target), exchange) == 0:
        return
    earlier = draft.with_suffix(".earlier")
    target.rename(earlier)
    try:
        draft.rename(target)
    except OSError:
        earlier.rename(target)
        raise
    earlier.rename(draft)
