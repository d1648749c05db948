"""What a lowered file says of how it was made. It holds no time and no local path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import lowering
from lowering.ir.program import Program

_KEY = "history"


def record(program: Program, passes: Sequence[str], error_bound: float) -> None:
    entry: dict[str, Any] = {"tool": lowering.__version__, "passes": list(passes)}
    if error_bound:
        entry["error_bound"] = error_bound
    program.annotate(_KEY, [*entries(program), entry])


def entries(program: Program) -> list[dict[str, Any]]:
    """One for each run that applied passes, the earliest first."""
    found = program.annotations.get(_KEY)
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def error_bound(program: Program) -> float:
    """The relative error that the lossy passes so far allow an output."""
    return sum(bound for entry in entries(program) if isinstance(bound := entry.get("error_bound"), float))
