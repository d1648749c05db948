"""What is searched for on an axis of the model, and on one of the context."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from lowering.analysis.sharding import machine
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.extents import product
from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.placements import Shard, split_of
from lowering.analysis.sharding.propagation import Propagation, Stop, Strategies
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.errors import CannotLower
from lowering.ir.graph import Value
from lowering.ir.ops import families
from lowering.passes.shard.layers import Layers
from lowering.passes.shard.search.choices import Choices
from lowering.passes.shard.search.problem import Problem
from lowering.passes.shard.search.solver import Sum
from lowering.passes.shard.weights import Weights

SLACK = 1.01  # of the first aim, so that no collective is added for a row or two


class Search:
    """Each method is to be a seed's `extend`. It fixes every step."""

    def __init__(self, completion: Completion, axis: int) -> None:
        self._completion, self._flow, self._ranks = completion, completion.flow, completion.mesh.sizes[axis]
        self._layers = Layers(self._flow)
        self.stops: list[Stop] = []

    def split_weights(self, run: Propagation, memory: float | None = None, stages: int = 1) -> None:
        """The least weight and then the least communication; or the least time within `memory` bytes."""
        weights = Weights(self._flow, self._layers, self._completion.memory, self._ranks)
        problem = self.pose_for_weights(run, weights)
        if memory is None:
            # A weight that is gathered counts for more than one that stays whole.
            first = problem.sum_bytes(weights.large).absorb(problem.sum_sent(weights.resting), 2)
            run.chosen.update(problem.read(self._solve_in_turn(problem, first)))
            return
        unit = max(sum(map(problem.size_of, self._flow.sources)) / 1e4, 1)
        needed = Sum({problem.add_peak(unit): 1}).absorb(problem.sum_bytes(weights.all), 1 / unit / stages)
        least = needed.at(_solve(problem, needed))
        problem.program.require(needed, most=max(memory / unit, least * (1 + 1e-6)))
        time = problem.sum_communication().absorb(problem.sum_computation())
        gathered = problem.sum_sent(weights.resting)
        if memory / unit > least and any(gathered.values()):
            self._hold_near_least(problem, gathered)
        run.chosen.update(problem.read(self._solve_for_time(problem, time)))

    def pose_for_weights(self, run: Propagation, weights: Weights) -> Problem:
        def admits(step: Step, strategy: Strategy) -> bool:
            """A table of tokens is split by vocabulary, as an output head that is tied to it must be."""
            layer = self._layers.by_step.get(step)
            split = strategy[layer.port] if layer and layer.is_embedding else None
            return not isinstance(split, Shard) or (split.dim == 0 and layer is not None and layer.weight in large)

        large = set(weights.large)
        places = [
            (layer.step.operands[layer.port], dim)
            for layer in self._layers.by_step.values()
            if layer.weight in large
            for dim in (layer.column, layer.row)
        ]
        places += ((value, dim) for value in weights.stacks if value in large for dim in (1, 2))
        return self._pose(run, self._split_each(places), admits)

    def split_sequence(self, run: Propagation) -> None:
        """The least work in matrix products, and then the least communication. Attention is split by heads."""

        def admits(step: Step, strategy: Strategy) -> bool:
            if step.node.packet in families.ATTENTION and step.role is Role.CALL and isinstance(strategy[0], Shard):
                dim, rank = strategy[0].dim, step.operands[0].tensor.rank
                return dim == rank - 3 or (dim == rank - 2 and step.operands[0] not in by_heads)
            layer = self._layers.by_step.get(step)
            return step.role is not Role.WEIGHT and not (layer and isinstance(strategy[layer.port], Shard))

        calls = [step for step in self._flow.calls.values() if step.node.packet in families.ATTENTION]
        queries = [step.operands[0] for step in calls if step.operands[0].tensor.rank > 3]
        by_heads = dict(self._split_each((query, query.tensor.rank - 3) for query in queries))
        products = (
            layer for layer in self._layers.by_step.values() if layer.step.node.packet in families.MATRIX_PRODUCTS
        )
        rows = [layer.step.results[0] for layer in products]
        places = ((value, dim) for value in rows for dim in range(value.tensor.rank > 2, value.tensor.rank - 1))
        problem = self._pose(run, [*by_heads.items(), *self._split_each(places)], admits)
        run.chosen.update(problem.read(self._solve_in_turn(problem, problem.sum_computation())))

    def _split_each(self, places: Iterable[tuple[Value, int]]) -> Iterator[tuple[Value, Shard]]:
        """The plainest split of each dim, inside any that another axis has made."""
        for value, dim in places:
            step, port = self._flow.users[value][0] if self._flow.users[value] else self._flow.sources[value]
            held = [chosen[step][port] for chosen, _ in self._list_others() if step in chosen]
            outer = [
                product((split.groups, split.units)) for split in held if isinstance(split, Shard) and split.dim == dim
            ]
            if shard := split_of(value.tensor.shape, dim, self._ranks, outer[-1] if outer else 1):
                yield value, shard

    def _list_others(self) -> list[tuple[Strategies, int]]:
        sizes = self._completion.mesh.sizes
        return [(chosen, sizes[axis]) for axis, chosen in enumerate(self._completion.axes) if chosen]

    def _pose(
        self, run: Propagation, seeds: Iterable[tuple[Value, Shard]], admits: Callable[[Step, Strategy], bool]
    ) -> Problem:
        memory = self._completion.memory
        self.choices = Choices(run, memory, self._ranks, seeds, admits)
        self.stops = self.choices.stops
        return Problem(self._flow, memory, self.choices.of, self._ranks, self._list_others())

    def _solve_in_turn(self, problem: Problem, first: Sum) -> list[float]:
        self._hold_near_least(problem, first)
        return self._solve_for_time(problem, problem.sum_communication())

    @staticmethod
    def _hold_near_least(problem: Problem, aim: Sum) -> None:
        if total := sum(aim.values()):
            aim = Sum().absorb(aim, 1e4 / total)
            problem.program.require(aim, most=aim.at(_solve(problem, aim)) * SLACK + 1e-7)

    @staticmethod
    def _solve_for_time(problem: Problem, time: Sum) -> list[float]:
        """Ties are broken in a second step, in which the time may no longer grow."""
        time = Sum().absorb(time, 1 / machine.LATENCY)
        problem.program.require(time, most=time.at(_solve(problem, time)) * (1 + 1e-7) + 1e-6)
        return _solve(problem, problem.sum_untidiness())


def _solve(problem: Problem, costs: Sum) -> list[float]:
    if (solution := problem.program.minimize(costs)) is None:
        raise CannotLower("no plan meets the marks", hint="memory that is written in place must be marked alike")
    return solution
