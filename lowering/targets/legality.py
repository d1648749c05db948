"""Hold a program's nodes against a target."""

from __future__ import annotations

from lowering.analysis.dependence import Dependence
from lowering.errors import Problem
from lowering.ir.graph import Node
from lowering.ir.program import Program
from lowering.targets.target import Target


class Legality:
    """It stays true while the graph is edited, and takes the nodes of a rule's template too."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self.dependence = Dependence(program)

    def objection(self, node: Node) -> str:
        """A sentence that says why the target does not take the node; empty if it does."""
        reason = self._target.objection(node, self.dependence.is_computed)
        return f"{self._target.name} {reason}" if reason else ""

    def is_legal(self, node: Node) -> bool:
        return not self._target.objection(node, self.dependence.is_computed)

    def problems(self) -> dict[Node, Problem]:
        """One for each node that is not legal."""
        objections = ((node, self.objection(node)) for node in self._program.graph.walk())
        return {node: Problem(reason, node.site) for node, reason in objections if reason}
