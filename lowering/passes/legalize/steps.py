"""The steps of the pass, in order."""

from __future__ import annotations

from collections import Counter

from lowering.analysis import liveness
from lowering.errors import CannotLower, Problem
from lowering.ir.program import Program
from lowering.rewrite import catalogue
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.functional.decomposer import make_functional
from lowering.rewrite.selections import remove_selections
from lowering.support.sections import plural
from lowering.targets.legality import Legality
from lowering.targets.target import Target


def legalize(program: Program, target: Target) -> tuple[Counter[tuple[str, str]], list[Problem]]:
    """Return how many of the program's nodes each rule replaced, by op and rule, and the rules' notes."""
    legality, original = Legality(program, target), set(program.graph.walk())
    liveness.remove_dead_nodes(program, lambda node: not legality.is_legal(node))
    with Editor(program) as editor:
        editor.may_go = lambda node: True
        make_functional(editor)
        editor.tracer.dependence = legality.dependence
        selections = remove_selections(editor, legality.is_legal)
        driver = Driver(editor, catalogue.load(), legality.is_legal)
        driver.run()
    problems = [
        Problem(f"{legality.objection(node)}, and {reason or 'there is no rule for it'}", node.site)
        for node, reason in driver.refused.items()
        if node.graph
    ]
    if problems:
        raise CannotLower(f"{plural(len(problems), 'node')} cannot be made legal", problems=problems)
    replaced = dict.fromkeys(selections, remove_selections.__name__) | driver.replaced
    return Counter((node.site.op, rule) for node, rule in replaced.items() if node in original), editor.notes
