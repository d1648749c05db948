"""Which nodes the catalogue's rules will make legal, told without torch. It is a forecast: a rule may still decline.

`rules.txt`, which `python -m tests.targets.rule_table` writes, has a line for each op with a rule or one of
PyTorch's decompositions. It lists the ops that each of these called on a small sample; "-" for none, and "?" if no
sample suited it.

    mish.default: mul.Tensor softplus.default tanh.default | ...
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from lowering.analysis.dependence import Dependence
from lowering.ir import ops, subgraphs, targets
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.ir.types import FLOATING, DType
from lowering.rewrite.folding.dependence import is_data_dependent
from lowering.targets.fit import Fit
from lowering.targets.forms import facts_of
from lowering.targets.target import Limits

TABLE = Path(__file__).with_name("rules.txt")
UNTRACED, NO_OP = "?", "-"

# The facts that general rules change, whatever the op: dtypes, ranks, promotion, scalars, views and empty tensors.
_ADJUSTABLE = re.compile(
    rf"(\w+:)?({'|'.join(DType.__members__)}|rank>?\d+|number|float)|dim\w*:negative|alpha:set"
    r"|mixed|converts|broadcast|fragile|empty"
)
# Regions are inlined, and control flow is unrolled, but for a loop whose number of turns is not known.
_STRAIGHTENED = {*subgraphs.WRAPPERS, *targets.VMAP, *subgraphs.LOOPS, "higher_order.cond"} - {
    "higher_order.while_loop"
}
_BY_A_MASK = families.aten("index.Tensor masked_select.default")
_ON_ROWS = (
    families.LINEARS
    | families.CASTS
    | families.CLONES
    | families.SUMS
    | families.SIZE_QUERIES
    | families.aten("index_put index_put_ masked_scatter masked_scatter_ matmul layer_norm")
)


@cache
def read_table() -> dict[str, str]:
    lines = TABLE.read_text(encoding="ascii").splitlines()[1:]
    return {_in_full(op): rules for op, _, rules in (line.partition(": ") for line in lines)}


def _in_full(op: str) -> str:
    return f"aten.{op}" if op.count(".") == 1 and not op.startswith(families.NUMBER_PREFIXES) else op


def find_mendable(fit: Fit) -> set[Node]:
    """Among the nodes that the target refuses."""
    forecast, verdicts = _Forecast(fit), dict[tuple[str, str], bool]()
    found = set()
    for node, objection in fit.objections.items():
        if (node.op, objection) not in verdicts or is_data_dependent(node):
            verdicts[node.op, objection] = forecast.can_mend(node)
        if verdicts[node.op, objection]:
            found.add(node)
    if len(found) < len(fit.objections):
        found |= fit.objections.keys() & (fit.analyse(_find_idle_nodes) | fit.analyse(_find_selected_nodes))
    return found


def _find_idle_nodes(program: Program) -> set[Node]:
    """The checks, and the nodes that serve only them, or nothing."""
    idle: set[Node] = set()
    for node in reversed(list(program.graph.walk())):
        is_unread = all(value.uses.keys() <= idle and not value.mentions for value in node.results)
        if node.op.startswith(families.CHECK_PREFIXES) or (is_unread and effects.is_pure(node)):
            idle.add(node)
    return idle


class _Forecast:
    def __init__(self, fit: Fit) -> None:
        self._target, self._dependence = fit.target, fit.analyse(Dependence)
        self._reachable: set[str] = set()

    def can_mend(self, node: Node) -> bool:
        if node.op in _STRAIGHTENED or node.op.startswith(families.CHECK_PREFIXES):
            return True
        if not all(self._has_stand_in(value.tensor.dtype, self._target.limits) for value in _tensors_of(node)):
            return False
        if is_data_dependent(node) and not self._has_known_sizes(node):
            return self._target.data_dependent and self._can_replace(node)
        return self._can_replace(node)

    def _can_replace(self, node: Node) -> bool:
        if (limits := self._limits_of(node.op)) is None:
            return self._can_reach(node.op, set())
        return self._can_adjust(node, limits) or self._has_rule(node.op, set())

    def _has_known_sizes(self, node: Node) -> bool:
        return all(value.is_tensor and value.tensor.is_static for value in node.results)

    def _limits_of(self, op: str) -> Limits | None:
        """None if the target has no kernel for it."""
        target, packet = self._target, op.rpartition(".")[0]
        if op in target.without or packet in target.without:
            return None
        return Limits() if target.ops is None else target.ops.get(op) or target.ops.get(packet)

    def _can_adjust(self, node: Node, limits: Limits) -> bool:
        """Whether the same op, called in another form, meets every objection."""
        facts = facts_of(node, self._dependence.is_computed)
        refused = (form for form in (*self._target.limits.refuses, *limits.refuses) if form <= facts)
        has_dtypes = all(self._has_stand_in(value.tensor.dtype, limits) for value in _tensors_of(node))
        return effects.is_known(node) and has_dtypes and all(any(map(_ADJUSTABLE.fullmatch, form)) for form in refused)

    def _has_stand_in(self, dtype: DType, limits: Limits) -> bool:
        """Whether the dtype is taken, or one that can hold its values."""
        if limits.dtypes is None or dtype in limits.dtypes:
            return True
        if dtype.name.startswith("complex"):
            return False
        return any(
            other in FLOATING or (dtype not in FLOATING and other.itemsize >= min(dtype.itemsize, 4))
            for other in limits.dtypes
        )

    def _can_reach(self, op: str, tried: set[str]) -> bool:
        """Whether the target has the op, or rules lead to ops that it has."""
        if op in self._reachable or op in (UNTRACED, NO_OP) or self._limits_of(op) is not None:
            return True
        if op in tried:
            return False
        tried.add(op)
        if self._has_rule(op, tried) or any(self._can_reach(pure, tried) for pure in _list_pure_forms(op)):
            self._reachable.add(op)
        return op in self._reachable

    def _has_rule(self, op: str, tried: set[str]) -> bool:
        rules = table[op].split("|") if op in (table := read_table()) else []
        twin = f"prims.{op.split('.')[1]}.default"  # which only leads back
        rules = [rule for rule in rules if rule.strip() != twin]
        return any(all(self._can_reach(_in_full(called), tried) for called in rule.split()) for rule in rules)


def _tensors_of(node: Node) -> list[Value]:
    return [value for value in (*node.operands, *node.results) if value.is_tensor]


def _list_pure_forms(op: str) -> list[str]:
    """What an op that writes can become when the program is made functional."""
    if (schema := ops.schema(op)) is None or not schema.is_mutable:
        return []
    namespace, name, overload = op.split(".")
    overloads = (form for pure in ops.pure_names(name) for form in ops.overloads(f"{namespace}.{pure}"))
    forms = [form.op for form in overloads if not form.is_mutable]
    return [form for form in forms if form.endswith(f".{overload}")] or forms


def _find_selected_nodes(program: Program) -> set[Node]:
    """The selections by a mask whose rows are treated each by itself and end in a static shape, with those nodes."""
    found: set[Node] = set()
    for source in (node for node in program.graph.walk() if node.op in _BY_A_MASK and is_data_dependent(node)):
        region = {source: None}
        pending = list(source.result.uses)
        while pending and _treats_rows(node := pending[-1]):
            region[pending.pop()] = None
            carried = (value for value in node.results if not (value.is_tensor and value.tensor.is_static))
            pending += (user for value in carried for user in value.uses if user not in region)
        if not pending:
            found.update(region)
    return found


def _treats_rows(node: Node) -> bool:
    schema = ops.schema(node.op)
    is_on_sizes = node.op.startswith((*families.NUMBER_PREFIXES, *families.CHECK_PREFIXES))
    return is_on_sizes or node.packet in _ON_ROWS or (schema is not None and "pointwise" in schema.tags)
