"""What a lowered file says of how it was made. It holds no time and no local path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import lowering
from lowering.ir import storage
from lowering.ir.program import Program

_KEY = "history"


def digest(program: Program) -> str:
    """Of the archive's JSON, and of its other members' sizes and CRCs: to hash the weights would double a run."""
    from hashlib import sha256

    total = sha256()
    for name, blob in sorted((program.origin or storage.members_of(program)).items()):
        total.update(f"{name}\0{blob.size}\0{blob.checksum():08x}\n".encode(errors="surrogatepass"))
        if name.startswith(("models/", "data/")) and name.endswith(".json"):
            for chunk in blob.chunks():
                total.update(chunk)
    return f"sha256:{total.hexdigest()}"


def record(program: Program, source: str, passes: Sequence[str], error_bound: float) -> None:
    """`source` is the digest of what the passes were applied to."""
    program.origin = None
    entry: dict[str, Any] = {"tool": lowering.__version__, "input": source, "passes": list(passes)}
    if error_bound:
        entry["error_bound"] = error_bound
    program.annotate(_KEY, [*entries(program), entry])


def entries(program: Program) -> list[dict[str, Any]]:
    """One for each run that applied passes, the earliest first."""
    found = program.annotations.get(_KEY)
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def entries_since(earlier: Program, later: Program) -> list[dict[str, Any]]:
    """The entries of `later` after those that the two share."""
    found = entries(later)
    for shared in entries(earlier):
        if found[:1] != [shared]:
            break
        del found[0]
    return found


def passes_of(entry: dict[str, Any]) -> list[str]:
    found = entry.get("passes")
    return list(map(str, found)) if isinstance(found, list) else []


def error_bound(program: Program) -> float:
    """The relative error that the lossy passes so far allow an output."""
    return sum(bound for entry in entries(program) if isinstance(bound := entry.get("error_bound"), float))


def bound_left(total: float, part: float) -> float:
    """Sums of the same bounds in another order differ in their last bits, which leaves no bound."""
    return 0 if part > total or math.isclose(total, part) else total - part
