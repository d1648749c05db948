"""What must move from a value's placement to the one that a user wants. `shard` reports it; `partition` emits it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from lowering.analysis.sharding import experts
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placement, Placements, Shard
from lowering.ir.graph import Value
from lowering.ir.ops import effects
from lowering.ir.types import DType

HALVES = (DType.float16, DType.bfloat16)
# All terms of a lookup but one are zero, so its sum is exact. `_grouped_mm` can be traced only in bfloat16.
_NEVER_WIDENED = ("aten.embedding", "aten._grouped_mm", *experts.PICKING)


class Move(StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BROADCAST = "broadcast"
    SLICE = "slice"
    ONCE = "once"  # the first rank keeps a term of a sum, and the others take zeros

    @property
    def is_collective(self) -> bool:
        return self not in (Move.SLICE, Move.ONCE)


_Route = list[tuple[Move, int, Placement]]  # each move with its axis, and the placement that it leaves


@dataclass(eq=False)
class Transfer:
    """One move along one axis. It starts from the value itself, or from what an earlier transfer made of it."""

    value: Value
    source: Transfer | None
    move: Move
    axis: int
    before: Placements
    after: Placements
    user: Step  # the first that needs it
    port: int


class Read(NamedTuple):
    step: Step
    port: int
    transfer: Transfer


@dataclass
class Traffic:
    transfers: list[Transfer] = field(default_factory=list)  # each after its source
    reads: list[Read] = field(default_factory=list)


def traffic_of(completion: Completion) -> Traffic:
    """Users of one value share transfers, unless it is written to between them."""
    traffic, memory = Traffic(), completion.memory
    reads = [
        (step, port, value, want, memory.version(value, step))
        for step in completion.flow.steps
        for port, value in enumerate(step.operands)
        if (want := completion.at(step, port)) is not None and want != completion.held(value)
    ]
    wants: dict[tuple[Value, int], set[Placements]] = {}
    for _, _, value, want, version in reads:
        wants.setdefault((value, version), set()).add(want)
    made: dict[tuple[Value, int, Placements], Transfer] = {}
    for step, port, value, want, version in reads:
        last, now = None, completion.held(value)
        for move, axis, placement in _route(now, want, completion, is_alone=len(wants[value, version]) == 1):
            after = (*now[:axis], placement, *now[axis + 1 :])
            if (value, version, after) not in made:
                made[value, version, after] = Transfer(value, last, move, axis, now, after, step, port)
                traffic.transfers.append(made[value, version, after])
            last, now = made[value, version, after], after
        assert last is not None
        traffic.reads.append(Read(step, port, last))
    return traffic


def find_direct_move(old: Placement, new: Placement, ranks: int) -> Move | None:
    """The one collective that leads to a split, with no rank holding the whole on the way."""
    if old is PARTIAL and isinstance(new, Shard) and new.units == ranks:
        return Move.REDUCE_SCATTER
    return Move.ALL_TO_ALL if isinstance(old, Shard) and isinstance(new, Shard) and old.dim != new.dim else None


def _route(have: Placements, want: Placements, completion: Completion, is_alone: bool) -> _Route:
    axes = [axis for axis in range(len(have)) if have[axis] != want[axis]]
    if is_alone and len(axes) == 1:
        (axis,) = axes
        if move := find_direct_move(have[axis], want[axis], completion.mesh.sizes[axis]):
            return [(move, axis, want[axis])]
    # Sums come first, while the tensor is smallest.
    route: _Route = [(Move.ALL_REDUCE, axis, REPLICATED) for axis in axes if have[axis] is PARTIAL]
    route += [(Move.ALL_GATHER, axis, REPLICATED) for axis in axes if isinstance(have[axis], Shard)]
    route += [(Move.SLICE, axis, want[axis]) for axis in axes if isinstance(want[axis], Shard)]
    return route + [(Move.ONCE, axis, PARTIAL) for axis in axes if want[axis] is PARTIAL]


def is_summed_in_float32(completion: Completion, value: Value) -> bool:
    """Whether a value is a 16-bit partial sum whose terms are made and sent in float32."""
    if value.tensor.dtype not in HALVES or value.producer is None or value.producer.packet in _NEVER_WIDENED:
        return False
    step = completion.flow.producer(value)
    strategies = (chosen[step] for chosen in completion.axes if step in chosen)
    return any(strategy[-1] is PARTIAL and not experts.is_valid(step, strategy) for strategy in strategies)


def draws_of(completion: Completion) -> list[tuple[Step, Value, list[int]]]:
    """Each random tensor, with the axes along which it is broadcast: ranks need not have the same seed."""
    axes = [axis for axis, size in enumerate(completion.mesh.sizes) if size > 1 and axis != completion.pipeline]
    return [
        (step, value, [axis for axis in axes if completion.of(value)[axis] is REPLICATED])
        for step in completion.flow.steps
        if step.role is Role.CALL and effects.is_random(step.node)
        for value in step.results
    ]
