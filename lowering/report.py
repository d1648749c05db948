"""The report of a run, and its JSON form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import lowering
from lowering.errors import Problem
from lowering.passes.base import Changes, Fidelity
from lowering.snapshot import Snapshot, changes

if TYPE_CHECKING:
    from lowering.verification.results import Verification

VERSION = 1


def problem_json(problem: Problem) -> dict[str, Any]:
    return {"reason": problem.reason, **(problem.site._asdict() if problem.site else {})}


class PassReport(NamedTuple):
    name: str
    spelling: str
    model: str
    fidelity: Fidelity
    seconds: float
    changes: Changes

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "pass": self.spelling,
            "model": self.model,
            "fidelity": str(self.fidelity),
            "seconds": round(self.seconds, 4),
            "summary": self.changes.summary,
            "counts": self.changes.counts,
            "details": self.changes.data,
            "left": [problem_json(problem) for problem in self.changes.left],
            "warnings": self.changes.warnings,
        }


@dataclass
class Report:
    input: str
    output: str
    before: Snapshot
    after: Snapshot
    passes: list[PassReport]
    input_bytes: int
    output_bytes: int = 0
    seconds: float = 0
    verification: Verification | None = None

    def to_json(self) -> dict[str, Any]:
        def side(path: str, size: int, snapshot: Snapshot) -> dict[str, Any]:
            counts = {"bytes": size, "nodes": snapshot.nodes, "weight_bytes": snapshot.weight_bytes}
            return {"path": path, **counts, "ops": dict(sorted(snapshot.ops.items()))}

        return {
            "version": VERSION,
            "tool": lowering.__version__,
            "input": side(self.input, self.input_bytes, self.before),
            "output": side(self.output, self.output_bytes, self.after),
            "passes": [entry.to_json() for entry in self.passes],
            "changed": {
                part: [it._asdict() for it in changes(getattr(self.before, part), getattr(self.after, part))]
                for part in ("inputs", "outputs", "weights")
            },
            "verification": None if self.verification is None else self.verification.to_json(),
            "seconds": round(self.seconds, 4),
        }
