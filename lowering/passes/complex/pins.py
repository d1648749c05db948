"""At which point of a walk it still matters how a value lies in memory."""

from __future__ import annotations

from lowering.analysis.memory import Memory
from lowering.ir.graph import Node, Value


class Pins:
    """Follows a walk of the graph as it was before any rewriting."""

    def __init__(self, memory: Memory, first: Node) -> None:
        self._memory = memory
        self.now = first  # the node that the walk has reached

    def is_pinned(self, value: Value) -> bool:
        """Whether the value must lie as it did: the program depends on it, or returns several views of it."""
        return self.is_depended_on(value) or self._memory.is_returned_twice(value)

    def is_depended_on(self, value: Value) -> bool:
        """Whether the value's layout is read, or its memory is written here or later.

        Once the last write has passed, a value is as good as constant, and may be held in any form.
        """
        return self._memory.is_layout_read(value) or self._memory.is_written_from(value, self.now)
