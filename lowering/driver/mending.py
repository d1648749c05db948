"""The back end has the last word. Where it fails on a lowered program, find the form of the op that is to blame."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lowering.analysis.dependence import Dependence
from lowering.driver import targeting
from lowering.driver.report import Lesson
from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Node
from lowering.ir.program import Program
from lowering.passes.applying import apply_pass
from lowering.targets.forms import Form, facts_of
from lowering.targets.target import Ban, Target
from lowering.tools.reduction.judges import Judge
from lowering.tools.reduction.reducer import Exhausted, Limits, Reducer

_LIMITS = Limits(try_seconds=600, tries=80)  # of one round
_MOST_CULPRITS = 4  # a failure that needs more nodes is none of one op
_MOST_SIBLINGS = 8
# The dtypes and ranks of arguments, their plain values, and the facts of the whole call.
_TELLING = re.compile(
    r"(?!result:)\w+:(rank\d+|constant|number|negative|huge|symbolic|gaps|several|unequal|above1|bool|[a-z]+\d+\w*)"
    r"|\w+=\w+|dynamic|empty|mixed|converts|broadcast|uneven|shrinks|idle|partial|fragile|weight_only|unfused"
)
_OF_PLACE = re.compile(
    r"(dim\d?|start|end|index|length|device|layout|pin_memory)[=:](\d+|negative|huge|cpu|none|strided|false)"
)


def learn(program: Program, target: Target, judge: Judge, announce: Callable[[str], None]) -> list[Lesson]:
    """Nothing, if no few nodes are to blame. Raises `CannotLower` if some are, and no rule does without them."""
    reducer = Reducer(judge, _LIMITS, lambda text: announce(f"mending: {text}"))
    with contextlib.suppress(Exhausted):
        if not reducer.start(program):
            return []
        reducer.shrink(dict.fromkeys(ban.op for ban in target.learnt))
        if 0 < len(reducer.culprits) <= _MOST_CULPRITS:
            return _Learner(reducer, target).run()
    return []


class _Learner:
    def __init__(self, reducer: Reducer, target: Target) -> None:
        assert reducer.best is not None
        self._reducer, self._target, self._small = reducer, target, reducer.best
        self._in_whole = Dependence(reducer.whole).is_computed

    def run(self) -> list[Lesson]:
        reducer, fault = self._reducer, self._reducer.fault
        offers = sorted(self._offer_bans(), key=lambda offer: (not offer[1].form, offer[2].graph.node_count))
        if not offers:
            hint = f"`lower-model reduce` with --target {self._target.backend} writes a case to report"
            problems = [
                Problem(f"{node.site.op} is to blame, and no rule helps", node.site) for node in reducer.culprits
            ]
            raise CannotLower(str(fault), problems=problems, hint=hint)
        cure = next((offer for offer in offers if not reducer.attempt(offer[2])), None)
        if cure is None and fault.kind == "crashed":  # it may crash on anything, and each try starts it anew
            return []
        # If each still fails, its rule has led to another such op, which the next round finds.
        node, ban, _ = cure or offers[0]
        lessons = [Lesson(ban, fault.kind, str(fault), node.site)]
        return [*lessons, *self._try_siblings(ban)] if len(reducer.culprits) == 1 and ban.form else lessons

    def _offer_bans(self) -> Iterator[tuple[Node, Ban, Program]]:
        """For each culprit, its form and then its op as a whole, each with the small program that does without."""
        copies = {node.name: node for node in self._small.graph.walk()}
        in_small = Dependence(self._small).is_computed
        for culprit in reversed(self._reducer.culprits):
            for node in (culprit, *(inner for graph in culprit.subgraphs for inner in graph.walk())):
                # A value that has become an input has lost its neighbours.
                form = self._form_of(node) & facts_of(copies.get(node.name, node), in_small)
                for ban in dict.fromkeys([Ban(node.op, form), Ban(node.op, frozenset())]):
                    if ban not in self._target.learnt and (mended := self._lower(ban)):
                        yield node, ban, mended

    def _form_of(self, node: Node) -> Form:
        facts = facts_of(node, self._in_whole)
        return frozenset(fact for fact in facts if _TELLING.fullmatch(fact) and not _OF_PLACE.fullmatch(fact))

    def _lower(self, ban: Ban) -> Program | None:
        program, target = self._small.copy(), replace(self._target, learnt=(*self._target.learnt, ban))
        try:
            for step in targeting.steps(program, (), target):
                apply_pass(program, step.step)
            targeting.check(program, target, ())
        except CannotLower:
            return None
        return program

    def _try_siblings(self, ban: Ban) -> Iterator[Lesson]:
        """The op's other forms in the program each take one try now, and else a round of their own."""
        others = {self._form_of(node): node for node in self._reducer.whole.graph if node.op == ban.op}
        banned: list[Form] = [ban.form]
        for form, node in list(others.items())[:_MOST_SIBLINGS]:
            if _is_covered(form, banned) or (alone := self._reducer.cut([node])) is None:
                continue
            with contextlib.suppress(CannotLower, Exhausted):
                if (fault := self._reducer.attempt(alone)) and fault.is_like(self._reducer.fault):
                    banned.append(form)
                    yield Lesson(Ban(node.op, form), fault.kind, str(fault), node.site)


def _is_covered(form: Form, banned: Sequence[Form]) -> bool:
    return any(other <= form for other in banned)
