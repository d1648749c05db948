"""Compare one model with its candidate, on one set of inputs after another."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from lowering.bridge.interpreter import RunError, RunResult
from lowering.errors import BadInput, CannotLower
from lowering.support.sections import plural
from lowering.tools.verification import closeness, inputs, shapes
from lowering.tools.verification.closeness import Noise
from lowering.tools.verification.conditioning import measure_noise
from lowering.tools.verification.draws import find_untold
from lowering.tools.verification.inputs import Case, Supply
from lowering.tools.verification.pairing import Pair
from lowering.tools.verification.results import Comparison, Culprit, Verification
from lowering.tools.verification.runner import Endless, check_weights
from lowering.tools.verification.sizes import DerivedSizes, other_sizes
from lowering.tools.verification.trial import Trial

_SIZES_TRIED = 8
_HINT = "give it valid inputs with --inputs FILE.safetensors"


class Verifier:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._reference, self._candidate = trial, trial.reference, trial.candidate
        self._result = Verification(error_bound=trial.tolerance.error_bound if trial.tolerance.is_default else 0)
        self._unseen = dict.fromkeys(trial.reference.graph.graphs())  # the graphs that no compared run has entered
        self._has_state = False  # whether the original writes to a weight
        self._untold: dict[str, None] = {}  # the results that differ, and may do so by their random numbers alone

    def verify(self, named: Mapping[str, Any]) -> Verification:
        reference, candidate, result = self._reference, self._candidate, self._result
        check_weights(reference)
        if candidate.folder is None:
            check_weights(candidate.program)
        given = inputs.split_given(named, reference)
        for value in given.keys() & candidate.bound.keys():
            if not closeness.is_same(candidate.bound[value], given[value]):
                hint = f"leave {value.name} out of the inputs"
                raise BadInput(f"the lowered program is valid only for another value of {value.name}", hint=hint)
        supply = Supply(reference, given, candidate.bound, result.notes, candidate.sizes)
        case = self._try_inputs(supply)
        self._try_second_call(supply.second_calls(case))
        self._try_other_sizes(case)
        self._try_other_branches(supply.variants(case))
        if result.ok:
            self._refuse_untold()
            self._check_strength(case)
        result.notes += self._trial.pairing.notes()
        return result

    def _try_inputs(self, supply: Supply) -> Case:
        """Go on to seeded inputs while the original fails or shows too little. Return the last case compared."""
        first, used, failure = supply.first(), None, None
        for case in chain([first], supply.further(first)):
            try:
                expected = self._trial.run_original(case)
            except RunError as error:
                failure = failure or error
                if isinstance(error, Endless):
                    break
                continue
            if failure and not used and first.label == inputs.SAMPLES:
                self._result.notes.append(f"the original fails on its own sample inputs: {_describe_cause(failure)}")
            used = case
            self._compare(case, expected)
            is_blank = self._find_weak_outputs(closeness.ZERO, closeness.NOT_FINITE)
            if not self._result.ok or not (is_blank or (case is first and supply.is_dull)):
                break
        if used is None:
            assert failure is not None
            message = f"cannot verify: {self._reference.label} fails on {first.label}"
            problems = failure.problems
            if isinstance(failure, Endless):
                message, problems = f"{message}: {failure.message}", problems[:0]
            raise CannotLower(message, problems=problems, hint=failure.hint or _HINT) from failure
        if failure and used is not first and (dull := supply.dull_inputs(used)):
            self._result.notes.append(f"the original accepts seeded inputs only with one value in {', '.join(dull)}")
        return used

    def _try_second_call(self, cases: Iterator[Case]) -> None:
        """A program that writes its state rightly may still not read it."""
        if not (self._has_state and self._result.ok):
            return
        if (second := next(filter(self._try_case, cases), None)) is None:
            self._result.notes.append("the original fails on a second call, so only the first is compared")
        elif self._candidate.state and self._result.ok:
            self._try_case(Case(inputs.THIRD_CALL, second.earlier[0], (*second.earlier, second.inputs)))

    def _try_case(self, case: Case) -> bool:
        """Compare the two, and return true, unless the original fails."""
        try:
            expected = self._trial.run_original(case)
        except RunError:
            return False
        self._compare(case, expected)
        return True

    def _try_other_sizes(self, case: Case) -> None:
        """A near size for each dynamic dimension, and then further ones until every derived size has moved."""
        result, sizes = self._result, shapes.sizes_of(case.inputs)
        free = sorted(sizes.keys() - shapes.sizes_of(self._candidate.bound).keys() - self._candidate.sizes.keys())
        if not free:
            return
        derived = DerivedSizes(self._reference, case.inputs)

        def try_first(changes: Iterator[shapes.Sizes]) -> shapes.Sizes:
            possible = (change for change in changes if self._candidate.has_room_for(sizes | change))
            for change in islice(possible, _SIZES_TRIED):
                resized = {value: shapes.resized(value, item, sizes | change) for value, item in case.inputs.items()}
                if self._try_case(Case(" ".join(f"{name}={size}" for name, size in change.items()), resized)):
                    derived.mark_tried(change)
                    return change
            return {}

        done: set[str] = set()
        for symbol in free:
            if symbol in done or not result.ok:
                continue
            group = try_first(other_sizes(self._reference, case.inputs, symbol, free))
            while result.ok and (change := try_first(derived.changes(group or [symbol]))):
                group = change
            done.update(group)
            if not group:
                takers = "both accept" if self._candidate.limits_sizes else "the original accepts"
                result.notes.append(f"found no second value of the size {symbol} that {takers}")
            elif result.ok and (missed := derived.missed(group)):
                result.notes.append(f"no size tried changes {missed}; --inputs can give one that does")

    def _try_other_branches(self, cases: Iterator[Case]) -> None:
        """A fault in a branch that no input takes would pass."""
        while self._unseen and self._result.ok and (case := next(cases, None)):
            with contextlib.suppress(RunError):
                expected = self._trial.run_original(case)
                if not self._trial.entered.isdisjoint(self._unseen) and all(map(closeness.is_finite, expected.outputs)):
                    self._compare(case, expected)
        missed = [graph for graph in self._unseen if graph.owner and graph.owner.graph not in self._unseen]
        if missed and self._result.ok and (owner := missed[0].owner):
            site = owner.site
            where = ", ".join(filter(None, [site.module, site.line]))
            node = f"{site.node} ({where})" if where else site.node
            more = f", nor {plural(len(missed) - 1, 'other subgraph')}" if missed[1:] else ""
            self._result.notes.append(f"no input tried runs {missed[0].name} of the node {node}{more}")

    def _compare(self, case: Case, expected: RunResult) -> None:
        """`expected` is of the original's latest run."""
        result, tolerance = self._result, self._trial.tolerance
        self._unseen = {graph: None for graph in self._unseen if graph not in self._trial.entered}
        self._has_state |= not self._reference.weights.keys().isdisjoint(expected.mutated)
        try:
            pairs = self._trial.run_candidate(case, expected)
        except RunError as error:
            problem = f"fails ({_describe_cause(error)})"
            result.comparisons.append(Comparison(case.label, "the program", False, problem=problem))
            if site := next((cause.site for cause in error.problems if cause.site), None):
                result.culprit = Culprit(site, "b", cause="it fails here")
            return

        def judge(pair: Pair, noise: Noise | None = None) -> Comparison:
            if pair.problem:
                return Comparison(case.label, pair.name, False, problem=pair.problem)
            return closeness.compare(case.label, pair.name, pair.expected, pair.actual, tolerance, noise)

        rows = {pair.name: judge(pair) for pair in pairs}
        off = [pair for pair in pairs if not rows[pair.name].ok and not rows[pair.name].problem]
        if off and tolerance.is_default:
            noises = measure_noise(self._trial, case, off, [rows[pair.name].relative_error for pair in off])
            rows |= {pair.name: judge(pair, noises[pair.name]) for pair in off}
        untold = find_untold(self._trial, case, [pair for pair in pairs if not rows[pair.name].ok])
        self._untold |= dict.fromkeys(untold)
        result.comparisons += (row for name, row in rows.items() if name not in untold)
        if wrong := [pair for pair in pairs if not rows[pair.name].ok and pair.name not in untold]:
            row = rows[wrong[0].name]
            result.culprit = self._locate(case, [row.name], math.inf if row.problem else row.relative_error)

    def _refuse_untold(self) -> None:
        if self._untold:
            matching = dict.fromkeys(row.name for row in self._result.comparisons if row.name not in self._untold)
            rest = f"; the rest agrees ({', '.join(matching)})" if matching else ""
            raise CannotLower(
                f"cannot verify: nothing can be told of {', '.join(self._untold)}, "
                f"since the programs draw their random numbers in different ways{rest}",
                hint="verify an export without random ops: in eval mode, or with the noise as an input",
            )

    def _locate(self, case: Case, names: list[str], error: float) -> Culprit | None:
        return None if self._candidate.is_opaque else self._trial.locate(self._trial.trace(case), names, error)

    def _find_weak_outputs(self, *kinds: str) -> dict[str, str]:
        """The outputs that have shown nothing so far, and why."""
        rows = self._result.comparisons
        telling = {row.name for row in rows if not row.weakness}
        return {row.name: row.weakness for row in rows if row.name not in telling and row.weakness in kinds}

    def _check_strength(self, case: Case) -> None:
        """Refuse a match that no fault could have broken. If the outputs are zeros, compare the values before them."""
        result, label = self._result, self._reference.label
        blank = self._find_weak_outputs(closeness.ZERO, closeness.NOT_FINITE, closeness.EMPTY)
        loose = self._find_weak_outputs(closeness.LOOSE, closeness.NOISE)
        result.notes += (f"{name} is {why}, so its match says little" for name, why in (blank | loose).items())
        if loose or any(not row.weakness for row in result.comparisons):
            return
        if not blank:
            raise CannotLower(f"cannot verify: {label} has no output, and writes to no buffer or input")
        described = f"cannot verify: {', '.join(f'{name} is {why}' for name, why in blank.items())} in both programs"
        hint = "give inputs with --inputs FILE.safetensors, or weights, for which the outputs show something"
        if closeness.NOT_FINITE in blank.values() or self._candidate.is_opaque:
            raise CannotLower(described, hint=hint)
        if found := self._locate(case, list(blank), math.inf):
            raise CannotLower(f"{described}, though values differ {found}", hint=hint)


def _describe_cause(error: RunError) -> str:
    reasons = [problem.reason for problem in error.problems if problem.site and not isinstance(error, Endless)]
    return ": ".join([error.message, *reasons[:1]])
