"""Split a mixture by expert. A rank gives zeros for the rows of others' experts, so its result is a partial sum.

No op's rule offers these strategies, so a split of any other first dim means what it always has.
"""

from __future__ import annotations

from collections.abc import Iterator

from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Shard, split_of
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.ir.graph import Value
from lowering.ir.ops import families

GROUPED = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
PICKING = ("aten.index", "aten.index_select")
_PRODUCTS = ("aten.bmm", "aten.matmul")
_RELABELLING = families.PERMUTATIONS | families.CASTS | families.CLONES


def find_stack(step: Step) -> int | None:
    """The port of the experts' matrices, if the step multiplies by them or picks among them."""
    ranks = [value.tensor.rank for value in step.operands]
    if step.role is not Role.CALL or not step.is_open:
        return None
    if step.node.packet in GROUPED:
        return 1 if ranks == [2, 3, 1] else None
    if (
        step.node.packet in PICKING
        and ranks == [3, 1]
        and not step.operands[1].tensor.dtype.name.endswith(("bool", "8"))
    ):
        is_first_dim = step.node.arg("dim", 0) == 0 and None not in step.node.arg("indices", ())[:1]
        return 0 if is_first_dim else None
    return None


def _by_expert(step: Step, port: int, shard: Shard) -> Strategy:
    return (*(shard if at == port else REPLICATED for at in range(len(step.operands))), PARTIAL)


def _passing(step: Step, port: int) -> Strategy | None:
    """The op is linear in this operand, so a partial sum stays one."""
    if step.role is not Role.CALL or step.node.packet not in (*_PRODUCTS, *_RELABELLING) or not step.is_open:
        return None
    return (*(PARTIAL if at == port else REPLICATED for at in range(len(step.operands))), PARTIAL)


def is_valid(step: Step, strategy: Strategy) -> bool:
    if (port := find_stack(step)) is not None and isinstance(shard := strategy[port], Shard):
        is_plain = shard == Shard(0, shard.units) and shard.fits(step.operands[port].tensor.shape)
        return is_plain and strategy == _by_expert(step, port, shard)
    return strategy in (_passing(step, port) for port in range(len(step.operands)))


def split(flow: Flow, step: Step, ranks: int) -> dict[Step, Strategy]:
    """The strategies of a step that `find_stack` knows, and of those up to its product. Empty if it has none."""
    port = find_stack(step)
    if port is None or not (shard := split_of(step.operands[port].tensor.shape, 0, ranks)) or shard.is_padded:
        return {}
    chosen = {step: _by_expert(step, port, shard)}
    if step.node.packet in GROUPED:
        return chosen
    try:
        return chosen | dict(_follow(flow, step.results[0]))
    except LookupError:
        return {}


def _follow(flow: Flow, picked: Value) -> Iterator[tuple[Step, Strategy]]:
    for user, port in flow.users[picked]:
        if user.rule and port in user.rule.unread:
            continue
        if (strategy := _passing(user, port)) is None:
            raise LookupError("the picked matrices would have to be sent")
        yield user, strategy
        if user.node.packet not in _PRODUCTS:
            yield from _follow(flow, user.results[0])
