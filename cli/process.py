"""How the process starts and ends: quietly and quickly."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import logging
import os
import signal
import sys
import warnings
from typing import NoReturn

CLOSED_PIPE = signal.SIGPIPE
debugging = False


def prepare(*, debug: bool) -> None:
    global debugging
    debugging = debug
    # Graphs and torch's modules are many small objects that live to the end. Looking for garbage among them
    # as often as Python does by default takes a good part of a short run.
    gc.set_threshold(50_000, 20, 100)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if debug:
        os.environ["LOWER_MODEL_DEBUG"] = "1"  # for the child processes of back ends
    else:
        warnings.simplefilter("ignore")
        warnings.showwarning = lambda *args, **kwargs: None  # some libraries turn their own warnings back on
        logging.disable(logging.CRITICAL)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def leave(status: int) -> NoReturn:
    """Exit without freeing every object one by one, which takes half a second once torch is loaded."""
    if sys.getprofile() or sys.gettrace():  # they report when the interpreter unwinds
        sys.exit(status)
    _finish()
    os._exit(status)


def die_of(number: int) -> NoReturn:
    """End by the signal itself, so that a shell's loop or `make` stops too."""
    signal.signal(number, signal.SIG_DFL)
    _finish()
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def _finish() -> None:
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
