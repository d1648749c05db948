"""Compare one model with its candidate, on one set of inputs after another."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from lowering import history
from lowering.bridge.interpreter import Outcome, RunError
from lowering.errors import BadInput, CannotLower
from lowering.ir.graph import Graph
from lowering.ir.program import Program
from lowering.sections import plural
from lowering.verification import closeness, culprit, inputs, shapes
from lowering.verification.candidate import Candidate
from lowering.verification.closeness import Tolerance
from lowering.verification.inputs import Case, Supply
from lowering.verification.pairing import Pair, Pairing
from lowering.verification.results import Comparison, Culprit, Verification
from lowering.verification.runner import Endless, Runner, check_weights

_MOST_LOSS = 0.5  # a file states its own error bound, and one near 1 would let any output pass
_SIZES_TRIED = 8
_JITTERS = 3
_HINT = "give it valid inputs with --inputs FILE.safetensors"


class Verifier:
    def __init__(self, reference: Program, candidate: Candidate, tolerance: Tolerance, deadline: float | None) -> None:
        self._reference, self._candidate, self._deadline = reference, candidate, deadline
        bound = abs(history.error_bound(candidate.program) - history.error_bound(reference))
        self._tolerance = tolerance._replace(error_bound=min(bound, _MOST_LOSS) if math.isfinite(bound) else 0)
        self._result = Verification(error_bound=self._tolerance.error_bound if self._tolerance.is_default else 0)
        self._pairing = Pairing(reference, candidate)
        self._unseen = dict.fromkeys(reference.graph.graphs())  # the graphs that no compared run has entered
        self._entered: set[Graph] = set()  # by the original's latest run

    def verify(self, named: Mapping[str, Any]) -> Verification:
        reference, candidate, result = self._reference, self._candidate, self._result
        check_weights(reference)
        if candidate.folder is None:
            check_weights(candidate.program)
        given = inputs.split_given(named, reference)
        for value in given.keys() & candidate.bound.keys():
            if not closeness.compare("", "", candidate.bound[value], given[value], Tolerance(0, 0)).ok:
                hint = f"leave {value.name} out of the inputs"
                raise BadInput(f"the lowered program is valid only for another value of {value.name}", hint=hint)
        supply = Supply(reference, given, candidate.bound, result.notes)
        case = self._try_inputs(supply)
        self._try_other_sizes(case)
        self._try_other_branches(supply.variants(case))
        if result.ok:
            self._check_strength(case)
        result.notes += self._pairing.notes()
        return result

    def _run(self, case: Case, **options: Any) -> Outcome:
        runner = Runner(self._deadline, **options)
        self._entered = runner.entered
        return runner.run(self._reference, [case.inputs[it] for it in self._reference.user_inputs])

    def _try_inputs(self, supply: Supply) -> Case:
        """Go on to seeded inputs while the original fails or shows too little. Return the last case compared."""
        first, used, failure = supply.first(), None, None
        for case in chain([first], supply.further(first)):
            try:
                expected = self._run(case)
            except RunError as error:
                failure = failure or error
                if isinstance(error, Endless):
                    break
                continue
            if failure and not used and first.label == inputs.SAMPLES:
                self._result.notes.append(f"the original fails on its own sample inputs: {_cause(failure)}")
            used = case
            self._compare(case, expected)
            is_telling = not self._weak(closeness.ZERO, closeness.NOT_FINITE) and not (case is first and supply.is_dull)
            if is_telling or not self._result.ok:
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

    def _try_other_sizes(self, case: Case) -> None:
        sizes = shapes.sizes_of(case.inputs)
        free = sorted(sizes.keys() - shapes.sizes_of(self._candidate.bound).keys())
        done: set[str] = set()
        for symbol in free:
            if symbol in done or not self._result.ok:
                continue
            for change in islice(shapes.other_sizes(self._reference, case.inputs, symbol, free), _SIZES_TRIED):
                resized = {value: shapes.resized(value, item, sizes | change) for value, item in case.inputs.items()}
                other = Case(" ".join(f"{name}={size}" for name, size in change.items()), resized)
                try:
                    expected = self._run(other)
                except RunError:
                    continue
                self._compare(other, expected)
                done.update(change)
                break
            else:
                self._result.notes.append(f"found no second value of the size {symbol} that the original accepts")

    def _try_other_branches(self, cases: Iterator[Case]) -> None:
        """A fault in a branch that no input takes would pass."""
        while self._unseen and self._result.ok and (case := next(cases, None)):
            with contextlib.suppress(RunError):
                expected = self._run(case)
                if not self._entered.isdisjoint(self._unseen) and all(map(closeness.is_finite, expected.outputs)):
                    self._compare(case, expected)
        missed = [it for it in self._unseen if it.owner and it.owner.graph not in self._unseen]
        if missed and self._result.ok and (owner := missed[0].owner):
            site, more = owner.site, f", nor {plural(len(missed) - 1, 'other subgraph')}" * (len(missed) > 1)
            where = ", ".join(filter(None, [site.module, site.line]))
            self._result.notes.append(
                f"no input tried runs {missed[0].name} of the node {site.node}{f' ({where})' * bool(where)}{more}"
            )

    def _compare(self, case: Case, expected: Outcome) -> None:
        """`expected` is of the original's latest run."""
        result, tolerance = self._result, self._tolerance
        self._unseen = {graph: None for graph in self._unseen if graph not in self._entered}
        try:
            pairs = self._pairing.pairs(case, expected, self._candidate.run(case.inputs, Runner(self._deadline)))
        except RunError as error:
            result.comparisons.append(Comparison(case.label, "the program", False, problem=f"fails ({_cause(error)})"))
            if site := next((problem.site for problem in error.problems if problem.site), None):
                result.culprit = Culprit(site, "b", cause="it fails here")
            return
        rows = [closeness.compare(case.label, it.name, it.expected, it.actual, tolerance) for it in pairs]
        failed = [row for row in rows if not row.ok]
        is_near = all(not row.problem and row.relative_error <= closeness.MOST_NOISE for row in failed)
        if failed and is_near and tolerance.is_default and not tolerance.error_bound:
            noise = list(self._jittered(case))
            rows = [
                row
                if row.ok
                else closeness.compare(
                    case.label, *pair[:3], tolerance, [it[row.name] for it in noise if row.name in it]
                )
                for row, pair in zip(rows, pairs, strict=True)
            ]
        result.comparisons += rows
        if wrong := [(row, pair) for row, pair in zip(rows, pairs, strict=True) if not row.ok]:
            row, pair = wrong[0]
            result.culprit = self._locate(case, [pair], math.inf if row.problem else row.relative_error)

    def _jittered(self, case: Case) -> Iterator[dict[str, Any]]:
        """What the original itself gives when it rounds otherwise: the measure of how well it is conditioned."""
        for seed in range(_JITTERS):
            with contextlib.suppress(RunError):
                yield self._pairing.named(self._run(case, jitter=seed))

    def _locate(self, case: Case, pairs: list[Pair], error: float) -> Culprit | None:
        candidate = self._candidate
        if candidate.folder is not None:
            return None
        ours, theirs = seen = culprit.traces(self._reference, candidate.program)
        self._run(case, observe=ours)
        candidate.run(case.inputs, Runner(self._deadline, observe=theirs))
        search = culprit.Search(self._reference, candidate.program, seen, error, self._tolerance.error_bound)
        return search.first_difference(value for pair in pairs for value in self._pairing.values_of(pair.name))

    def _weak(self, *kinds: str) -> dict[str, str]:
        """The outputs that have shown nothing so far, and why."""
        rows = self._result.comparisons
        telling = {row.name for row in rows if not row.weakness}
        return {row.name: row.weakness for row in rows if row.name not in telling and row.weakness in kinds}

    def _check_strength(self, case: Case) -> None:
        """Agreement that could not have been otherwise is no result. Of zeros, what they are made from is compared."""
        result, label = self._result, self._reference.label
        blank = self._weak(closeness.ZERO, closeness.NOT_FINITE, closeness.EMPTY)
        loose = self._weak(closeness.LOOSE)
        result.notes += (f"{name} is {why}, so its match says little" for name, why in (blank | loose).items())
        if loose or any(not row.weakness for row in result.comparisons):
            return
        if not blank:
            raise CannotLower(f"cannot verify: {label} has no output, and writes to no buffer or input")
        described = f"cannot verify: {', '.join(f'{name} is {why}' for name, why in blank.items())} in both programs"
        hint = "give inputs with --inputs FILE.safetensors, or weights, for which the outputs show something"
        if closeness.NOT_FINITE in blank.values() or self._candidate.folder is not None:
            raise CannotLower(described, hint=hint)
        if found := self._locate(case, [Pair(name, None, None) for name in blank], math.inf):
            raise CannotLower(f"{described}, though values differ {found}", hint=hint)


def _cause(error: RunError) -> str:
    reasons = [problem.reason for problem in error.problems if problem.site and not isinstance(error, Endless)]
    return ": ".join([error.message, *reasons[:1]])
