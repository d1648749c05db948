"""How each input of a run fared, and the JSON form of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import lowering
from lowering.driver.report import VERSION, Report
from lowering.support.failures import Failure


class Outcome(NamedTuple):
    """How one input fared. A mismatch has both a report and a failure; an input that a batch skipped has neither."""

    input: str
    output: str
    report: Report | None = None
    failure: Failure | None = None

    @property
    def status(self) -> int | None:
        return self.failure.status if self.failure else 0 if self.report else None

    def to_json(self) -> dict[str, Any]:
        head = {"version": VERSION, "tool": lowering.__version__, "status": self.status}
        paths = {"input": {"path": self.input}, "output": {"path": self.output or None}, "written": False}
        return (
            head
            | {"error": self.failure and self.failure.to_json()}
            | (self.report.to_json() if self.report else paths)
        )


def highest_status(outcomes: list[Outcome]) -> int:
    return max(outcome.status or 0 for outcome in outcomes)


def batch_json(outcomes: list[Outcome], seconds: float) -> dict[str, Any]:
    head = {"version": VERSION, "tool": lowering.__version__, "status": highest_status(outcomes)}
    return head | {"results": [outcome.to_json() for outcome in outcomes], "seconds": round(seconds, 4)}
