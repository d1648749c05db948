"""A mixed integer program over variables that are not negative, solved by HiGHS."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

_MOST_NODES = 2_000  # of branch and bound. A limit in seconds would make the plan depend on the machine.


class Sum(defaultdict[int, float]):
    """A coefficient for each variable."""

    def __init__(self, terms: Mapping[int, float] = {}) -> None:
        super().__init__(float, terms)

    def add(self, variables: Iterable[int], factor: float = 1) -> Sum:
        for variable in variables:
            self[variable] += factor
        return self

    def absorb(self, other: Mapping[int, float], factor: float = 1) -> Sum:
        for variable, coefficient in other.items():
            self[variable] += coefficient * factor
        return self

    def at(self, solution: list[float]) -> float:
        return sum(solution[variable] * coefficient for variable, coefficient in self.items())


class IntegerProgram:
    def __init__(self) -> None:
        self._is_binary: list[bool] = []
        self._rows: dict[tuple[tuple[tuple[int, float], ...], float, float], None] = {}  # a repeated row counts once

    def add_variable(self, *, is_binary: bool = False) -> int:
        self._is_binary.append(is_binary)
        return len(self._is_binary) - 1

    def require(self, terms: Mapping[int, float], least: float = -math.inf, most: float = math.inf) -> None:
        self._rows[tuple(sorted(term for term in terms.items() if term[1])), least, most] = None

    def minimize(self, costs: Mapping[int, float]) -> list[float] | None:
        """The value of each variable; None if no solution was found."""
        import highspy

        model, rows = highspy.HighsLp(), list(self._rows)
        count = model.num_col_ = len(self._is_binary)
        model.num_row_ = len(rows)
        model.col_cost_, model.col_lower_ = [costs.get(at, 0.0) for at in range(count)], [0.0] * count
        model.col_upper_ = [1.0 if is_binary else math.inf for is_binary in self._is_binary]
        model.integrality_ = [highspy.HighsVarType(int(is_binary)) for is_binary in self._is_binary]
        model.row_lower_, model.row_upper_ = [row[1] for row in rows], [row[2] for row in rows]
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = list(accumulate((len(row[0]) for row in rows), initial=0))
        matrix.index_ = [variable for row in rows for variable, _ in row[0]]
        matrix.value_ = [coefficient for row in rows for _, coefficient in row[0]]
        solver = highspy.Highs()  # type: ignore[no-untyped-call]
        settings = {"output_flag": False, "threads": 1, "mip_rel_gap": 1e-7, "mip_max_nodes": _MOST_NODES}
        for name, setting in settings.items():
            solver.setOptionValue(name, setting)
        solver.passModel(model)
        solver.run()
        is_feasible = solver.getInfo().primal_solution_status == int(highspy.SolutionStatus.kSolutionStatusFeasible)
        return list(solver.getSolution().col_value) if is_feasible else None
