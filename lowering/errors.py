"""The errors that a user can act on. Each maps to one exit status of the command."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

_PLACES = 2


class Site(NamedTuple):
    """Where a node is, in the graph and in the user's source."""

    node: str
    op: str
    module: str = ""
    line: str = ""
    code: str = ""

    def __str__(self) -> str:
        return f"node {self.node}, in {self.module}" if self.module else f"node {self.node}"


class Problem(NamedTuple):
    """One reason that something was refused or left as it was."""

    reason: str
    site: Site | None = None

    def __str__(self) -> str:
        if self.site is None:
            return self.reason
        source = f"\n  at {self.site.line}   {self.site.code}".rstrip() if self.site.line else ""
        return f"{self.reason} ({self.site}){source}"


def by_reason(problems: Iterable[Problem]) -> list[list[Problem]]:
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(problem.reason, []).append(problem)
    return list(groups.values())


class LoweringError(Exception):
    """Base of every error that is not a bug in this package."""

    status: ClassVar[int] = 2

    def __init__(self, message: str, *, problems: Sequence[Problem] = (), hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.problems = tuple(problems)
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.message]
        # Every reason is told, but not each of its places: a model repeats a fault in all its blocks.
        for group in by_reason(self.problems):
            shown = group if len(group) <= _PLACES + 1 else group[:_PLACES]
            lines += ["  " + str(problem).replace("\n", "\n  ") for problem in shown]
            if hidden := len(group) - len(shown):
                lines.append(f"  ... and the same in {hidden:,} more places")
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class Mismatch(LoweringError):
    """Two programs that should agree do not."""

    status = 1


class BadInput(LoweringError):
    """A file, option or argument is malformed, or cannot be read or written."""

    status = 2


class TooNew(BadInput):
    """A record or file has a version above the one that this release reads."""

    def __init__(self, message: str) -> None:
        super().__init__(message, hint="upgrade lower-model")


class CannotLower(LoweringError):
    """The program is well formed, but the work cannot be done with its meaning kept."""

    status = 3


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the choices nearest to a misspelt word, or an empty string."""
    from difflib import SequenceMatcher, get_close_matches

    by_lower = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), by_lower, n=3, cutoff=0.6)
    likeness = [SequenceMatcher(None, name, word.lower()).ratio() for name in near]
    near = [name for name, ratio in zip(near, likeness, strict=True) if ratio > likeness[0] - 0.1]
    return f"did you mean {' or '.join(by_lower[name] for name in near)}?" if near else ""


def first_line(error: BaseException) -> str:
    """Of an error from torch, which goes on with a C++ stack or advice for its own users."""
    return str(error).strip().partition("\n")[0]
