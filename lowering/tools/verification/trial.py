"""An original and its candidate, ready to be run on any case."""

from __future__ import annotations

from typing import Any

from lowering.bridge.interpreter import RunResult
from lowering.ir.graph import Graph
from lowering.ir.program import Program
from lowering.tools.verification import culprit
from lowering.tools.verification.candidate import Candidate
from lowering.tools.verification.closeness import Tolerance
from lowering.tools.verification.inputs import Case
from lowering.tools.verification.pairing import Pair, Pairing
from lowering.tools.verification.results import Culprit
from lowering.tools.verification.runner import Runner

Traces = tuple[culprit.Trace, culprit.Trace]


class Trial:
    """`options` are those of a `Runner`."""

    def __init__(self, reference: Program, candidate: Candidate, tolerance: Tolerance, deadline: float | None) -> None:
        self.reference, self.candidate, self.tolerance, self._deadline = reference, candidate, tolerance, deadline
        self.pairing = Pairing(reference, candidate)
        self.entered: set[Graph] = set()  # by the original's latest run

    def run_original(self, case: Case, **options: Any) -> RunResult:
        runner, order = Runner(self._deadline, **options), self.reference.user_inputs
        self.entered = runner.entered
        earlier = [[inputs[value] for value in order] for inputs in case.earlier]
        return runner.run(self.reference, [case.inputs[value] for value in order], earlier)

    def run_candidate(self, case: Case, expected: RunResult, **options: Any) -> list[Pair]:
        """Return each of its results beside the original's."""
        return self.pairing.pairs(case, expected, self.candidate.run(case, Runner(self._deadline, **options)))

    def trace(self, case: Case) -> Traces:
        """The values of both. A folder cannot be traced."""
        values = self.reference.graph.node_count + self.candidate.program.graph.node_count
        ours, theirs = culprit.Trace(values), culprit.Trace(values)
        self.run_original(case, observe=ours)
        self.candidate.run(case, Runner(self._deadline, observe=theirs))
        return ours, theirs

    def locate(self, seen: Traces, names: list[str], error: float) -> Culprit | None:
        """The first difference that these results depend on."""
        search = culprit.Search(self.reference, self.candidate.program, seen, error, self.tolerance.error_bound)
        return search.first_difference(value for name in names for value in self.pairing.values_of(name))
