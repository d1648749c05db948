"""An inclusive scan of a static length, in log n steps that each double the reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def scan_by_doubling(
    items: T,
    dim: int,
    length: int,
    combine: Callable[[T, T], T],
    span: Callable[[T, int, int | None, int | None], T],
    join: Callable[[list[T], int], T],
) -> T:
    """`combine` is associative, and takes the earlier items first. `span` slices items, and `join` concatenates."""
    reach = 1
    while reach < length:
        rest = combine(span(items, dim, None, -reach), span(items, dim, reach, None))
        items, reach = join([span(items, dim, None, reach), rest], dim), reach * 2
    return items
