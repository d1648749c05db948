"""What a pass is: a frozen dataclass whose fields are its options."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from lowering.errors import Problem
from lowering.support.sections import Section, Table

if TYPE_CHECKING:
    from lowering.ir.bundle import Bundle
    from lowering.ir.graph import Node
    from lowering.ir.program import Program
    from lowering.targets.fit import Fit
    from lowering.targets.target import Target

T = TypeVar("T")


class Fidelity(StrEnum):
    EXACT = "exact"  # the same bits
    ROUNDING = "rounding"  # the same mathematics in another order
    LOSSY = "lossy"


class Trait(StrEnum):
    """What a pass does. Passes and tools ask for these, and never for a pass by its name."""

    REWRITES = "rewrites"  # replaces nodes or splits the graph, so records that name its nodes no longer hold
    ADDS_VALUES = "adds_values"
    CHANGES_SHAPES = "changes_shapes"
    STARTS_ANEW = "starts_anew"  # its result is not to be compared with its input, so `--verify` goes on from there
    FIXES_SIZES = "fixes_sizes"  # so `verify` gives the original the sizes that the result has
    FOLDS = "folds"  # computes constants, which can make sizes static
    REWRITES_QDQ = "rewrites_qdq"  # so it is not chosen for a run that reads encodings from the Q/DQ nodes
    LISTS_QPARAMS = "lists_qparams"  # its `describe`, in detail, is what `inspect --qparams` shows


class Phase(IntEnum):
    """A pass's place where the order is ours to choose. Folding leaves less to lower; records describe the result."""

    BIND = auto()
    FOLD = auto()
    TYPES = auto()
    SPEED = auto()
    OPS = auto()
    WEIGHTS = auto()
    RECORDS = auto()
    PLACEMENTS = auto()
    CLEAN_UP = auto()
    SPLIT = auto()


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
class Choice:
    """A pass that a target needs, with its options."""

    step: Pass
    reason: str  # for people: what the pass is needed for, and what it will cost them
    nodes: Set[Node] = frozenset()  # that it is expected to clear away, so that they call for no later pass
    misfits: Sequence[str] = ()  # what is wrong with the program's inputs and outputs, for which it will refuse


@dataclass(frozen=True)
class Pass(ABC):
    """A subclass's docstring is its help: one line, then details."""

    name: ClassVar[str]
    fidelity: ClassVar[Fidelity]
    # Read these two from the class: on an instance, a plug-in's option of the same name hides them.
    traits: ClassVar[tuple[Trait, ...]] = ()
    phase: ClassVar[Phase] = Phase.OPS
    writes_folder: ClassVar[bool] = False  # such a pass comes last, and returns a bundle

    @abstractmethod
    def apply(self, program: Program) -> Changes:
        """Edit the program in place, or raise `CannotLower`."""

    def check_order(self, later: list[Pass]) -> None:  # noqa: B027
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
        """For `verify`: return a copy with this pass reversed, and a note for the report."""
        return None

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        """For `inspect`: what this pass recorded in the program. Imports no torch."""
        return None

    @classmethod
    def abridge(cls, annotation: Any) -> str | None:
        """For listings: a short form of one of this pass's annotations, whose values are given by name."""
        return None

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        """For `inspect`: what this pass would clear away. Imports no torch."""
        return []

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        """For `--target`: this pass, if the target needs it. Built-in passes are asked by phase. Imports no torch."""
        return None

    @classmethod
    def for_target(cls, target: Target) -> Pass | None:
        """This pass, if it is the one that rewrites whichever nodes the target refuses."""
        return None
