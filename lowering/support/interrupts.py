"""Turn a request to stop into an exception, so that drafts and child processes are cleaned up."""

from __future__ import annotations

import signal
from typing import NoReturn

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.strsignal(number))
        self.signal = number


def raise_on_signals() -> None:
    """For a process that is ours. A signal that the caller ignores, as `nohup` does, stays ignored."""
    for number in SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)


def _interrupt(number: int, frame: object) -> NoReturn:
    raise Interrupted(number)
