"""Run an original and a candidate on the same inputs, and compare all that they give or write."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lowering.bridge import tensor_files
from lowering.errors import BadInput, suggestion
from lowering.ir import history
from lowering.ir.naming import input_by_name
from lowering.ir.program import Program
from lowering.passes import registry
from lowering.passes.applying import Checkpoint
from lowering.targets.backends import session as sessions
from lowering.targets.backends.failures import Refused
from lowering.targets.backends.formats import Backend
from lowering.targets.backends.messages import Interface
from lowering.tools.verification.candidate import Candidate, fixes_sizes, parts_of
from lowering.tools.verification.closeness import MOST_LOSS, Tolerance
from lowering.tools.verification.converted import Converted
from lowering.tools.verification.inputs import split_given
from lowering.tools.verification.results import Comparison, Layer, Verification
from lowering.tools.verification.stages import StageChecker, of_steps
from lowering.tools.verification.trial import Trial
from lowering.tools.verification.verifier import Verifier

Given = Mapping[str, Any] | str | os.PathLike[str] | None


def verify(
    reference: Program,
    candidate: Program | Path,
    *,
    inputs: Given = None,
    atol: float | None = None,
    rtol: float | None = None,
    model: str | None = None,
    timeout: float | None = None,
    steps: Mapping[str, Sequence[Checkpoint]] | None = None,
) -> Verification:
    """Compare each model of two archives, or only `model`. Raises `CannotLower` if nothing can be told.

    `steps` are what each pass made on the way to each model of the candidate, if a run has just done so.
    """
    _check_numbers(atol=atol, rtol=rtol, timeout=timeout)
    deadline = None if timeout is None else time.monotonic() + timeout
    given = _read_given(inputs)
    pairs = _pair_models(reference, candidate, model)
    _check_names(given, [ours for ours, _ in pairs.values() if ours])
    whole = Verification()
    for name, (ours, theirs) in pairs.items():
        if ours is None or theirs is None:
            problem = "is missing" if theirs is None else "is not in the original"
            whole.comparisons.append(Comparison("any inputs", f"the model {name}", False, problem=problem))
            continue
        bounds = history.error_bound(ours), history.error_bound(next(parts_of(theirs)))
        bound = _bound_between(*bounds)
        part = _verify_model(ours, theirs, Tolerance(atol, rtol, min(bound, MOST_LOSS)), given, deadline)
        if part.ok and part.error_bound:
            checker = StageChecker(part, ours, given, partial(_verify_model, deadline=deadline))
            if own := (steps or {}).get(name):
                checker.check_run(of_steps(ours, own, theirs))
            elif bounds[0] < bounds[1]:
                checker.check_history(reference, ours, theirs, bound)
            elif isinstance(theirs, Program) and isinstance(candidate, Program):
                checker.check_history(candidate, theirs, ours, bound)
        if len(pairs) == 1:
            return part
        whole.comparisons += (row._replace(name=f"{name}: {row.name}") for row in part.comparisons)
        whole.stages += part.stages
        whole.notes += (f"{name}: {note}" for note in part.notes)
        whole.error_bound, whole.culprit = max(whole.error_bound, part.error_bound), whole.culprit or part.culprit
    return whole


def rank_layers(
    reference: Program,
    candidate: Program,
    *,
    inputs: Given = None,
    model: str | None = None,
    timeout: float | None = None,
) -> list[Layer]:
    """The candidate's modules, by the error that each adds."""
    from lowering.tools.verification import layers

    pairs = list(_pair_models(reference, candidate, model).values())
    if pairs[1:] or not (isinstance(pairs[0][0], Program) and isinstance(pairs[0][1], Program)):
        raise BadInput("--layers compares one model of each archive", hint="choose one with --model")
    deadline = None if timeout is None else time.monotonic() + timeout
    return layers.measure(pairs[0][0], pairs[0][1], _read_given(inputs), deadline)


