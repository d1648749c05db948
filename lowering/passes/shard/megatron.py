"""How the layers that a plan's styles name must be split, and the split of the batch, read off the graph.

A layer is split by rows if the split of its input can be carried upstream, at no cost, into layers that then
split by columns. That finds MLPs and attention alike, whatever lies between their layers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lowering.analysis.sharding import experts
from lowering.analysis.sharding.extents import same
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.placements import REPLICATED, Shard, split_of
from lowering.analysis.sharding.propagation import Propagation, Stop, Strategies
from lowering.analysis.sharding.rules.kinds import Pieces
from lowering.ir.graph import Value
from lowering.passes.shard.layers import Layer, Layers

_MAX_TRIALS = 6  # for one layer


class _Trial(NamedTuple):
    saved: float  # bytes of weights that the busiest rank does without; 0 if no layer splits by columns
    chosen: Strategies
    stops: list[Stop]


class Megatron:
    """Adds to what a propagation has chosen. Layers whose weights are marked already are left to their marks."""

    def __init__(self, run: Propagation, layers: Layers, ranks: int) -> None:
        self._run, self._layers, self._ranks = run, layers, ranks
        self._marked = {step for step, layer in layers.by_step.items() if run.flow.producer(layer.weight) in run.chosen}

    def split_blocks(self) -> None:
        for layer in self._layers.by_step.values():
            if not layer.is_embedding and self._is_free(layer.step):
                self._split_by_rows(layer)

    def _is_free(self, step: Step) -> bool:
        return step not in self._marked and step not in self._run.chosen

    def _split_by_rows(self, layer: Layer) -> None:
        plain = split_of(layer.shape, layer.row, self._ranks)
        shards, trials = [plain] if plain else [], list[_Trial]()
        while len(trials) < min(len(shards), _MAX_TRIALS):
            trials.append(self._try(layer, shard := shards[len(trials)]))
            others = self._variants(layer, shard, trials[-1].stops)
            shards += [other for other in dict.fromkeys(others) if other not in shards and other.fits(layer.shape)]
        if trials:
            best = max(reversed(trials), key=lambda trial: trial.saved)
            self._run.chosen.update(best.chosen if best.saved else {})

    def _try(self, layer: Layer, shard: Shard) -> _Trial:
        run, chosen = self._run.trial()
        if not (strategy := run.follow(layer.step, layer.port, shard)):
            return _Trial(0, {}, [])
        chosen[layer.step] = strategy
        run.backward([layer.step], self._is_free)
        reached = filter(None, map(self._layers.by_step.get, chosen))
        products = (other for other in reached if not other.is_embedding)
        split = [other for other in products if isinstance(chosen[other.step][other.port], Shard)]
        share = shard.share(self._ranks, 0)
        assert isinstance(share, int) and isinstance(shard.units, int)
        saved = sum(other.weight.tensor.nbytes for other in split) * (shard.units - share) / shard.units
        return _Trial(saved if len(split) > 1 else 0, chosen, run.stops)

    def _variants(self, layer: Layer, shard: Shard, stops: list[Stop]) -> Iterator[Shard]:
        """Splits that might pass where this one stopped: by whole heads, or by the pieces of a cat."""
        for stop in stops:
            rule = stop.step.rule
            if rule and (heads := rule.obstacle(stop.port, stop.shard) or 0) > self._ranks:
                yield shard._replace(units=heads if heads % self._ranks else self._ranks)
            elif isinstance(rule, Pieces) and rule.starts and stop.shard.dim == rule.dim and stop.port == rule.whole:
                lengths = [value.tensor.sizes[rule.dim] for value in stop.step.operands]
                if sum(lengths) == layer.shape[layer.row] and all(lengths):
                    yield shard.with_lengths(lengths)


def batch_inputs(flow: Flow) -> list[Value]:
    """The inputs whose first dim is as long as that of the first input with several dims."""
    given = [step.results[0] for step in flow.steps if step.role is Role.INPUT and step.results[0].tensor.rank]
    first = next((value for value in given if value.tensor.rank > 1), given[0] if given else None)
    return [value for value in given if first and same(value.tensor.shape[0], first.tensor.shape[0])]


def split_batch(run: Propagation, ranks: int) -> None:
    for value in batch_inputs(run.flow):
        step, shard = run.flow.producer(value), split_of(value.tensor.shape, 0, ranks)
        if shard and run.placement(value) is REPLICATED and (strategy := run.follow(step, 0, shard)):
            run.chosen.setdefault(step, strategy)


def split_experts(run: Propagation, ranks: int, *, is_all: bool) -> None:
    """Apply each stack of experts where it lies: all of them, or those that marks have split by expert."""
    layers = Layers(run.flow)
    for step in run.flow.steps:
        if (port := experts.find_stack(step)) is None or not (weight := layers.stored.get(step.operands[port])):
            continue
        marked = run.placement(weight)
        if is_all or (isinstance(marked, Shard) and marked.dim == 0):
            chosen = experts.split(run.flow, step, ranks)
            if all(one not in run.chosen and run.allows(one, strategy) for one, strategy in chosen.items()):
                run.chosen.update(chosen)
