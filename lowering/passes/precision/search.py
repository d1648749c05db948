"""Narrow all that can be, measure the error, and give float32 back to as little as the budget needs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from lowering.bridge.interpreter import RunError
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Node
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.precision import kinds, positions, preparing, running
from lowering.passes.precision.literals import LARGEST, is_float
from lowering.passes.precision.rewriter import Rewriter
from lowering.rewrite.sample_call import read_call
from lowering.support.sections import plural

Unit = tuple[str, ...]  # the names of nodes that stay wide together
_MARGIN = 0.5  # of the budget, which the inputs at hand may use up
_MOST_TRIALS = 32
_FOR_BUDGET = "the budget needs it"
_REDUCING = families.NORMS | families.SOFTMAXES | families.SUMS | families.aten("cumsum var std logsumexp log_softmax")


class Trial(NamedTuple):
    program: Program
    rewriter: Rewriter
    error: float


class Search:
    def __init__(self, program: Program, narrow: DType, inputs: Path | None, *, has_islands: bool) -> None:
        self._program, self._narrow, self._has_islands = replace(program, others=[]).copy(), narrow, has_islands
        self._inputs = read_call(program, inputs)
        preparing.prepare(self._program)
        self._ranges = running.Ranges(self._program, self._inputs)
        if preparing.scale_norms_by_row(self._program, self._ranges, LARGEST[narrow]):
            self._ranges = running.Ranges(self._program, self._inputs)
        self._pinned = {node.name: "positions need float32" for node in positions.find_nodes(self._program)}
        self._trials = 0

    def run(self, budget: float) -> Trial:
        best = self._try(())
        if not self._has_islands:
            self._refuse_islands(best, budget)
        elif best.error > budget * _MARGIN:
            return self._widen(budget * _MARGIN)
        return best

    def _try(self, units: Iterable[Unit]) -> Trial:
        self._trials += 1
        pinned = {name: _FOR_BUDGET for unit in units for name in unit}
        while True:
            program = self._program.copy()
            rewriter = Rewriter(program, self._narrow, self._ranges, pinned | self._pinned).run()
            try:
                return Trial(program, rewriter, running.measure_error(program, self._inputs, self._ranges.results))
            except RunError as error:
                ops = {problem.site.op for problem in error.problems if problem.site}
                lacking = [
                    node.name for node in self._program.graph if node.site.op in ops and node.name not in self._pinned
                ]
                if not lacking:
                    raise
                self._pinned |= dict.fromkeys(lacking, f"it has no {self._narrow} kernel")

    def _widen(self, goal: float) -> Trial:
        """By bisection, find the last unit that is needed, and then in turn the others, while the trials last."""
        needed, rest = list[Unit](), self._list_units()
        best = self._try(rest)
        while rest and self._trials < _MOST_TRIALS:
            failing, passing = -1 if needed else 0, len(rest)
            while passing - failing > 1:
                count = 0 if failing < 0 else (failing + passing) // 2
                if (trial := self._try([*needed, *rest[:count]])).error <= goal:
                    best, passing = trial, count
                else:
                    failing = count
            if not passing:
                break
            # After the first, the search goes on from the other end, where the units that it passed over lie.
            needed, rest = [*needed, rest[passing - 1]], rest[: passing - 1] if needed else rest[: passing - 1][::-1]
        return best

    def _list_units(self) -> list[Unit]:
        """A product, or what one module does between products. The likeliest to matter come first, products last."""
        nodes = [node for node in self._program.graph if any(map(is_float, node.results))]
        runs = groupby(nodes, lambda node: node if node.packet in kinds.MATRIX_WORK else node.modules)
        units = [list(run) for _, run in runs]

        def rank(unit: list[Node]) -> tuple[bool, bool, float]:
            peak = max(self._ranges.peaks[value.name] for node in unit for value in node.results if is_float(value))
            return unit[0].packet in kinds.MATRIX_WORK, all(node.packet not in _REDUCING for node in unit), -peak

        return [tuple(node.name for node in unit) for unit in sorted(units, key=rank)]

    def _refuse_islands(self, trial: Trial, budget: float) -> None:
        islands, why = trial.rewriter.islands, ""
        if not islands and trial.error > budget:
            islands, why = self._widen(budget).rewriter.islands, f": the error would be {trial.error:.2g}"
        if islands:
            problems = [Problem(f"{node.site.op}: {reason}", node.site) for node, reason in islands.items()]
            hint = "with fixed sizes, position tables are computed now; or allow islands, or raise the budget"
            raise CannotLower(
                f"{plural(len(islands), 'node')} cannot do without float32{why}", problems=problems, hint=hint
            )
