"""The strategies that are worth a thought: all that some split leads to, upstream and downstream."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.memory import FragileMemory
from lowering.analysis.sharding.placements import Shard
from lowering.analysis.sharding.propagation import Propagation, Stop
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.ir.graph import Value

_MOST_SPLITS = 12  # of one value


class Choices:
    """What the propagation has chosen already is fixed. `admits` can rule a strategy out."""

    def __init__(
        self,
        run: Propagation,
        memory: FragileMemory,
        ranks: int,
        seeds: Iterable[tuple[Value, Shard]],
        admits: Callable[[Step, Strategy], bool],
    ) -> None:
        self._run, self._ranks, self._admits = run, ranks, admits
        rigid = {step: step.replicated for group in memory.rigid for step in memory.members(group)}
        self._fixed = {**run.chosen, **rigid}
        self.of = {step: {self._fixed.get(step, step.replicated): None} for step in run.flow.steps}
        self.stops: list[Stop] = []
        self._seen: dict[Value, set[Shard]] = {}
        self._pending = list(seeds)
        for step, strategy in self._fixed.items():
            self._spread(step, strategy)
        for value, shard in self._pending:
            seen = self._seen.setdefault(value, set())
            if shard not in seen and len(seen) < _MOST_SPLITS:
                seen.add(shard)
                for step, port in (run.flow.sources[value], *run.flow.users[value]):
                    self._offer(step, port, value, shard)

    def _spread(self, step: Step, strategy: Strategy) -> None:
        self._pending += (pair for pair in zip(step.ports, strategy, strict=True) if isinstance(pair[1], Shard))  # type: ignore[misc]

    def _offer(self, step: Step, port: int, value: Value, shard: Shard) -> None:
        if step in self._fixed or step.role is Role.INPUT or step.rule is None or port in step.rule.unread:
            return
        if strategy := self._run.follow(step, port, shard):
            if strategy not in self.of[step] and self._admits(step, strategy):
                self.of[step][strategy] = None
                self._spread(step, strategy)
        elif count := step.rule.obstacle(port, shard):
            self.stops.append(Stop(step, port, shard))
            by_heads = shard._replace(units=count if count % self._ranks else self._ranks)
            if count > self._ranks and by_heads.fits(value.tensor.shape):
                self._pending.append((value, by_heads))
