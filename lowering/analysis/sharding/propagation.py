"""Complete the placements along one mesh axis.

Forward, a split goes wherever a rule lets it. Backward, it goes into a producer only if all that read the
results want it, so that it adds no collective (but see `_chooses_scales`). That leaves nothing new to send
forward: one sweep each way reaches the fixed point.
"""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placement, Shard, can_combine
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.ir.graph import Value

Strategies = MutableMapping[Step, Strategy]


class Stop(NamedTuple):
    """A split that a step's rule could not carry on."""

    step: Step
    port: int
    shard: Shard


def _chooses_scales(step: Step) -> bool:
    """Dynamic quantization reads whole rows before every layer. Without a gather for that, no layer could be split."""
    return step.role is Role.CALL and ".choose_qparams" in step.node.op


class Propagation:
    """A step that has no entry in `chosen` is replicated. `others` are the other axes' strategies."""

    def __init__(self, flow: Flow, chosen: Strategies, others: Sequence[Mapping[Step, Strategy]] = ()) -> None:
        self.flow, self.chosen, self._others = flow, chosen, others
        self.stops: list[Stop] = []

    def trial(self) -> tuple[Propagation, Strategies]:
        """A propagation that leaves this one as it is, and what it chooses."""
        added: Strategies = {}
        return Propagation(self.flow, ChainMap(added, self.chosen), self._others), added

    def placement(self, value: Value) -> Placement:
        step, port = self.flow.sources[value]
        return (self.chosen[step][port] or REPLICATED) if step in self.chosen else REPLICATED

    def wanted(self, step: Step, port: int) -> Placement | None:
        if step in self.chosen:
            return self.chosen[step][port]
        return None if step.rule and port in step.rule.unread else REPLICATED

    def allows(self, step: Step, strategy: Strategy) -> bool:
        return all(all(map(can_combine, strategy, other[step])) for other in self._others if step in other)

    def follow(self, step: Step, port: int, shard: Shard) -> Strategy | None:
        strategy = step.rule.follow(port, shard) if step.rule else None
        return strategy if strategy and self.allows(step, strategy) else None

    def forward(self) -> None:
        for step in self.flow.steps:
            if step in self.chosen:
                continue
            held = [self.placement(value) for value in step.operands]
            splits = [Stop(step, at, have) for at, have in enumerate(held) if isinstance(have, Shard)]
            splits = [stop for stop in splits if self.wanted(step, stop.port)]
            options: dict[Strategy, None] = {}
            for stop in splits:
                if not any(option[stop.port] == stop.shard for option in options) and (found := self.follow(*stop)):
                    options[found] = None
            if options:
                self.chosen[step] = min(options, key=lambda option: self._traffic(step, held, option))
            else:
                self.stops += splits

    def _traffic(self, step: Step, held: Sequence[Placement], strategy: Strategy) -> int:
        """Bytes that a strategy would send, at the sample's sizes."""
        moved = (
            value
            for value, have, want in zip(step.operands, held, strategy, strict=False)
            if isinstance(have, Shard) and want not in (None, have) and self.flow.producer(value).role is not Role.INPUT
        )
        summed = (value for port, value in enumerate(step.results, len(held)) if strategy[port] is PARTIAL)
        return sum(value.tensor.nbytes for value in (*moved, *summed))

    def backward(self, starts: Iterable[Step], may_enter: Callable[[Step], bool] = lambda step: True) -> None:
        """Carry upstream the splits that these steps want of their operands."""
        pending: list[int] = []
        seen: set[Step] = set()

        def ask(step: Step) -> None:
            for value, want in zip(step.operands, self.chosen[step], strict=False):
                if isinstance(want, Shard) and (producer := self.flow.producer(value)) not in seen:
                    seen.add(producer)
                    heapq.heappush(pending, -producer.index)

        for step in starts:
            ask(step)
        while pending:
            step = self.flow.steps[-heapq.heappop(pending)]
            if step not in self.chosen and may_enter(step) and (strategy := self._as_wanted(step)):
                self.chosen[step] = strategy
                ask(step)

    def _as_wanted(self, step: Step) -> Strategy | None:
        wants: dict[int, Shard] = {}
        for port, value in enumerate(step.results, len(step.operands)):
            for user in self.flow.users[value]:
                want = self.wanted(*user)
                if want is REPLICATED and _chooses_scales(user[0]):
                    continue
                if want and not (isinstance(want, Shard) and wants.setdefault(port, want) == want):
                    return None
        for port, shard in wants.items():
            if (strategy := self.follow(step, port, shard)) is None:
                self.stops.append(Stop(step, port, shard))
                break
            if all(strategy[port] == want for port, want in wants.items()):
                return strategy
        return None

    def replicate_upstream(self, step: Step, fixed: Mapping[Step, Strategy]) -> None:
        """Make the producers of a step's operand replicated too, for as long as that sends no more bytes."""
        value = step.operands[0]
        while isinstance(self.placement(value), Shard):
            producer = self.flow.producer(value)
            readers = [user for result in producer.results for user in self.flow.users[result] if self.wanted(*user)]
            split = [operand for operand in producer.operands if self.placement(operand) is not REPLICATED]
            if producer in fixed or len(readers) > 1 or len(split) != 1:
                return
            if self.flow.producer(split[0]).role is Role.WEIGHT or split[0].tensor.nbytes > value.tensor.nbytes:
                return
            self.chosen[producer], value = producer.replicated, split[0]
