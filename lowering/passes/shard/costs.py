"""Warnings about splits that work, but cost more than they would if the numbers divided."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.placements import REPLICATED, Shard, is_split
from lowering.analysis.sharding.propagation import Stop
from lowering.analysis.sharding.rules.products import Attention
from lowering.analysis.sharding.transfers import Move, Traffic
from lowering.ir.graph import Value
from lowering.passes.shard.layers import Layers
from lowering.support.sections import plural, size_text

_NOTABLE = 1.05  # the busiest rank's share over an even one


def warnings_of(completion: Completion, traffic: Traffic, axis: int, stops: Sequence[Stop]) -> list[str]:
    ranks, name = completion.mesh.sizes[axis], completion.mesh.names[axis]
    costs = [*_of_stops(completion, traffic, axis, stops), *_of_uneven_splits(completion, axis)]
    return [
        f"{what} cannot be split evenly over the {ranks} ranks of {name}{_where(steps)}: {cost}"
        for what, steps, cost in costs
    ]


def _where(steps: list[Step]) -> str:
    ordered = sorted(steps, key=lambda step: step.index)
    modules = list(dict.fromkeys(step.node.module or step.node.name for step in ordered))
    return f", in {modules[0]}" + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")


def _noun(step: Step, dim: int) -> str:
    return "head" if dim and any(value.tensor.rank >= 4 for value in step.ports) else "row"


def _of_stops(
    completion: Completion, traffic: Traffic, axis: int, stops: Sequence[Stop]
) -> Iterator[tuple[str, list[Step], str]]:
    blocked: dict[str, dict[Step, list[Value]]] = {}
    chosen = completion.axes[axis]
    for step, port, shard in stops:
        if step.rule and not is_split(chosen.get(step, ())) and (count := step.rule.obstacle(port, shard)):
            blocked.setdefault(plural(count, _noun(step, shard.dim)), {})[step] = step.operands
    for step, strategy in chosen.items():
        if isinstance(step.rule, Attention) and isinstance(query := strategy[0], Shard) and strategy[1] is REPLICATED:
            if query.dim == step.operands[0].tensor.rank - 3:
                blocked.setdefault(plural(step.operands[1].tensor.sizes[-3], "head"), {})[step] = step.operands[1:3]
    on_axis = [transfer for transfer in traffic.transfers if transfer.axis == axis]
    for what, steps in blocked.items():
        gathers = [gather for gather in on_axis if gather.user in steps and gather.move is Move.ALL_GATHER]
        whole = _whole_weights(completion, axis, [value for values in steps.values() for value in values])
        sent = size_text(sum(gather.value.tensor.nbytes for gather in gathers))
        costs = [f"that takes {plural(len(gathers), 'more all-gather')} ({sent}) in each call"] if gathers else []
        costs += [f"every rank holds and applies all {size_text(whole)} of their weights"] if whole else []
        if costs:
            yield what, list(steps), ", and ".join(costs)


def _whole_weights(completion: Completion, axis: int, values: list[Value]) -> int:
    """The bytes of the replicated weights of the nearest layers upstream."""
    layers, seen = Layers(completion.flow), set[Step]()
    weights: set[Value] = set()
    while values:
        if (step := completion.flow.producer(values.pop())) not in seen:
            seen.add(step)
            if step not in layers.by_step:
                values += step.operands
            elif not layers.by_step[step].is_embedding:
                weights.add(layers.by_step[step].weight)
    return sum(value.tensor.nbytes for value in weights if completion.of(value)[axis] is REPLICATED)


def _of_uneven_splits(completion: Completion, axis: int) -> Iterator[tuple[str, list[Step], str]]:
    ranks = completion.mesh.sizes[axis]
    uneven: dict[int, list[tuple[Step, Shard]]] = {}
    for step, strategy in completion.axes[axis].items():
        shard = strategy[-1]
        if step.role is Role.CALL and isinstance(shard, Shard) and isinstance(shard.units, int) and shard.units % ranks:
            uneven.setdefault(shard.units, []).append((step, shard))
    for units, found in sorted(uneven.items()):
        most = -(-units // ranks)
        if (excess := most * ranks / units) > _NOTABLE:
            heads = [step for step, shard in found if _noun(step, shard.dim) == "head"]
            is_image = any(step.node.packet.startswith("aten.conv") for step in heads)
            noun = "channel" if is_image else "head" if heads else "row"
            cost = f"the busiest rank has {most}, {excess - 1:.0%} more work and weights than an even share"
            yield plural(units, noun), heads or [step for step, _ in found], cost
