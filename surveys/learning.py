"""From verdicts to a table: the ops that work, each with the fewest forms that cover its failures and no success."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from lowering.ir.types import DType
from lowering.targets.forms import Form

_MOST_RANK = 7  # of any sample
_COMMON_DTYPES = ("float32", "int64", "int32", "bool")
_DTYPE = "|".join(dtype.name for dtype in DType)
# How unlikely a fact is to be the cause of a failure. The first match counts.
_COSTS = (
    (
        r"fragile|chained|diagonal|masked|unread|grouped|multi_query|square|weight_only|unfused|idle|partial|empty"
        r"|blind|expanded|reduced|dynamic|mixed|uneven|rank>4",
        1.0,
    ),
    (r"(\w+:)?float32|\w+=none", 6.0),
    (rf"rank>\d|\w+:(rank0|huge|tiny|symbolic|gaps|several|none)|(?!result)\w+:({_DTYPE})", 1.2),
    (rf"(result:)?({_DTYPE})|\w+=[a-z].*", 1.4),
    (
        r"shrinks|converts|(weight|bias|pad|\w*padding|dilation|stride|scale\w*):(computed|negative|positive|above1)",
        1.8,
    ),
    (r"\w+:(set|number|float|many|unequal|constant)|broadcast", 2.2),
    (r"\w+:(computed|negative|positive|above1)", 3.0),
    (r"(?!result)\w+:rank\d", 3.5),
    (r".*", 8.0),
)


class Use(NamedTuple):
    """One node of a case."""

    op: str
    facts: Form


class Trial(NamedTuple):
    name: str
    uses: Sequence[Use]
    works: bool


@dataclass
class Table:
    dtypes: list[str]
    max_rank: int | None
    refuses: list[Form]
    ops: dict[str, list[Form]] = field(default_factory=dict)
    unexplained: list[str] = field(default_factory=list)  # failing trials that the table takes

    def is_beyond(self, use: Use) -> bool:
        """Whether the limits of the whole target rule it out."""
        lacks_dtype = not use.facts.isdisjoint(DType.__members__.keys() - self.dtypes)
        return lacks_dtype or f"rank>{self.max_rank}" in use.facts or any(form <= use.facts for form in self.refuses)

    def takes(self, use: Use) -> bool:
        is_listed = use.op in self.ops and not self.is_beyond(use)
        return is_listed and not any(form <= use.facts for form in self.ops[use.op])


def _cost(form: Iterable[str]) -> float:
    return sum(next(cost for pattern, cost in _COSTS if re.fullmatch(pattern, fact)) for fact in form)


def _telling_forms(failure: Form, working: Iterable[Form]) -> list[Form]:
    """The smallest forms of a failure that no working call has; none if it has no fact of its own."""
    missing = {failure - facts for facts in working}
    if frozenset() in missing:
        return []
    facts = sorted(frozenset().union(*missing))
    found: list[Form] = []
    for size in (1, 2, 3):
        forms = (frozenset(form) for form in combinations(facts, size))
        found += [
            form for form in forms if all(form & lacked for lacked in missing) and not any(map(form.issuperset, found))
        ]
        if found and size > 1:
            break
    return found or [frozenset(facts)]


def cover(failing: Iterable[Form], working: Sequence[Form], *, generously: bool = False) -> list[Form]:
    """Forms that match each failure that can be told from the working calls, and none of those.

    `generously` also refuses the other likely causes of a failure, for an op that is cheap to do without.
    """
    telling = {failure: forms for failure in failing if (forms := _telling_forms(failure, working))}
    costs = {form: _cost(form) for forms in telling.values() for form in forms}
    chosen, left = set[Form](), set(telling)
    while left:
        counts = Counter({form: sum(form <= failure for failure in left) for form in costs})
        best = min(+counts, key=lambda form: (costs[form] ** 2 / counts[form], sorted(form)))
        chosen.add(best)
        if generously and costs[best] > 1.5:
            chosen.update(form for failure in left if best <= failure for form in telling[failure] if costs[form] <= 3)
        left = {failure for failure in left if not best <= failure}
    return sorted(chosen, key=sorted)


def _whole_limits(trials: Sequence[Trial]) -> Table:
    """A dtype is out if it never works; a rank or a form, if it often fails in ops that otherwise work."""
    working = [use for trial in trials if trial.works for use in trial.uses]
    seen, ops = frozenset[str]().union(*(use.facts for use in working)), {use.op for use in working}

    def mostly_fails(*form: str, share: float = 2 / 3, unless: str = "") -> bool:
        lasts = ((trial.uses[-1], trial.works) for trial in trials if unless not in trial.uses[-1].facts)
        outcomes = [works for use, works in lasts if use.op in ops and use.facts.issuperset(form)]
        return len(outcomes) >= 5 and outcomes.count(False) > share * len(outcomes)

    dtypes = [dtype.name for dtype in DType if dtype.name in seen]
    ranks = range(4, _MOST_RANK)
    max_rank = next((at for at in ranks if mostly_fails(f"rank>{at}", share=0.4, unless=f"rank>{at + 1}")), None)
    forms = [(f"self:{dtype}", f"result:{dtype}") for dtype in dtypes if dtype not in _COMMON_DTYPES]
    return Table(dtypes, max_rank, [frozenset(form) for form in forms if mostly_fails(*form)])


def learn(trials: Sequence[Trial], has_decomposition: Callable[[str], bool] = lambda op: False) -> Table:
    """A trial that works speaks for all its nodes. One that fails is laid to one node, unless others explain it."""
    table = _whole_limits(trials)
    working, failing = defaultdict[str, list[Form]](list), defaultdict[str, list[Form]](list)
    for use in dict.fromkeys(use for trial in trials if trial.works for use in trial.uses):
        if not table.is_beyond(use):
            working[use.op].append(use.facts)
    table.ops = {op: [] for op in working}

    def is_proven(use: Use) -> bool:
        return any(use.facts <= facts for facts in working.get(use.op, ()))

    def cost_of_blaming(use: Use) -> float:
        return min(map(_cost, _telling_forms(use.facts, working[use.op])))

    failures = [trial for trial in trials if not trial.works]
    for length in sorted({len(trial.uses) for trial in failures}):
        blamed = set()
        for trial in failures:
            if len(trial.uses) == length and all(map(table.takes, trial.uses)):
                doubtful = [use for use in reversed(trial.uses) if not is_proven(use)]
                if use := min(doubtful, key=cost_of_blaming, default=None):
                    failing[use.op].append(use.facts)
                    blamed.add(use.op)
        for op in blamed:
            table.ops[op] = cover(failing[op], working[op], generously=has_decomposition(op))
    for trial in failures:
        if len(trial.uses) == 1 and table.takes(trial.uses[0]) and has_decomposition(trial.uses[0].op):
            del table.ops[trial.uses[0].op]
    for use in (trial.uses[0] for trial in failures if len(trial.uses) == 1 and table.takes(trial.uses[0])):
        # A call that works may have done so by luck. If the failing one has a fact that often is the cause, it is.
        table.ops[use.op] += (frozenset([fact]) for fact in sorted(use.facts) if _cost([fact]) <= 1)
    table.unexplained = [trial.name for trial in failures if all(map(table.takes, trial.uses))]
    return table


def as_toml(table: Table, settings: Mapping[str, Any]) -> str:
    def spell(forms: list[Form]) -> list[str]:
        return [" ".join(sorted(form)) for form in forms]

    fields = {**settings, "dtypes": table.dtypes, "max_rank": table.max_rank, "refuses": spell(table.refuses)}
    lines = ["# Measured by `make targets`. Do not edit."]
    lines += (f"{key} = {json.dumps(value)}" for key, value in fields.items() if value is not None)
    lines += ("", "[ops]")
    for op, forms in sorted(table.ops.items()):
        lines.append(f'"{op}" = {{ refuses = {json.dumps(spell(forms))} }}' if forms else f'"{op}" = {{}}')
    return "\n".join(lines) + "\n"
