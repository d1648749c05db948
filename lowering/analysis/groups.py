"""Items in groups that can only merge: a union-find."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Groups(Generic[T]):
    """An item that was never joined is a group by itself."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def join(self, first: T, second: T) -> None:
        first, second = self.group(first), self.group(second)
        if first is not second:
            self._parent[second] = first

    def group(self, item: T) -> T:
        """One member that stands for the item's whole group."""
        parent = self._parent
        while item in parent:
            parent[item] = parent.get(parent[item], parent[item])
            item = parent[item]
        return item

    def split(self, items: Iterable[T]) -> list[list[T]]:
        """The items by group, in the order given."""
        found: dict[T, list[T]] = {}
        for item in items:
            found.setdefault(self.group(item), []).append(item)
        return list(found.values())
