"""The ways in which a back end's child process fails."""

from __future__ import annotations

from lowering.errors import CannotLower, Problem, Site

_HINT = "--debug shows the back end's own log"


class Failed(CannotLower):
    """The back end did not do what it was asked. `stage` says what that was."""

    def __init__(self, stage: str, line: str, site: Site | None = None) -> None:
        self.stage, self.line = stage, line
        if site:
            super().__init__(stage, problems=[Problem(line, site)], hint=_HINT)
        else:
            super().__init__(f"{stage}: {line}", hint=_HINT)


class Refused(Failed):
    """It raised an error, and its process lives on."""


class Crashed(Failed):
    """Its process has ended."""


class TimedOut(CannotLower):
    """It did not answer before the session's deadline, and its process has been ended."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        super().__init__("verification did not end in the time given", hint="give a longer --timeout")
