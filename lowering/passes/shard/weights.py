"""Which weights are worth a collective to split, and why any is left whole."""

from __future__ import annotations

from collections import Counter

from lowering.analysis.sharding import footprint
from lowering.analysis.sharding.flow import Flow, Role
from lowering.analysis.sharding.memory import FragileMemory
from lowering.analysis.sharding.placements import Shard, split_of
from lowering.ir.graph import Value
from lowering.passes.shard.layers import Layers

_SMALL = 0.02  # of a rank's even share: what the smallest matrices may add up to, and stay whole
_LARGE_TABLE = 0.05  # of all weights


class Weights:
    def __init__(self, flow: Flow, layers: Layers, memory: FragileMemory, ranks: int) -> None:
        self._flow, self._memory, self._ranks = flow, memory, ranks
        self.all = [value for value in flow.program.weight_inputs if flow.users.get(value)]
        self.resting = self._find_resting(layers)  # what follows from weights and state alone
        total = sum(value.tensor.nbytes for value in self.all)
        self._applied = {layer.weight: layer for layer in layers.by_step.values()}
        tables = [layer for layer in layers.by_step.values() if layer.is_embedding]
        tokens = [layer for layer in tables if layer.step.results[0] in layers.from_inputs]
        words = max((layer.shape[0] for layer in tokens), default=0)
        self.stacks = [value for value in self.all if value.tensor.rank == 3 and self._is_indexed(value)]
        matrices = [layer.weight for layer in layers.by_step.values() if not layer.is_embedding] + self.stacks
        for layer in tokens:
            matrices += [layer.weight] * (layer.shape[0] == words or layer.weight.tensor.nbytes > _LARGE_TABLE * total)
        matrices += [value for value in footprint.find_state(flow.program) if value in self.resting]
        self._matrices = dict.fromkeys(value for value in matrices if value.tensor.rank > 1)
        least, room = 0, _SMALL * total / ranks
        for size, count in sorted(Counter(value.tensor.nbytes for value in self._matrices).items()):
            if (room := room - size * count) >= 0:
                least = size
        self.large = [value for value in self._matrices if value.tensor.nbytes > least]

    def _is_indexed(self, value: Value) -> bool:
        return any(user.node.packet in ("aten.index", "aten.index_select") for user, _ in self._flow.users[value])

    def _find_resting(self, layers: Layers) -> dict[Value, None]:
        """What a layer makes of state is an activation, since the state came from inputs."""
        from_state = set(footprint.find_state(self._flow.program))
        resting = dict.fromkeys([*self.all, *(step.operands[0] for step in self._flow.stored_in)])
        for step in self._flow.steps:
            read = [value for port, value in enumerate(step.operands) if footprint.reads(step, port)]
            kept = [step.operands[port] for port in step.aliased[:1]] if step.role is Role.CALL else []
            if not from_state.isdisjoint(sources := kept or read):
                if step in layers.by_step:
                    continue
                from_state.update(step.results)
            if sources and all(value in resting for value in sources):
                resting.update(dict.fromkeys(step.results))
        return resting

    def explain(self, value: Value, *, was_searched: bool, is_marked: bool) -> str:
        """Why a weight is whole."""
        if is_marked:
            return "a mark says so"
        if self._memory.group(value) in self._memory.rigid:
            return "it is written in place through a reshape, or read by strides"
        if value not in self._matrices:
            unruled = [user.node for user, _ in self._flow.users[value] if user.rule is None]
            is_table = value in self._applied
            return (
                f"{unruled[0].site.op} has no rule"
                if unruled
                else "it is a table"
                if is_table
                else "it is no layer's matrix"
            )
        if not was_searched:
            return "no mark reaches it"
        if value not in self.large:
            return "it is too small to be worth a collective"
        if not any(split_of(value.tensor.shape, dim, self._ranks) for dim in range(value.tensor.rank)):
            return f"no dim has {self._ranks} entries"
        return self._find_end(value)

    def _find_end(self, value: Value) -> str:
        """Follow the plainest split of each dim through the ops that prepare the weight."""
        splits = (split_of(value.tensor.shape, dim, self._ranks) for dim in range(value.tensor.rank))
        pending = [(value, shard) for shard in splits if shard]
        for current, shard in pending:
            for user, port in (use for use in self._flow.users[current] if footprint.reads(*use)):
                if not (strategy := user.rule and user.rule.follow(port, shard)):
                    return f"a split of dim {shard.dim} ends at {user.node.site.op}"
                results = zip(user.results, strategy[len(user.operands) :], strict=True)
                pending += [
                    (result, split) for result, split in results if result in self.resting and isinstance(split, Shard)
                ]
        return "splitting it costs more than it saves"
