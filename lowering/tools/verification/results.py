"""What a verification found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowering.errors import Site
from lowering.support.sections import plural

VERSION = 1


class Comparison(NamedTuple):
    """One output, or mutated buffer or input, on one set of inputs."""

    case: str
    name: str
    ok: bool
    max_error: float = 0
    relative_error: float = 0  # the norm of the difference over the norm of the expected value
    tolerance: str = ""
    problem: str = ""  # a difference that is not one of degree
    worst: str = ""  # how many elements are off, and the one that is most
    weakness: str = ""  # why agreement says little

    def __str__(self) -> str:
        errors = f"is off by up to {self.max_error:.3g} (relative error {self.relative_error:.3g}; {self.tolerance})"
        return f"{self.name} {self.problem or errors} on {self.case}"


class Culprit(NamedTuple):
    """Where the values first differ, among those that a wrong output depends on."""

    site: Site
    program: str  # "a" or "b": the one that has the node
    relative_error: float | None = None
    cause: str = ""  # such as "the weight fc.weight differs"

    def __str__(self) -> str:
        site = self.site
        node = f"node {site.node}{' of the original' if self.program == 'a' else ''}, {site.op}"
        return f"{f'in {site.module}' if site.module else 'at the top level'} ({node})"


class StageCheck(NamedTuple):
    """A lossy pass, or the passes between two, held to its own tolerance."""

    passes: list[str]
    ok: bool
    max_error: float
    error_bound: float | None


class Layer(NamedTuple):
    """A module of the candidate. Both figures are signal to noise in dB, and infinite where there is no error."""

    module: str
    depth: int  # its place among the modules, in the order in which they run
    added: float
    accumulated: float
    site: Site


@dataclass
class Verification:
    """True if the programs agree. Public: `ok`, `max_error`, `to_json` and `str`."""

    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error_bound: float = 0
    culprit: Culprit | None = None
    stages: list[StageCheck] = field(default_factory=list)
    layers: list[Layer] | None = None  # if they were asked for; the worst first
    runtime: str = ""  # the back end's that ran the candidate; empty for this project's interpreter

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)

    @property
    def failures(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.ok]

    @property
    def max_error(self) -> float:
        """Infinite where two results have no distance, as when their shapes differ."""
        return max((math.inf if row.problem else row.max_error for row in self.comparisons), default=0)

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(comparison.case for comparison in self.comparisons))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return f"in {self.runtime}, {self._summarize()}" if self.runtime else self._summarize()

    def _summarize(self) -> str:
        if failures := self.failures:
            more = f", and {len(failures) - 1} more" if failures[1:] else ""
            return f"{failures[0]}{more}" + (f"; the first difference is {self.culprit}" if self.culprit else "")
        count = len({comparison.name for comparison in self.comparisons})
        error = f"largest error {self.max_error:.2g}" if self.max_error else "bit for bit"
        if self.error_bound and self.max_error:
            relative = max((row.relative_error for row in self.comparisons if not row.weakness), default=0)
            error = f"relative error {relative:.2g}, for a bound of {self.error_bound:.3g}"
            error += " plus rounding" if relative > self.error_bound else ""
        return f"{plural(count, 'output')} {'matches' if count == 1 else 'match'} on {', '.join(self.cases)} ({error})"

    def to_json(self) -> dict[str, Any]:
        def finite(entry: Any) -> Any:
            return None if isinstance(entry, float) and not math.isfinite(entry) else entry

        first = None
        if culprit := self.culprit:
            first = {"program": culprit.program, "relative_error": finite(culprit.relative_error)}
            first |= {"cause": culprit.cause, **culprit.site._asdict()}
        layers = [
            layer.site._asdict()
            | {"module": layer.module, "depth": layer.depth}
            | {"added_db": finite(layer.added), "accumulated_db": finite(layer.accumulated)}
            for layer in self.layers or ()
        ]
        return {
            "version": VERSION,
            "ok": self.ok,
            "summary": str(self),
            "runtime": self.runtime or None,
            "max_error": finite(self.max_error),
            "error_bound": self.error_bound or None,
            "comparisons": [{key: finite(entry) for key, entry in row._asdict().items()} for row in self.comparisons],
            "stages": [{key: finite(entry) for key, entry in stage._asdict().items()} for stage in self.stages],
            "first_difference": first,
            "notes": self.notes,
            **({} if self.layers is None else {"layers": layers}),
        }
