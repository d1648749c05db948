"""What the pass did, and its report."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from lowering.errors import Problem, Site
from lowering.ir.types import DType
from lowering.passes.base import Changes, Fidelity
from lowering.passes.legalize.edges import SUBSTITUTES
from lowering.support.sections import Table, plural

# The relative error that `verify` allows an output, once values of this dtype are held in float32.
_BOUNDS = {DType.float64: 1e-4, DType.float16: 1e-2, DType.bfloat16: 5e-2}


@dataclass
class Outcome:
    rules: Counter[tuple[str, str]] = field(default_factory=Counter)  # nodes, by op and rule
    writes: int = 0
    regions: int = 0
    checks: int = 0
    data_checks: list[Site] = field(default_factory=list)
    relabelled: int = 0
    substituted: Counter[DType] = field(default_factory=Counter)  # values, by their old dtype
    notes: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def report(self, target: str) -> Changes:
        rows = [(op, rule, count) for (op, rule), count in self.rules.most_common()]
        notes = [(note.reason, str(note.site or "")) for note in self.notes]
        bounds = {dtype: _BOUNDS[dtype] for dtype in self.substituted if dtype in _BOUNDS}
        lossy = [
            f"{dtype} is computed as float32, for a relative error of {bound:g}" for dtype, bound in bounds.items()
        ]
        tables = [Table("Rewritten", ["op", "rule", "nodes"], rows), Table("Notes", ["note", "where"], notes)]
        return Changes(
            ", ".join([f"rewrote {plural(self.rules.total(), 'node')} for {target}", *self._describe_steps()]),
            counts={
                "rewritten": self.rules.total(),
                "writes": self.writes,
                "regions": self.regions,
                "checks_dropped": self.checks,
                "weights_relabelled": self.relabelled,
                "narrowed": self.substituted.total(),
            },
            tables=[table for table in tables if table.rows],
            data={
                "rules": [{"op": op, "rule": rule, "nodes": count} for op, rule, count in rows],
                "notes": [{"note": text, "where": where} for text, where in notes],
                "lossy": lossy,
            },
            warnings=[*lossy, *self.warnings, *self._warn_of_checks()],
            fidelity=Fidelity.LOSSY if bounds else None if rows or self.writes else Fidelity.EXACT,
            error_bound=max(bounds.values(), default=None),
        )

    def _describe_steps(self) -> list[str]:
        steps = {
            f"made {plural(self.writes, 'write')} functional": self.writes,
            f"inlined {plural(self.regions, 'region')}": self.regions,
            f"dropped {plural(self.checks, 'check')}": self.checks,
            f"gave {plural(self.relabelled, 'weight')} fewer axes": self.relabelled,
        }
        held = [
            f"held {plural(count, f'{old} value')} as {SUBSTITUTES[old]}" for old, count in self.substituted.items()
        ]
        return [*(text for text, count in steps.items() if count), *held]

    def _warn_of_checks(self) -> list[str]:
        if not self.data_checks:
            return []
        checks, first = plural(len(self.data_checks), "check"), self.data_checks[0]
        return [f"dropped {checks} on data, so inputs that fail are no longer refused ({first.line or first})"]
