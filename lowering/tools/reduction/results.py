"""What a reduction found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lowering.errors import Site
from lowering.support.sections import Section, plural
from lowering.tools.reduction.faults import Fault

VERSION = 1
_SITES = 5


@dataclass
class Reduction:
    input: str
    output: str
    script: str | None
    fault: Fault
    nodes_before: int
    nodes: int
    culprits: list[Site]
    tries: int
    seconds: float
    stopped: str  # why the search did not come to its end; empty if it did
    has_random_weights: bool
    notes: list[str]
    warnings: list[str]

    def to_section(self) -> Section:
        lines = [f"{self.fault.kind}: {self.fault}"]
        for site in self.culprits[:_SITES]:
            lines.append(f"{site.op} ({site})")
            lines += [f"  at {site.line}   {site.code}"] if site.line else []
        if hidden := len(self.culprits[_SITES:]):
            lines.append(f"... and {hidden:,} more (--json has all)")
        lines += ["its weights and samples are random"] if self.has_random_weights else []
        lines += [f"{self.script} shows the failure with stock PyTorch and the back end"] if self.script else []
        lines += [f"note: {self.stopped}, so this is the best so far"] if self.stopped else []
        lines += (*(f"note: {note}" for note in self.notes), *(f"warning: {text}" for text in self.warnings))
        work = f"{self.tries:,} {'try' if self.tries == 1 else 'tries'}, {self.seconds:.1f} s"
        return Section(
            f"{self.input} -> {self.output}: {self.nodes:,} of {plural(self.nodes_before, 'node')} ({work})", lines
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "input": {"path": self.input, "nodes": self.nodes_before},
            "output": {"path": self.output, "nodes": self.nodes},
            "script": self.script,
            "failure": self.fault.to_json(),
            "culprits": [site._asdict() for site in self.culprits],
            "tries": self.tries,
            "seconds": round(self.seconds, 4),
            "stopped": self.stopped or None,
            "random_weights": self.has_random_weights,
            "notes": self.notes,
            "warnings": self.warnings,
        }
