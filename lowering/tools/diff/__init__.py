"""Compare two programs by their structure. Imports no torch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import translate
from functools import cache

from lowering.analysis.snapshot import changes
from lowering.errors import BadInput
from lowering.ir.codec.text import without_collection
from lowering.ir.graph import Node
from lowering.ir.program import Program, stored_bytes
from lowering.tools.diff import outline, scales, weights
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.edits import KEPT, REMOVED, Edits, Row, module_of
from lowering.tools.diff.hunks import Hunks
from lowering.tools.diff.results import Diff, OpCount, Side

_KINDS = ("added", "removed", "changed", "moved", "annotated")


def compare(
    old: Program,
    new: Program,
    *,
    context: int | None = 2,
    modules: Sequence[str] = (),
    fold: bool = True,
    quick: bool = False,
) -> Diff:
    """What differs between two programs, and between the other models of their archives.

    `context` is the number of unchanged lines around a change; with None there are no hunks. `modules` are globs
    that limit it to some modules' nodes and weights. `quick` believes the weights' CRCs, and reads none.
    """
    is_wanted = _build_selector(modules, [*old.models, *new.models])
    ours, theirs = ({model.name: model for model in program.models} for program in (old, new))
    if len(ours) == len(theirs) == 1:
        pairs, renamed = {old.name: (old, new)}, changes({"model": old.name}, {"model": new.name})
    else:
        pairs = {name: (ours[name], theirs[name]) for name in ours if name in theirs}
        renamed = changes(*({f"model {name}": "present" for name in models} for models in (ours, theirs)))
    with without_collection():
        diffs = {name: _compare(*pair, context, is_wanted, fold, quick) for name, pair in pairs.items()}
    is_first_shared = old.name in pairs and pairs[old.name][1] is new
    diff = diffs.pop(old.name) if is_first_shared else Diff(side(old), side(new))
    diff.models = diffs
    diff.archive += [] if modules else renamed
    return diff


def side(program: Program) -> Side:
    return Side(program.label, None, program.graph.node_count, stored_bytes(program.weights.values()))


def _compare(
    old: Program, new: Program, context: int | None, is_wanted: Callable[[str], bool] | None, fold: bool, quick: bool
) -> Diff:
    diff = Diff(side(old), side(new))
    alignment = Alignment(old, new)
    if is_wanted is None:
        spell_old, spell_new = alignment.spell_old, alignment.spell_new
        diff.signature = outline.signature(old, new, spell_old, spell_new)
        diff.annotations = changes(outline.annotated(old, spell_old), outline.annotated(new, spell_new))
        diff.archive, diff.notes = outline.archive(old, new), outline.notes(old, new)
    diff.weights = weights.compare(alignment, is_wanted or (lambda path: True), quick=quick)

    def is_shown(node: Node) -> bool:
        return is_wanted is None or is_wanted(module_of(node))

    rows = Edits(alignment).rows()
    edited = [row for row in rows if row.sign != KEPT and is_shown(row.node)]
    diff.nodes = _count_edits(edited, alignment)
    if edited:
        before, after = (Counter(node.op for node in side.graph.walk() if is_shown(node)) for side in (old, new))
        diff.ops = [OpCount(op, before[op], after[op]) for op in sorted(before | after) if before[op] != after[op]]
        diff.scales, rows = scales.sum_up(alignment, rows, is_shown) if fold else ([], rows)
        diff.hunks = [] if context is None else Hunks(alignment, rows, context, is_shown).build(fold=fold)
    return diff


def _count_edits(edited: list[Row], alignment: Alignment) -> dict[str, int]:
    """A pair of nodes counts once. The `return` of a subgraph that came or went is not a node."""
    partners = alignment.matching.nodes
    found = {
        (row.kind, partners.get(row.node, row.node) if row.sign == REMOVED else row.node)
        for row in edited
        if row.node.target != "output" or row.kind in ("changed", "annotated")
    }
    counts = Counter(kind for kind, _ in found)
    return {kind: counts[kind] for kind in _KINDS}


def _build_selector(globs: Sequence[str], programs: Sequence[Program]) -> Callable[[str], bool] | None:
    """Whether a module or weight is, or lies below, one that a glob names."""
    if not globs:
        return None
    paths = {node.module for program in programs for node in program.graph.walk()}
    paths.update(*(program.weights for program in programs))
    tests = [re.compile(f"{translate(glob)}|{translate(glob + '.*')}").match for glob in globs]
    for glob, test in zip(globs, tests, strict=True):
        if not any(map(test, paths)):
            from lowering.analysis.structure.selection import near_paths

            known = {path.rsplit(".", cut)[0] for path in paths if path for cut in range(path.count(".") + 1)}
            raise BadInput(f"--module {glob} matches no module of either program", hint=near_paths(glob, sorted(known)))
    return cache(lambda path: any(test(path) for test in tests))
