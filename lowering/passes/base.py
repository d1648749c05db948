"""What a pass is: a frozen dataclass whose fields are its options."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from lowering.errors import Problem
from lowering.support.sections import Section, Table

if TYPE_CHECKING:
    from lowering.ir.bundle import Bundle
    from lowering.ir.program import Program

T = TypeVar("T")


class Fidelity(StrEnum):
    EXACT = "exact"  # the same bits
    ROUNDING = "rounding"  # the same mathematics in another order
    LOSSY = "lossy"


def option(default: T, help: str) -> T:
    """Declare an option: a bool, int, float, str, Path, Literal or tuple of one of these, or None."""
    return field(default=default, metadata={"help": help})


@dataclass
class Changes:
    """What a pass did. `counts` and `data` go into the JSON report, and so are a promise."""

    summary: str
    counts: dict[str, int] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    left: list[Problem] = field(default_factory=list)  # what it left as it was, and why
    warnings: list[str] = field(default_factory=list)
    fidelity: Fidelity | None = None  # where it differs from the pass's
    error_bound: float | None = None  # of a lossy pass: the relative error that `verify` allows an output
    bundle: Bundle | None = None  # of a pass that writes a folder


class Obstacle(NamedTuple):
    """Something that stands between a program and a back end."""

    what: str
    fix: str  # the pass that removes it, as typed after -p; empty if none does


@dataclass(frozen=True)
class Pass(ABC):
    """A subclass's docstring is its help: one line, then details."""

    name: ClassVar[str]
    fidelity: ClassVar[Fidelity]
    writes_folder: ClassVar[bool] = False  # such a pass comes last, and returns a bundle

    @abstractmethod
    def apply(self, program: Program) -> Changes:
        """Edit the program in place, or raise `CannotLower`."""

    def check_order(self, earlier: list[Pass], later: list[Pass]) -> None:  # noqa: B027
        """Raise `BadInput`, before any work, if the pass cannot stand at this place."""

    def is_idle(self, program: Program) -> bool:
        """Whether the pass is sure to leave this program as it is, so that no other pass need refuse it."""
        return False

    @classmethod
    def make_way(cls, program: Program, step: Pass) -> None:
        """Another pass is about to run on a program annotated under this pass's name.

        Prepare for it, or raise `CannotLower`. `reconcile` follows.
        """
        return

    @classmethod
    def reconcile(cls, program: Program) -> list[str]:
        """Another pass ran on a program annotated under this pass's name: renew or drop what no longer holds.

        Returns warnings.
        """
        return []

    @classmethod
    def undo(cls, program: Program) -> tuple[Program, str] | None:
        """For `verify`: a copy without a lossy step that has no error bound but is reversible, and words for that."""
        return None

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        """For `inspect`: what this pass recorded in the program. Imports no torch."""
        return None

    @classmethod
    def abridge(cls, annotation: Any) -> str | None:
        """For listings: one of this pass's annotations, with its values spelt, in fewer words than its JSON."""
        return None

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        """For `inspect`: what this pass would clear away. Imports no torch."""
        return []
