"""What the stages hold, and how much of it is in memory at once."""

from __future__ import annotations

from typing import Any

from lowering.passes.base import Changes
from lowering.support.sections import Table, plural, size_text


def changes_of(files: list[str], notes: list[dict[str, Any]], distinct: int) -> Changes:
    def span(paths: list[str]) -> str:
        return ", ".join(paths) if len(paths) < 3 else f"{paths[0]} ... {paths[-1]}"

    sizes = [note["weight_bytes"] for note in notes]
    resident = max(map(sum, zip(sizes, [*sizes[1:], 0], strict=True)))
    repeated = sum(sizes) - distinct
    summary = (
        f"cut into {plural(len(files), 'stage')}; with the next one read ahead, "
        f"at most {size_text(resident)} of {size_text(distinct)} of weights are in memory"
    )
    if repeated:
        summary += f"; {size_text(repeated)} that several stages read are stored in each"
    rows = [
        (name, span(note["modules"]), note["nodes"], size_text(note["weight_bytes"]))
        for name, note in zip(files, notes, strict=True)
    ]
    return Changes(
        summary,
        counts={
            "stages": len(files),
            "largest_bytes": max(sizes),
            "resident_bytes": resident,
            "repeated_bytes": repeated,
        },
        tables=[Table("Stages", ("file", "modules", "nodes", "weights"), rows)],
        data={"stages": [{"file": name, **note} for name, note in zip(files, notes, strict=True)]},
    )
