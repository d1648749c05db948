"""Outputs are written beside their destination, synced, then renamed, so that none is ever half there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lowering.errors import BadInput
from lowering.support.interrupts import SIGNALS

_TURN_SECONDS = 2  # another program may hold a lock on the folder for good


@contextlib.contextmanager
def staged_file(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write. It takes the destination's place if the block ends without an error."""
    target = Path(os.path.realpath(destination))
    with _write_errors(destination):
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise BadInput(f"cannot write {destination}: it is {kind}")
        with _open_draft(target, Path.touch) as draft:
            if target.exists():  # before any byte is written, since the earlier file may be private
                draft.chmod(target.stat().st_mode & 0o777 | 0o600)
            yield draft
            _sync(draft)
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode & 0o777)
            draft.replace(target)


@contextlib.contextmanager
def staged_folder(destination: str | os.PathLike[str], check: Callable[[], None]) -> Iterator[Path]:
    """Like `staged_file`, for a flat folder. `check` raises unless what is there now may be replaced."""
    target = Path(os.path.realpath(destination))
    with _write_errors(destination):
        with _take_turn(target):
            check()
        with _open_draft(target, Path.mkdir) as draft:
            if target.is_dir():
                draft.chmod(target.stat().st_mode & 0o777 | 0o700)
            yield draft
            for path in (*draft.iterdir(), draft):
                _sync(path)
            with _take_turn(target):
                check()  # again, since a file may have been put there meanwhile
                if target.exists():
                    _exchange(draft, target)
                else:
                    draft.rename(target)


@contextlib.contextmanager
def staged_files(destination: str | os.PathLike[str], check: Callable[[], None]) -> Iterator[Path]:
    """Like `staged_file`, for a file or folder with companions. The path has its final name, in a folder of its own.

    All that is written into that folder is put beside the destination, or nothing is.
    """
    target = Path(os.path.realpath(destination))
    with _write_errors(destination), _open_draft(target, lambda path: path.mkdir(0o700)) as draft:
        (fresh := draft / "new").mkdir()
        yield fresh / target.name
        for path in fresh.rglob("*"):
            _sync(path)
        with _take_turn(target), _defer_signals():
            check()
            _move_together(sorted(fresh.iterdir(), key=lambda path: path.name == target.name), target.parent, draft)


def _move_together(paths: list[Path], folder: Path, attic: Path) -> None:
    """The last is the one that names the others. While they change there is none, so none names a stranger's."""
    for path in paths:
        if (earlier := folder / path.name).exists():
            if earlier.is_dir() != path.is_dir():
                raise BadInput(f"cannot write {earlier}: it is {'a' if earlier.is_dir() else 'not a'} folder")
            path.chmod(earlier.stat().st_mode & 0o777)
    if len(paths) == 1 and paths[0].is_file():
        paths[0].replace(folder / paths[0].name)
        return
    moves = [(folder / path.name, attic / f"old.{path.name}") for path in paths if os.path.lexists(folder / path.name)]
    with contextlib.ExitStack() as undo:
        for source, place in (*reversed(moves), *((path, folder / path.name) for path in paths)):
            source.rename(place)
            undo.callback(place.rename, source)
        undo.pop_all()


@contextlib.contextmanager
def _defer_signals() -> Iterator[None]:
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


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


@contextlib.contextmanager
def _open_draft(target: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A new file or folder beside the target. Its writer holds a lock on it, so an unlocked one is a killed run's."""
    stem = f".{target.name[:48]}."
    draft = target.with_name(f"{stem}{os.urandom(6).hex()}.partial")
    with contextlib.ExitStack() as held:
        with _take_turn(target):
            _remove_abandoned(target.parent, re.compile(re.escape(stem) + r"[0-9a-f]{12}\.partial"))
            held.callback(_remove, draft)
            create(draft)
            held.enter_context(_hold_lock(draft))
        yield draft
        with contextlib.suppress(OSError):  # the output is in place, and not every file system syncs a folder
            _sync(target.parent)


def _take_turn(target: Path) -> contextlib.AbstractContextManager[bool]:
    """Runs that write into one folder take turns at the few steps that are not atomic."""
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    return _hold_lock(target.parent, patience=_TURN_SECONDS)


@contextlib.contextmanager
def _hold_lock(path: Path, patience: float = 0) -> Iterator[bool]:
    """Yield whether the lock is held. Not every file system has locks, and no output's wholeness rests on one."""
    with contextlib.ExitStack() as opened:
        is_held, deadline = False, time.monotonic() + patience
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            opened.callback(os.close, descriptor)
            while not (is_held := _try_lock(descriptor)) and time.monotonic() < deadline:
                time.sleep(0.005)
        yield is_held


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_abandoned(folder: Path, pattern: re.Pattern[str]) -> None:
    with contextlib.suppress(PermissionError):  # a folder may be writable and not listable
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with _hold_lock(folder / name) as is_abandoned:
                if is_abandoned:
                    _remove(folder / name)


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            draft.unlink()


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
