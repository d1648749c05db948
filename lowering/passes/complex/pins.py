"""At which point of a walk it still matters how a value lies in memory."""

from __future__ import annotations

from lowering.analysis.memory import Memory
from lowering.ir.graph import Node, Value


class Pins:
    """Follows a walk of the graph as it was before any rewriting."""

    def __init__(self, memory: Memory, first: Node) -> None:
        self._memory, self._now = memory, first
        self._stands_for: dict[Value, Value] = {}

    def reach(self, node: Node) -> None:
        self._now = node

    def stand_in(self, old: Value, new: Value) -> None:
        """A new value takes over the memory of an old one."""
        self._stands_for[new] = self._stands_for.get(old, old)

    def group(self, value: Value) -> Value:
        return self._memory.group(self._stands_for.get(value, value))

    def is_layout_read(self, value: Value) -> bool:
        return self._memory.is_layout_read(self.group(value))

    def is_pinned(self, value: Value) -> bool:
        """Whether the value must lie as it did: the program depends on it, or returns several views of it."""
        return self.is_depended_on(value) or self._memory.is_returned_twice(self.group(value))

    def is_depended_on(self, value: Value) -> bool:
        """Whether the value's layout is read, or its memory is written here or later.

        Once the last write has passed, a value is as good as constant, and may be held in any form.
        """
        return self.is_layout_read(value) or self._memory.is_written_from(self.group(value), self._now)
