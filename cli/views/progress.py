"""One line on a terminal's standard error that tells how long work is going. A pipe gets none."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from . import layout
from .terminal import columns, plain

_QUIET_SECONDS, _TICK_SECONDS = 0.4, 0.1
_BAR_WIDTH = 20
_CLEAR = "\r\x1b[K"


class Progress:
    """A context in which a thread redraws the line. With a `total`, the line has a bar."""

    def __init__(self, total: int = 0, *, enabled: bool = True) -> None:
        self.text = ""
        self.done, self._total = 0, total
        self._enabled = enabled and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._start = time.monotonic()
        self._is_drawn = False
        self._lock, self._ended = threading.Lock(), threading.Event()

    def show(self, text: str) -> None:
        self.text = text

    def __enter__(self) -> Progress:
        if self._enabled:
            threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with self.hidden():
            self._ended.set()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the line away while something else is printed."""
        with self._lock:
            if self._is_drawn:
                self._write(_CLEAR)
                self._is_drawn = False
            yield

    def _tick(self) -> None:
        pause = _QUIET_SECONDS
        while not self._ended.wait(pause):
            pause = _TICK_SECONDS
            with self._lock:
                if not self._ended.is_set():
                    self._write(_CLEAR + self._line())
                    self._is_drawn = True

    def _line(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        line = f"{minutes}:{seconds:02}  {plain(self.text)}"
        if self._total:
            bar = "#" * (_BAR_WIDTH * self.done // self._total)
            line = f"[{bar:-<{_BAR_WIDTH}}] {self.done}/{self._total}  {line}"
        room = (columns(sys.stderr) or 80) - 1
        while layout.width_of(line) > room:
            line = line[: min(room, len(line) - 1)]
        return line

    @staticmethod
    def _write(text: str) -> None:
        # Not through sys.stderr: a worker that is forked while this thread holds its lock would inherit the lock.
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))
