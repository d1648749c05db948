"""How a program, as it is now, fits a target. A model repeats its calls, so each distinct one is judged once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from lowering.analysis.dependence import Dependence
from lowering.ir.graph import Arg, Node, Value
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.targets.target import Target

T = TypeVar("T")

# The facts in which two equal calls can differ.
OF_NEIGHBOURS = frozenset(
    "blind expanded strided reduced fragile chained masked unread multi_query square weight_only unfused".split()
)


class Fit(NamedTuple):
    program: Program
    target: Target
    objections: dict[Node, str]  # of each node that the target does not take: why, to follow the target's name
    analyses: dict[Hashable, Any]  # shared with the program's fits to other targets

    def analyse(self, analysis: Callable[[Program], T]) -> T:
        """`analysis(program)`, worked out once for all targets."""
        if analysis not in self.analyses:
            self.analyses[analysis] = analysis(self.program)
        return cast(T, self.analyses[analysis])

    def takes(self, dtype: DType) -> bool:
        return self.target.limits.dtypes is None or dtype in self.target.limits.dtypes


class Calls:
    """A program's nodes, grouped by all that a target can mind. It holds until the program is edited."""

    def __init__(self, program: Program) -> None:
        self._program, self._is_computed = program, Dependence(program).is_computed
        first: dict[Hashable, Node] = {}
        self._first_alike = {node: first.setdefault(self._identify_call(node), node) for node in program.graph.walk()}
        self._distinct = list(first.values())
        self._analyses: dict[Hashable, Any] = {}

    def fit(self, target: Target) -> Fit:
        reasons = {node: target.objection(node, self._is_computed) for node in self._distinct}
        placed = {op for op in {node.op for node in self._distinct} if _minds_neighbours(target, op)}
        objections = {}
        for node, first in self._first_alike.items():
            if reason := target.objection(node, self._is_computed) if node.op in placed else reasons[first]:
                objections[node] = reason
        return Fit(self._program, target, objections, self._analyses)

    def _identify_call(self, node: Node) -> Hashable:
        arguments = [(argument.name, self._identify(argument.value)) for argument in node.arguments]
        return node.op, *arguments, *[id(value.type) for value in node.results]

    def _identify(self, arg: Arg) -> Hashable:
        """Equal types that were read from a file are one object. A literal has its class, since 1 == 1.0 == True."""
        if type(arg) is Value:
            return id(arg.type), self._is_computed(arg)
        if type(arg) is tuple:
            return tuple(map(self._identify, arg))
        return type(arg).__name__, arg if isinstance(arg, Hashable) else id(arg)


def _minds_neighbours(target: Target, op: str) -> bool:
    own = target.ops and (target.ops.get(op) or target.ops.get(op.rpartition(".")[0]))
    forms = (*target.limits.refuses, *(own.refuses if own else ()), *target.banned_forms(op))
    return any(form & OF_NEIGHBOURS for form in forms)
