"""Align two sequences in near-linear time. The result is a common subsequence, though not always a longest one."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

Pair = tuple[int, int]

_HORIZON = 48  # how many edits the search looks ahead before it commits to the path that got furthest


def increasing(numbers: Sequence[int]) -> list[int]:
    """The positions of a longest increasing subsequence."""
    tails: list[int] = []
    ends: list[int] = []
    before: list[int] = []
    for position, number in enumerate(numbers):
        length = bisect_left(tails, number)
        before.append(ends[length - 1] if length else -1)
        tails[length : length + 1], ends[length : length + 1] = [number], [position]
    found, position = [], ends[-1] if ends else -1
    while position >= 0:
        found.append(position)
        position = before[position]
    return found[::-1]


def align(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[Pair]:
    """Items that occur once on each side are the anchors, and Myers' search fills in between them."""
    counts, others = Counter(first), Counter(second)
    place = {item: at for at, item in enumerate(second) if counts[item] == others[item] == 1}
    unique = [(at, place[item]) for at, item in enumerate(first) if item in place]
    anchors = [unique[at] for at in increasing([j for _, j in unique])]
    pairs, start = list(anchors), (0, 0)
    for i, j in [*anchors, (len(first), len(second))]:
        if start[0] < i and start[1] < j:
            common = set(first[start[0] : i]).intersection(second[start[1] : j])
            left = [at for at in range(start[0], i) if first[at] in common]
            right = [at for at in range(start[1], j) if second[at] in common]
            found = _search([first[at] for at in left], [second[at] for at in right])
            pairs += ((left[x], right[y]) for x, y in found)
        start = i + 1, j + 1
    return sorted(pairs)


def _search(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[Pair]:
    pairs: list[Pair] = []
    x = y = 0
    while x < len(first) and y < len(second):
        x, y, runs = _furthest(first, second, x, y)
        while runs:
            start, stop, diagonal, runs = runs
            pairs += ((at, at - diagonal) for at in range(start, stop))
    return pairs


def _furthest(first: Sequence[Hashable], second: Sequence[Hashable], x: int, y: int) -> tuple[int, int, Any]:
    """The end of the best path of at most `_HORIZON` edits from (x, y), and its runs of equal items, linked."""
    rows, columns = len(first), len(second)
    front: dict[int, tuple[int, Any]] = {x - y: (x, None)}  # by diagonal
    for _ in range(_HORIZON):
        following: dict[int, tuple[int, Any]] = {}
        for diagonal, (start, runs) in front.items():
            x = start
            while x < rows and x - diagonal < columns and first[x] == second[x - diagonal]:
                x += 1
            runs = (start, x, diagonal, runs) if x > start else runs
            if x == rows and x - diagonal == columns:
                return rows, columns, runs
            if x < rows and following.get(diagonal + 1, (-1,))[0] <= x:
                following[diagonal + 1] = x + 1, runs
            if x - diagonal < columns and following.get(diagonal - 1, (-1,))[0] < x:
                following[diagonal - 1] = x, runs
        front = following
    best = max(front, key=lambda diagonal: (2 * front[diagonal][0] - diagonal, -abs(rows - columns - diagonal)))
    return front[best][0], front[best][0] - best, front[best][1]
