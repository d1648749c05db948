"""The steps of `decompose`, in their order."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import NamedTuple

from lowering.analysis.conjugates import copy_where_resolved
from lowering.errors import Problem
from lowering.ir.ops import is_core
from lowering.ir.program import Program
from lowering.rewrite.editor import Editor
from lowering.rewrite.functional.conjugates import resolve_before_viewing
from lowering.rewrite.functional.decomposer import Decomposer, declare_functional, is_leftover
from lowering.rewrite.functional.regions import inline_regions
from lowering.rewrite.functional.writes import remove_writes

_ROUNDS = 20  # far more than it takes; a round repairs what the last one's new strides and writes disturbed


class Done(NamedTuple):
    decomposed: Counter[str]
    writes: int
    regions: int
    left: list[Problem]


def decompose(program: Program, *, to_core: bool) -> Done:
    with Editor(program) as editor:
        editor.may_go = partial(is_leftover, editor)
        decomposer = Decomposer(editor)
        regions = inline_regions(editor, program.graph)
        original = {node: node.op for node in program.graph.walk()}
        copy_where_resolved(program.graph)
        decomposer.alias_idle_ops()
        decomposer.expand("functional")
        decomposer.expose_aliases()
        writes = remove_writes(editor)
        for _ in range(_ROUNDS):
            editor.settle()
            if not (decomposer.expand("core" if to_core else "functional") or resolve_before_viewing(editor)):
                break
            editor.settle()
            remove_writes(editor)
        else:
            raise AssertionError("the decompositions do not come to an end")
    declare_functional(program)
    left = []
    for node in program.graph.walk():
        if to_core and is_core(node.op):
            continue
        if node in decomposer.failed:
            left.append(node.problem(decomposer.failed[node]))
        elif to_core:
            left.append(Problem(f"{node.site.op} has no Core ATen form", node.site))
    return Done(Counter(original[node] for node in decomposer.replaced if node in original), writes, regions, left)
