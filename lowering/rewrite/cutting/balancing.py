"""Group consecutive pieces into a given number of stages, so that the heaviest is as light as can be."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lowering.archive.blobs import Blob

Load = Mapping[Blob, int]  # the bytes of each storage. One that two pieces of a stage read counts once.


def balance(loads: Sequence[Load], count: int) -> list[range]:
    """The positions of each stage's pieces. There must be at least `count` pieces."""
    limits = range(max(sum(load.values()) for load in loads), max(_running_sizes(loads)) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: _earliest_starts(loads, count, limit)[-1] == 0)]
    earliest = _earliest_starts(loads, count, limit)
    stages, start = [], 0
    for left in range(count - 1, -1, -1):
        # Of the ends that leave the other stages room, the one nearest to an even share of what remains.
        sizes = dict(enumerate(_running_sizes(loads[start:]), start + 1))
        share = sizes[len(loads)] / (left + 1)
        ends = (end for end, size in sizes.items() if size <= limit and earliest[left] <= end <= len(loads) - left)
        stages.append(range(start, min((abs(sizes[end] - share), end) for end in ends)[1]))
        start = stages[-1].stop
    return stages


def _running_sizes(loads: Iterable[Load]) -> Iterator[int]:
    held, size = set[Blob](), 0
    for load in loads:
        size += sum(part for key, part in load.items() if key not in held)
        held.update(load)
        yield size


def _earliest_starts(loads: Sequence[Load], count: int, limit: int) -> list[int]:
    """For no stage, one, and so on up to `count`: the first piece from which so many can hold all the rest."""
    starts = [len(loads)]
    for _ in range(count):
        sizes = enumerate(_running_sizes(reversed(loads[: starts[-1]])))
        starts.append(starts[-1] - next((taken for taken, size in sizes if size > limit), starts[-1]))
    return starts
