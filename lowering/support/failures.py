"""Any exception as plain data: what a report holds, and what a worker sends back."""

from __future__ import annotations

from typing import Any, NamedTuple

from lowering.errors import CannotLower, LoweringError, Problem

BUG = 70


def problem_json(problem: Problem) -> dict[str, Any]:
    return {"reason": problem.reason, **(problem.site._asdict() if problem.site else {})}


class Failure(NamedTuple):
    status: int
    message: str
    problems: tuple[Problem, ...] = ()
    hint: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: Exception) -> Failure:
        from traceback import format_exception

        trace = "".join(format_exception(error))
        if isinstance(error, LoweringError):
            return cls(error.status, error.message, error.problems, error.hint, trace)
        if isinstance(error, MemoryError):
            return cls(CannotLower.status, "out of memory", traceback=trace)
        message = f"a bug in lower-model: {type(error).__name__}: {error}"
        return cls(BUG, message, hint="--debug shows the traceback", traceback=trace)

    @property
    def text(self) -> str:
        return str(LoweringError(self.message, problems=self.problems, hint=self.hint))

    def to_json(self) -> dict[str, Any]:
        return {"message": self.message, "problems": list(map(problem_json, self.problems)), "hint": self.hint or None}
