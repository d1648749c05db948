"""When it matters how a value lies in memory, and whose memory it is."""

from __future__ import annotations

from math import inf

from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.passes.complex.sharing import Sharing


class Memory:
    """Follows a walk of the graph as it was before any rewriting."""

    def __init__(self, program: Program, sharing: Sharing) -> None:
        self._sharing, self._aliases = sharing, sharing.aliases
        self._positions = {node: position for position, node in enumerate(program.graph.walk())}
        self._stands_for: dict[Value, Value] = {}
        self._pinned_until: dict[Value, float] = {}
        self._now = 0

    def reach(self, node: Node) -> None:
        self._now = self._positions.get(node, self._now)

    def stand_in(self, old: Value, new: Value) -> None:
        """A new value takes over the memory of an old one."""
        self._stands_for[new] = self._stands_for.get(old, old)

    def group(self, value: Value) -> Value:
        return self._aliases.group(self._stands_for.get(value, value))

    def is_layout_read(self, value: Value) -> bool:
        return self._aliases.is_layout_read(self.group(value))

    def is_pinned(self, value: Value) -> bool:
        """Whether the value must lie as it did: the program depends on it, or returns several views of it."""
        return self.is_depended_on(value) or self._sharing.is_returned_twice(self.group(value))

    def is_depended_on(self, value: Value) -> bool:
        """Whether the value's layout is read, or its memory is written here or later.

        Once the last write has passed, a value is as good as constant, and may be held in any form.
        """
        group = self.group(value)
        if group not in self._pinned_until:
            writes = (self._positions[node] for node in self._aliases.writers(group))
            self._pinned_until[group] = inf if self.is_layout_read(group) else max(writes, default=-1)
        return self._pinned_until[group] >= self._now
