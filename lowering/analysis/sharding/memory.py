"""Keep writes in place right. Resharding makes a copy, and a write to a copy of a view would be lost."""

from __future__ import annotations

from lowering.analysis.memory import Memory
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.subgraphs import WRAPPERS

# Whether these give a view or a copy, or fail, depends on strides, which differ on a rank.
_BY_STRIDES = (families.RESHAPES - {"aten.unflatten"}) | families.IMPLIED_RESHAPES
_BY_STRIDES |= families.aten("contiguous einsum view_as_complex")


class FragileMemory:
    """A group is a set of values that may share memory. It is fragile if more than one can see a write."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._memory = memory = Memory.of(flow.program)
        self.group = memory.group
        self._is_sole: dict[Value, bool] = {}
        self._members: dict[Value, list[Step]] = {}
        pinned = [*filter(memory.is_pinned, flow.sources)]
        # Groups that are read by their strides, or share a file's bytes with a weight that changes.
        self._reading = set(map(self.group, [*filter(memory.is_layout_read, pinned), *memory.written_ties()]))
        self.rigid = set(self._reading)  # groups that must be whole, and lie in memory as in the original
        # By fragile group: operands that must not be copied.
        self.links: dict[Value, list[tuple[Step, int]]] = {group: [] for group in self._reading}
        for step in flow.steps if pinned or self._reading else ():
            self._add_links(step)

    def version(self, value: Value, step: Step) -> int:
        """How many writes an operand's memory has had before a step."""
        return self._memory.version(value, _node_at(step))

    def must_alias(self, step: Step) -> bool:
        """Whether a step's operand lies as on one device, and its result must not become a copy."""
        return self.group(step.operands[0]) in self.rigid and self._is_watched(step.operands[0], step)

    def _is_watched(self, value: Value, step: Step) -> bool:
        """Whether the program could tell a view from a copy, from this step on."""
        return self.group(value) in self._reading or self._memory.is_written_from(value, _node_at(step))

    def members(self, group: Value) -> list[Step]:
        """The steps that must be replicated for a fragile group to be as it is on one device."""
        return self._members.get(group, [])

    def roots(self) -> list[Value]:
        """The computed values with which fragile groups begin."""
        steps = self._flow.steps if self.links else []
        fresh = filter(_makes_memory, steps)
        return [value for step in fresh for value in step.results if value.producer and self.group(value) in self.links]

    def _add_links(self, step: Step) -> None:
        if step.role in (Role.WEIGHT, Role.INPUT):
            group = self.group(step.results[0])
            self._members.setdefault(group, []).append(step)
            if step.role is Role.INPUT and self._memory.is_written(step.results[0]):
                self.rigid.add(group)
        is_sole = step.role is Role.CALL
        for port in step.aliased:
            value = step.operands[port]
            group = self.group(value)
            is_last = self._is_last_link(value, step, port)
            is_sole &= is_last
            if self._is_watched(value, step):
                self._members.setdefault(group, []).append(step)
                if group in self._reading or not is_last:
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


def _node_at(step: Step) -> Node:
    """The node that starts when a step does. An edge out of a subgraph comes once its owner has ended."""
    return step.node if step.slots[0][0] is step.node else step.node.next


def _makes_memory(step: Step) -> bool:
    return step.node.op not in WRAPPERS if step.role is Role.EDGE else not step.aliased


def _depends_on_strides(node: Node) -> bool:
    return node.packet in _BY_STRIDES or node.arg("memory_format", None) is not None
