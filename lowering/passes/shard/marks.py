"""The strategies that a user's marks fix. Each remembers its mark, so that a contradiction can name both."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.analysis.sharding.completion import Seeds
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import Placement, Shard, describe, is_split
from lowering.analysis.sharding.propagation import Strategies
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.errors import BadInput, Problem
from lowering.ir.graph import Value


class Marks:
    def __init__(self, flow: Flow, mesh: Mesh) -> None:
        self.flow, self.mesh = flow, mesh
        self.seeds = [Seeds() for _ in mesh.sizes]
        self.origins: dict[tuple[int, Step], Problem] = {}
        self.ignored: list[Problem] = []

    def fix(self, axis: int, step: Step, strategy: Strategy, origin: Problem, into: Strategies | None = None) -> None:
        """`into` is the running propagation's choice, for a mark that is resolved once the earlier axes are."""
        fixed = self.seeds[axis].fixed
        if fixed.setdefault(step, strategy) != strategy:
            ranks = self.mesh.sizes[axis]
            pairs = ((self.origins[axis, step], fixed[step]), (origin, strategy))
            said = [Problem(f"{by.reason} gives {describe(got[-1], ranks)}", by.site) for by, got in pairs if got[-1]]
            message = f"two marks on {self._name(step)} contradict each other on the axis {self.mesh.names[axis]}"
            raise BadInput(message, problems=said)
        self.origins.setdefault((axis, step), origin)
        if into is not None:
            into[step] = strategy

    def place(self, value: Value, placements: Mapping[str, Placement], origin: Problem) -> None:
        """Make the step that defines a value give it in these placements."""
        step, port = self.flow.sources[value]
        for name, placement in placements.items():
            strategy = step.replicated
            if isinstance(placement, Shard):
                if not (found := step.rule and step.rule.follow(port, placement)):
                    self.ignored.append(Problem(f"{origin.reason} is on a value that cannot be split", origin.site))
                    continue
                strategy = found
            self.fix(self.mesh.names.index(name), step, strategy, origin)

    def splits_on(self, axis: int) -> bool:
        return any(map(is_split, self.seeds[axis].fixed.values()))

    def _name(self, step: Step) -> str:
        value = step.results[0]
        if step.role is Role.WEIGHT:
            return self.flow.program.inputs[value].target
        return f"the result of {step.node.module}" if step.role is Role.CALL and step.node.module else value.name