def verify_file(
    reference: Program,
    path: Path,
    backend: Backend,
    *,
    inputs: Given = None,
    atol: float | None = None,
    rtol: float | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> Verification:
    """Compare one model of an archive with a back end's own file, in that back end's runtime."""
    _check_numbers(atol=atol, rtol=rtol, timeout=timeout)
    if reference.others and model is None:
        raise BadInput(f"{reference.label} has several models, and {path} has one", hint="choose one with --model")
    ((ours, _),) = _pair_models(reference, path, model).values()
    assert ours is not None
    given = _read_given(inputs)
    _check_names(given, [ours])
    with sessions.started(backend) as session:
        session.deadline = None if timeout is None else time.monotonic() + timeout
        try:
            interface = session.load(path, ours.name if reference.others else "")
        except Refused as error:
            raise BadInput(f"{path}: {error.message}", hint=error.hint) from error
        return verify_converted(ours, None, session, interface, given, atol, rtol)


def verify_converted(
    reference: Program,
    source: Program | None,
    session: sessions.Session,
    interface: Interface,
    inputs: Given,
    atol: float | None,
    rtol: float | None,
) -> Verification:
    """Compare a model with the file that a session has loaded, which was converted from `source` if that is known."""
    names = input_by_name(reference)
    given = {name: item for name, item in _read_given(inputs).items() if name in names}
    bound, notes = 0.0, []
    if source is not None:
        bound = _bound_between(history.error_bound(reference), history.error_bound(source))
        for pass_class in registry.recorded_in(source):
            if pass_class.undo(source) and not pass_class.undo(reference):
                given = Candidate(reference, source).translate(split_given(given, reference))
                notes.append(f"the runtime was compared with the .pt2 as {pass_class.name} left it")
                reference, bound = source, 0
    candidate = Converted(reference, source, session, interface)
    trial = Trial(reference, candidate, Tolerance(atol, rtol, min(bound, MOST_LOSS)), session.deadline)
    result = Verifier(trial).verify(given)
    result.runtime = session.backend.runtime
    result.notes += notes
    return result


def _check_numbers(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 <= number < math.inf:
            raise BadInput(f"{name} must be a finite number that is not negative, not {number}")


def _read_given(inputs: Given) -> Mapping[str, Any]:
    if not isinstance(inputs, str | os.PathLike):
        return inputs or {}
    if not (given := tensor_files.read(inputs)):
        raise BadInput(f"{inputs} holds no tensor")
    return given


def _bound_between(first: float, second: float) -> float:
    return history.bound_left(max(first, second), min(first, second)) if math.isfinite(first + second) else 0


def _verify_model(
    reference: Program,
    candidate: Program | Path,
    tolerance: Tolerance,
    given: Mapping[str, Any],
    deadline: float | None,
) -> Verification:
    """If only one had a pass that can be undone, such as folding Q/DQ nodes, compare with that pass undone."""

    def run(ours: Program, theirs: Program | Path, tolerance: Tolerance = tolerance) -> Verification:
        return Verifier(Trial(ours, Candidate(ours, theirs), tolerance, deadline)).verify(given)

    if isinstance(candidate, Path) or not tolerance.is_default:
        return run(reference, candidate)
    for pass_class in registry.recorded_in(reference, candidate):
        before, after = pass_class.undo(reference), pass_class.undo(candidate)
        if (undone := before or after) and not (before and after):
            result = run(undone[0], candidate) if before else run(reference, undone[0])
            if not result and (plain := run(reference, candidate)):
                return plain  # a folded program and the float model, say
            rows = run(reference, candidate, tolerance._replace(atol=math.inf, rtol=0)).comparisons
            result.comparisons += (row for row in rows if not row.ok and row not in result.comparisons)
            drift = f"a relative error of {max((row.relative_error for row in rows), default=0):.2g}"
            result.notes.append(f"compared {undone[1]}; as they are, the programs differ by {drift}")
            return result
    return run(reference, candidate)


def _pair_models(
    reference: Program, candidate: Program | Path, wanted: str | None
) -> dict[str, tuple[Program | None, Program | Path | None]]:
    ours = {program.name: program for program in reference.models}
    theirs: dict[str, Program | Path] = {wanted or reference.name: candidate}
    if isinstance(candidate, Program) and (candidate.others or (reference.others and not wanted)):
        theirs = {program.name: program for program in candidate.models}
    if (
        isinstance(candidate, Program)
        and not reference.others
        and fixes_sizes(candidate)
        and not fixes_sizes(reference)
    ):
        ours = dict.fromkeys(theirs if not wanted or candidate.others else [wanted], reference)  # a model for each size
    if wanted is not None and wanted not in ours:
        raise BadInput(f"{reference.label} has no model {wanted}", hint=f"its models are {', '.join(ours)}")
    return {name: (ours.get(name), theirs.get(name)) for name in ([wanted] if wanted else {**ours, **theirs})}


def _check_names(given: Mapping[str, Any], models: list[Program]) -> None:
    known = [name for program in models for name in input_by_name(program)]
    for name in sorted(given.keys() - known):
        listed = ", ".join(dict.fromkeys(value.name for program in models for value in program.user_inputs))
        hint = suggestion(name, known) or (f"its inputs are {listed}" if listed else "it takes no input")
        raise BadInput(f"{models[0].label} has no input {name}", hint=hint)
