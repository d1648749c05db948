"""Cut the merged rows into hunks, a block of the model each, and fold those that repeat."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache

from lowering.ir.graph import Graph, Node, Value
from lowering.ir.listing import INDENT, Listing
from lowering.ir.paths import common_module, joined, pattern_of
from lowering.passes import registry
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.edits import ADDED, KEPT, REMOVED, Row, module_of
from lowering.tools.diff.results import Hunk, Line

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


@cache
def _block_of(module: str) -> str:
    """The path up to its last number: "layers.3" for "layers.3.mlp.up"."""
    return module[: max((found.end() for found in _NUMBER.finditer(module)), default=0)]


class Hunks:
    def __init__(self, alignment: Alignment, rows: list[Row], context: int, is_shown: Callable[[Node], bool]) -> None:
        self._alignment, self._rows, self._context, self._is_shown = alignment, rows, context, is_shown

    def build(self, *, fold: bool) -> list[Hunk]:
        groups: dict[Hashable, list[tuple[str, list[int]]]] = {}
        for body in self._find_bodies():
            module = self._common_module(body)
            key = (_NUMBER.sub("0", module), self._outline(body)) if fold else len(groups)
            groups.setdefault(key, []).append((module, body))
        return [self._build_hunk(places[0][1], [module for module, _ in places]) for places in groups.values()]

    def _find_bodies(self) -> list[list[int]]:
        """The positions of each hunk's rows, from its first change to its last.

        One run of removals and additions may span blocks. Each block's share of it goes to a hunk of its own.
        """
        rows = self._rows
        bodies: list[list[int]] = []
        current: dict[str, list[int]] = {}  # the hunks that the latest run belongs to, by block
        kept: list[int] = []  # the rows since that run
        for at, row in enumerate(rows):
            is_change = row.kind and (row.sign != KEPT or self._context) and self._is_shown(row.node)
            if not is_change:
                if row.sign == KEPT:
                    kept.append(at)
                continue
            block = _block_of(module_of(row.node))
            if row.sign == KEPT and current and len(kept) < self._context:
                kept.append(at)  # it shows as context anyway
                continue
            if kept:
                is_near = block in current and len(kept) <= 2 * self._context
                current = {block: current[block]} if is_near else {}
                current.get(block, []).extend(kept)
                kept = []
            if block not in current:
                bodies.append(current.setdefault(block, []))
            current[block].append(at)
        return bodies

    def _common_module(self, body: list[int]) -> str:
        rows = [self._rows[at] for at in body]
        return common_module(module_of(row.node) for row in [row for row in rows if row.sign != KEPT] or rows)

    def _outline(self, body: list[int]) -> Hashable:
        """What two hunks must share to be the same change: all but the names of values and the blocks' numbers."""
        alignment, numbers = self._alignment, dict[Value, str]()
        block = _block_of(module_of(self._rows[body[0]].node))

        def name(value: Value) -> str:
            if value not in numbers:
                weight = (alignment.old.inputs.get(value) or alignment.new.inputs.get(value) or ("", ""))[1]
                is_local = value.producer is not None and block and _block_of(value.producer.module) == block
                origin = value.producer.op if is_local and value.producer else pattern_of(weight)
                numbers[value] = f"{len(numbers)} {origin}"
                if partner := alignment.matching.values.get(value):
                    numbers[partner] = numbers[value]
            return numbers[value]

        old, new = alignment.spell_old.with_names(name), alignment.spell_new.with_names(name)
        return tuple(_spell_row(self._rows[at], old, new) for at in body)

    def _build_hunk(self, body: list[int], modules: Sequence[str]) -> Hunk:
        rows = self._rows
        before, after = self._find_context(body[0], -1), self._find_context(body[-1], 1)
        if isinstance(rows[body[0]].part, str) and not before and rows[body[0] - 1].sign == KEPT:
            before = [body[0] - 1]  # a remark says nothing without its node
        old, new = self._alignment.spell_old, self._alignment.spell_new
        lines = [_spell_row(rows[at], old, new) for at in (*before[::-1], *body, *after)]
        sources = (rows[at].node.site.line for at in body if rows[at].sign != KEPT)
        return Hunk(joined(modules), list(modules), next(filter(None, sources), ""), _put_removals_first(lines))

    def _find_context(self, start: int, step: int) -> list[int]:
        found: list[int] = []
        at = start + step
        while len(found) < self._context and 0 <= at < len(self._rows) and self._rows[at].sign == KEPT:
            found.append(at)
            at += step
        return found


def _spell_row(row: Row, old: Listing, new: Listing) -> Line:
    spell = old if row.sign == REMOVED else new
    if isinstance(row.part, Graph):
        text = spell.header(row.part)
    elif row.part is None:
        text = spell.node(row.node) + ("  # moved" if row.kind == "moved" else "")
    else:
        text = f"# {row.part}: {spell.remarks(row.node, registry.abridge)[row.part]}"
    return Line(row.sign, INDENT * row.depth + text)


def _put_removals_first(lines: list[Line]) -> list[Line]:
    """Within each run of changes, as `git diff` has them."""
    ordered: list[Line] = []
    added: list[Line] = []
    for line in lines:
        if line.sign == KEPT:
            ordered += added
            added = []
        (added if line.sign == ADDED else ordered).append(line)
    return ordered + added
