"""Placements in a few letters, for listings and diffs: `S1` is split on dim 1, `P` a partial sum, `R` replicated."""

from __future__ import annotations

from collections import Counter
from typing import Any


def abridge(record: dict[str, Any]) -> str:
    """Raises an ordinary error if the record is malformed."""
    if "mesh" in record:
        mesh = "+".join(f"{axis['name']}{axis['size']}" for axis in record["mesh"])
        counts = Counter(map(_spell, record["inputs"].values()))
        stages = f", with stages on {record['pipeline']}" if "pipeline" in record else ""
        return f"mesh {mesh}{stages}; weights and inputs: {', '.join(f'{n:,} {what}' for what, n in counts.items())}"
    operands, results = (", ".join(map(_spell, record[side])) for side in ("operands", "results"))
    return f"{operands} -> {results}".strip()


def _spell(placements: list[Any] | None) -> str:
    return "_" if placements is None else "/".join(map(_spell_one, placements))


def _spell_one(placement: Any) -> str:
    if isinstance(placement, str):
        return placement
    groups = "+".join(map(str, placement.get("parts", ()))) or placement.get("groups", "")
    return f"S{placement['dim']}" + (f"x{groups}" if groups else "")
