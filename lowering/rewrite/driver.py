"""Apply rules until every node is legal.

A rule is taken only if all the nodes that it makes are legal, or can be made so by further rules. That is worked
out on the rules' templates, before the graph is touched, and gives each template a depth: how many rules must
follow it at most. The nodes that a rule made may only take rules of less depth, so the driver cannot loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from lowering.errors import CannotLower
from lowering.ir.graph import Node
from lowering.rewrite.editor import Editor
from lowering.rewrite.rules import Match, Matcher, Rules

if TYPE_CHECKING:
    from lowering.bridge.recorder import Template

_MOST_DEPTH = 12
_MOST_SWEEPS = 20  # a sweep mends what the new strides of the last one disturbed, so it takes two or three


class Driver:
    """With `stepwise`, the first rule that applies is taken, and what it leaves illegal waits for the next sweep.

    `objection` says why a node is not legal. A match that only adjusts a call is passed over if that still stands.
    """

    def __init__(
        self,
        editor: Editor,
        rules: Rules,
        is_legal: Callable[[Node], bool],
        *,
        stepwise: bool = False,
        objection: Callable[[Node], str] = lambda node: "",
    ) -> None:
        self._objection = objection
        self.replaced: dict[Node, str] = {}  # with the name of the rule
        self.refused: dict[Node, str] = {}  # with the first reason that a rule gave; empty if none has to do with it
        self._editor, self._rules, self._is_legal, self._stepwise = editor, rules, is_legal, stepwise
        self._depths: dict[Template, int] = {}
        self._hopeless: dict[Template, str] = {}
        self._tried: dict[Template, str] = {}  # in this search: those that failed, or are being worked out

    def run(self) -> None:
        """Afterwards each node is legal, or is in `refused`."""
        for _ in range(_MOST_SWEEPS):
            self.refused.clear()
            changed = self.sweep()
            self._editor.settle()
            if not changed:
                return
        illegal = (node for node in self._editor.program.graph.walk() if not self._is_legal(node))
        self.refused = dict.fromkeys(illegal, "its rules undo each other")

    def sweep(self, nodes: Iterable[Node] | None = None) -> bool:
        """Visit these nodes, or all, and return whether any was replaced."""
        count = len(self.replaced)
        if nodes is None:
            self._editor.forget_memory()
        nodes = list(self._editor.program.graph.walk() if nodes is None else nodes)
        for patterns in self._rules.patterns():
            for node in nodes:
                if node.graph and (matchers := patterns.find_all(node.op)):
                    self._rewrite(node, matchers, _MOST_DEPTH)
        for node in nodes:
            if node.graph and node not in self.refused:
                self._legalize(node, _MOST_DEPTH)
        return len(self.replaced) > count

    def can_legalize(self, node: Node) -> bool:
        """Whether the node is legal or has a rule that leads there. The graph stays as it is."""
        return self._is_legal(node) or not isinstance(
            self._choose(node, self._rules.matchers_of(node), _MOST_DEPTH), str
        )

    def _legalize(self, node: Node, limit: int) -> None:
        if (
            not self._is_legal(node)
            and (reason := self._rewrite(node, self._rules.matchers_of(node), limit)) is not None
        ):
            self.refused[node] = reason

    def _rewrite(self, node: Node, matchers: Iterable[Matcher], limit: int) -> str | None:
        """Return None, or why no rule was taken."""
        chosen = self._choose(node, matchers, limit)
        if isinstance(chosen, str):
            return chosen
        match, depth = chosen
        try:
            made = self._editor.expand(node, match.function, *match.args, kwargs=match.kwargs, inner=match.inner)
        except CannotLower as error:
            return error.message
        self.replaced[node] = match.name
        for new in [] if self._stepwise else made:
            self._legalize(new, depth)
        return None

    def _choose(self, node: Node, matchers: Iterable[Matcher], limit: int) -> tuple[Match, int] | str:
        """The first match of less depth than `limit`, or the first reason why there is none."""
        reasons: list[str] = []
        for match, template in self._offers(node, matchers, reasons):
            if self._stepwise:
                return match, 0
            self._tried.clear()
            depth = self._depth_of(template, _MOST_DEPTH)
            if depth is None:
                reason = self._hopeless.setdefault(template, self._tried.get(template, ""))
                reasons.append("" if match.adjusts else reason)
            elif depth < limit:
                return match, depth
        return next(filter(None, reasons), "")

    def _offers(self, node: Node, matchers: Iterable[Matcher], reasons: list[str]) -> Iterator[tuple[Match, Template]]:
        for matcher in matchers:
            match = None
            try:
                match = matcher(node, self._editor.memory)
                if match is None or all(map(self._is_legal, (*match.inner, node))):
                    continue
                template, _ = self._editor.tracer.trace(match.function, match.args, match.kwargs)
            except CannotLower as error:
                reasons.append("" if match and match.adjusts else error.message)
            else:
                if not (match.adjusts and self._repeats_objection(node, template)):
                    yield match, template

    def _repeats_objection(self, node: Node, template: Template) -> bool:
        again = (new for new in template.graph if new.op == node.op and not self._is_legal(new))
        return any(self._objection(new) == self._objection(node) for new in again)

    def _depth_of(self, template: Template, limit: int) -> int | None:
        """None if its nodes cannot all be made legal."""
        if template in self._depths:
            return self._depths[template]
        if template in self._tried or template in self._hopeless or not limit:
            return None
        self._tried[template], depth = "", 0
        for node in template.graph:
            if self._is_legal(node):
                continue
            offers = self._offers(node, self._rules.matchers_of(node), [])
            depths = (self._depth_of(inner, limit - 1) for _, inner in offers)
            if (found := next((found for found in depths if found is not None), None)) is None:
                self._tried[template] = f"its rule needs {node.site.op}"
                return None
            depth = max(depth, found + 1)
        self._depths[template] = depth
        return depth
