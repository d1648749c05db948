"""Apply one pass to one model, between the hooks of the passes that left records in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.ir.program import Program
from lowering.ir.validation import Invalid, validate
from lowering.passes import registry
from lowering.passes.base import Changes, Pass


class Checkpoint(NamedTuple):
    """One model as a pass left it."""

    spelling: str
    result: Program
    error_bound: float


def apply_pass(program: Program, step: Pass) -> Changes:
    others = [pass_class for pass_class in registry.recorded_in(program) if not isinstance(step, pass_class)]
    try:
        for other in others:
            other.make_way(program, step)
        changes = step.apply(program)
        changes.warnings += (warning for other in others for warning in other.reconcile(program))
        if others and (parts := changes.bundle):
            changes.bundle = parts._replace(programs=lambda: _reconcile_parts(parts.programs(), others))
        liveness.drop_unused_ranges(program)
        validate(program)
    except Invalid as error:
        raise AssertionError(f"the pass {step.name} left an invalid program: {error}") from error
    return changes


def _reconcile_parts(parts: Iterable[tuple[str, Program]], others: list[type[Pass]]) -> Iterator[tuple[str, Program]]:
    for name, part in parts:
        for other in others:
            other.reconcile(part)
        yield name, part
