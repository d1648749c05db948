"""From a few fixed strategies to a placement for every value, on every axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.memory import FragileMemory
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import REPLICATED, Placements
from lowering.analysis.sharding.propagation import Propagation, Stop, Strategies
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program

ALIAS = "aten.alias.default"
_ATTEMPTS = 3  # at splitting memory that is written in place, before all of it is kept whole


@dataclass
class Seeds:
    """What is fixed on one axis before propagation."""

    fixed: Strategies = field(default_factory=dict)
    replicated: list[Step] = field(default_factory=list)  # marks that flow back to their producers
    # Each adds to `fixed`, through the propagation that it is given, once the earlier axes are complete.
    extend: list[Callable[[Propagation], None]] = field(default_factory=list)


def add_alias(value: Value) -> Node:
    """Put a node between a computed value and its users, so that the two sides can have different placements."""
    assert value.producer is not None
    node = value.graph.add(ALIAS, {"self": value}, value.type, before=value.producer.next, like=value.producer)
    for user in [user for user in value.uses if user is not node]:
        user.replace_operand(value, node.result)
    return node


class Completion:
    """`optional` are alias nodes that may go again where they turn out to change no placement."""

    def __init__(self, program: Program, mesh: Mesh, optional: Sequence[Node] = ()) -> None:
        self.mesh = mesh
        self.flow = Flow(program)
        self.memory = FragileMemory(self.flow)
        # A root of written memory is resharded once, here, and not for each of its users.
        self._gates = [add_alias(value) for value in self.memory.roots()]
        if self._gates:
            self.flow = Flow(program)
            self.memory = FragileMemory(self.flow)
        self._optional = [*optional, *self._gates]
        self.axes: list[Strategies] = [{} for _ in mesh.sizes]
        self.stops: list[list[Stop]] = [[] for _ in mesh.sizes]
        self.pipeline: int | None = None  # the axis whose ranks are stages
        self.overruled: dict[Step, None] = {}  # fixed steps that had to be replicated
        self.restrided: set[Value] = set()  # values that must lie in memory as they do on one device

    def solve(self, seeds: Sequence[Seeds], last: Sequence[int] = ()) -> None:
        """The axes are completed in their order, but for those that are to come `last`."""
        self.axes, self.overruled = [{} for _ in self.mesh.sizes], {}
        order = [*(axis for axis in range(len(seeds)) if axis not in last), *last]
        for position, axis in enumerate(order):
            if self.mesh.sizes[axis] > 1:
                done = self._solve_axis(seeds[axis], [*self.axes, *(seeds[at].fixed for at in order[position + 1 :])])
                self.axes[axis], self.stops[axis] = done.chosen, done.stops
        rigid = [gate for gate in self._gates if self.memory.group(gate.result) in self.memory.rigid]
        self.restrided = {gate.result for gate in rigid}
        self._drop_idle_aliases()

    def _solve_axis(self, seed: Seeds, others: Sequence[Mapping[Step, Strategy]]) -> Propagation:
        memory, start = self.memory, Propagation(self.flow, {}, self.axes)
        for step, strategy in seed.fixed.items():
            if start.allows(step, strategy):
                start.chosen[step] = strategy
            else:
                self.overruled[step] = None
        for extend in seed.extend:
            extend(Propagation(self.flow, start.chosen, others))
        whole, attempt = set(memory.rigid), 0
        while True:
            forced = {step: step.replicated for group in whole for step in memory.members(group)}
            fixed = {**start.chosen, **forced}
            run = Propagation(self.flow, dict(fixed), others)
            run.forward()
            for step in seed.replicated:
                run.replicate_upstream(step, fixed)
            run.backward(list(run.chosen))
            broken = {
                group
                for group, links in memory.links.items()
                if group not in whole
                and any(run.wanted(step, port) != run.placement(step.operands[port]) for step, port in links)
            }
            if not broken:
                break
            attempt += 1
            whole |= broken if attempt < _ATTEMPTS else set(memory.links)
        self.overruled |= {step: None for step, marked in seed.fixed.items() if forced.get(step, marked) != marked}
        for step, weight in self.flow.stored_in.items():
            run.chosen[step] = (run.placement(weight),)
        return run

    def at(self, step: Step, port: int) -> Placements | None:
        """The placements of a step's port; None for an operand that is taken as it is."""
        if step.rule and port in step.rule.unread and step.role is not Role.WRITE_BACK:
            return None
        return tuple((chosen[step][port] or REPLICATED) if step in chosen else REPLICATED for chosen in self.axes)

    def of(self, value: Value) -> Placements:
        placements = self.at(*self.flow.sources[value])
        assert placements is not None
        return placements

    def held(self, value: Value) -> Placements:
        """What a rank really has. It is given every input whole."""
        is_given = self.flow.producer(value).role is Role.INPUT
        return (REPLICATED,) * len(self.axes) if is_given else self.of(value)

    def _drop_idle_aliases(self) -> None:
        flow, dropped = self.flow, set()
        for step in sorted((flow.calls[node] for node in self._optional), key=lambda step: step.index):
            source, result = step.operands[0], step.results[0]
            if self.of(source) != self.of(result):
                continue
            for user, port in flow.users[result]:
                user.operands[port] = source
            flow.users[source] += flow.users.pop(result)
            if result in self.restrided:
                self.restrided.remove(result)
                self.restrided.add(source)
            result.replace_uses(source)
            result.graph.remove(step.node)
            del flow.sources[result], flow.calls[step.node]
            dropped.add(step)
        if dropped:
            flow.steps = [step for step in flow.steps if step not in dropped]
            flow.users = {value: [use for use in uses if use[0] not in dropped] for value, uses in flow.users.items()}
