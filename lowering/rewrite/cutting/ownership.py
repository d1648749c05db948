"""Give each piece of a functional program's state to one stage, which alone reads it and returns its new contents.

A stage that is converted by itself keeps only the state that it writes. Where the old contents are read in one stage
and the new ones computed in a later one, as for the length of a cache, the few nodes between are moved together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from lowering.ir.expressions import depends_on_data
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.types import expressions_in
from lowering.rewrite.cutting.holdings import Holdings


class Ownership:
    """Reorders the graph. `runs` are then its nodes by stage, and `owners` the stage of each state that has one.

    State that a later stage feeds back to an earlier one through weights has no owner.
    """

    def __init__(self, program: Program, holdings: Holdings, runs: Sequence[Sequence[Node]]) -> None:
        self._graph, self._holdings = program.graph, holdings
        self.runs = [list(run) for run in runs]
        self._stage = {node: at for at, run in enumerate(runs) for node in run}
        renewed = {state: new for state, new in holdings.renewed.items() if self._is_read_by_one_name(state)}
        for state, new in renewed.items():
            self._gather(state, new)
        spans = {state: self._span(state, new) for state, new in renewed.items()}
        owners = {state: first for state, (first, last) in spans.items() if last <= first}
        self.owners = {state: at for state, at in owners.items() if self._keep_old_contents(state, at)}

    def _is_read_by_one_name(self, state: Value) -> bool:
        sharers = self._holdings.state[self._holdings.weights[state].blob]
        is_shared = any(other.is_used or other in self._holdings.renewed for other in sharers if other is not state)
        return not is_shared and not self._holdings.memory.is_written(state)

    def _span(self, state: Value, new: Value) -> tuple[int, int]:
        """The first stage that reads the old contents, and the one that has the new."""
        last = self._stage[new.producer] if new.producer else 0
        return min((self._stage[node] for node in (*state.uses, *(state.mentions or ()))), default=last), last

    def _gather(self, state: Value, new: Value) -> None:
        """Delay the early readers, or else advance the computation of the new contents, whichever moves less."""
        first, last = self._span(state, new)
        if last <= first or new.producer is None:
            return
        early = self._find_movable(state, state.uses, _users_of, lambda at: at < last)
        late = self._find_movable(state, [new.producer], _producers_of, lambda at: at > first)
        if early and (not late or len(early) <= len(late)):
            self._move(early, last, self.runs[last][0])
        elif late:
            self._move(late, first, self.runs[first][-1].next, at_end=True)

    def _find_movable(
        self,
        state: Value,
        start: Iterable[Node],
        follow: Callable[[Node], Iterable[Node]],
        is_misplaced: Callable[[int], bool],
    ) -> set[Node]:
        """The misplaced nodes that `follow` reaches from `start`; none if one of them has to stay."""
        found, pending = set[Node](), list(start)
        while pending:
            if (node := pending.pop()) in found or not is_misplaced(self._stage[node]):
                continue
            if not self._can_move(node, state):
                return set()
            found.add(node)
            pending += follow(node)
        leaves_a_stage_empty = any(found.issuperset(self.runs[at]) for at in {self._stage[node] for node in found})
        return set() if leaves_a_stage_empty else found

    def _can_move(self, node: Node, state: Value) -> bool:
        values = (*node.operands, *node.results)
        symbols = (symbol for value in values for size in expressions_in(value.type) for symbol in size.symbols)
        return (
            (effects.is_pure(node) or node.op == effects.METADATA_ASSERT)
            and all(weight is state for weight in self._holdings.read_by(node))
            and not any(map(self._holdings.memory.is_written, values))
            and not any(map(depends_on_data, symbols))
        )

    def _move(self, nodes: set[Node], to: int, before: Node, *, at_end: bool = False) -> None:
        sources = sorted({self._stage[node] for node in nodes})
        ordered = [node for at in sources for node in self.runs[at] if node in nodes]
        while before in nodes:
            before = before.next
        for node in ordered:
            self._graph.insert(node, before)
        for at in sources:
            self.runs[at] = [node for node in self.runs[at] if node not in nodes]
        self.runs[to] = self.runs[to] + ordered if at_end else ordered + self.runs[to]
        self._stage |= dict.fromkeys(ordered, to)

    def _keep_old_contents(self, state: Value, owner: int) -> bool:
        """The owner overwrites the state as it ends, so later stages read a copy. False if none can stand for it."""
        memory, aliases = self._holdings.memory, [state]
        for alias in aliases:
            results = (value for node in alias.uses if self._stage[node] <= owner for value in node.results)
            aliases += (value for value in results if memory.group(value) is memory.group(state))
        sink = self._graph.sink
        if all(self._stage[node] <= owner and node is not sink for alias in aliases for node in alias.uses):
            return True
        tensor = state.tensor
        if tensor.offset or tensor.extent != tensor.nbytes:  # a copy would lie otherwise in memory
            return False
        first = self.runs[owner][0]
        copy_type = replace(tensor, requires_grad=False)
        copy = self._graph.add("aten.clone.default", {"self": state}, copy_type, before=first, like=first)
        state.replace_uses(copy.result, keep=[copy])
        self.runs[owner].insert(0, copy)
        self._stage[copy] = owner
        return True


def _users_of(node: Node) -> list[Node]:
    return [user for value in node.results for user in value.uses]


def _producers_of(node: Node) -> list[Node]:
    return [value.producer for value in node.operands if value.producer]
