"""Keep writes in place right. Resharding makes a copy, and a write to a copy of a view would be lost."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter

from lowering.analysis.memory import Memory
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.subgraphs import WRAPPERS

# Whether these give a view or a copy, or fail, depends on strides, which differ on a rank.
_BY_STRIDES = frozenset(
    f"aten.{name}" for name in "view view_as _unsafe_view reshape reshape_as flatten ravel contiguous einsum".split()
) | {"aten.view_as_complex"}


class FragileMemory:
    """A group is a set of values that may share memory. It is fragile if more than one can see a write."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._aliases = Memory.of(flow.program)
        self._writes: dict[Value, list[int]] = {}
        self._is_sole: dict[Value, bool] = {}
        self.links: dict[Value, list[tuple[Step, int]]] = {}  # by fragile group: operands that must not be copied
        self.rigid: set[Value] = set()  # groups that must be whole, and lie in memory as in the original
        self._members: dict[Value, list[Step]] = {}
        self._reading: set[Value] = set()  # groups that are read by their strides, or share a file's bytes
        self._find_links()

    def group(self, value: Value) -> Value:
        return self._aliases.group(value)

    def version(self, value: Value, step: Step) -> int:
        """How many writes the value's memory has had before a step."""
        return bisect_left(self._writes.get(self.group(value), ()), step.index) if self._writes else 0

    def is_written(self, value: Value) -> bool:
        return self.group(value) in self._writes

    def must_alias(self, step: Step) -> bool:
        """Whether a step's operand lies as on one device, and its result must not become a copy."""
        group = self.group(step.operands[0])
        return group in self.rigid and (group in self._reading or step.index <= self._writes.get(group, [-1])[-1])

    def members(self, group: Value) -> list[Step]:
        """The steps that must be replicated for a fragile group to be as it is on one device."""
        return self._members.get(group, [])

    def roots(self) -> list[Value]:
        """The computed values with which fragile groups begin."""
        steps = self._flow.steps if self.links else []
        fresh = (it for it in steps if (it.node.op not in WRAPPERS if it.role is Role.EDGE else not it.aliased))
        return [value for step in fresh for value in step.results if value.producer and self.group(value) in self.links]

    def _find_links(self) -> None:
        flow, reading = self._flow, self._reading
        for node, step in flow.calls.items():
            for value in effects.written_by(node):
                self._writes.setdefault(self.group(value), []).append(step.index)
            if effects.reads_layout(node) and step.operands:
                reading.add(self.group(step.operands[0]))
        stored = {value: weight.blob for value in flow.sources if (weight := flow.program.weight_of(value))}
        counts, stored_to = Counter(stored.values()), set(flow.stored_in.values())
        tied = [it for it, blob in stored.items() if counts[blob] > 1 and (self.is_written(it) or it in stored_to)]
        written_blobs = {stored[value] for value in tied}
        reading |= {self.group(value) for value, blob in stored.items() if blob in written_blobs}
        if not self._writes and not reading:
            return
        self.rigid |= reading
        self.links |= {group: [] for group in reading}
        for step in flow.steps:
            self._note(step)

    def _note(self, step: Step) -> None:
        reading = self._reading
        if step.role in (Role.WEIGHT, Role.INPUT):
            group = self.group(step.results[0])
            self._members.setdefault(group, []).append(step)
            if step.role is Role.INPUT and group in self._writes:
                self.rigid.add(group)
        is_sole = step.role is Role.CALL
        for port in step.aliased:
            value = step.operands[port]
            group = self.group(value)
            is_last = self._is_last_link(value, step, port)
            is_sole &= is_last
            if group in reading or step.index <= self._writes.get(group, [-1])[-1]:
                self._members.setdefault(group, []).append(step)
                if group in reading or not is_last:
                    self.links.setdefault(group, []).append((step, port))
                    if _depends_on_strides(step.node):
                        self.rigid.add(group)
        self._is_sole.update(dict.fromkeys(step.results, is_sole and (len(step.results) == 1 or not step.aliased)))

    def _is_last_link(self, value: Value, step: Step, port: int) -> bool:
        """Whether only this operand leads on to the value's memory, so that a copy would do as well."""
        users = self._flow.users[value]
        if not self._is_sole[value] or users[-1] != (step, port):
            return False
        return not any(at in user.aliased or user is step for user, at in users[:-1])


def _depends_on_strides(node: Node) -> bool:
    return node.packet in _BY_STRIDES or node.arg("memory_format", None) is not None
