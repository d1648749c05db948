"""Shorten a table whose rows repeat from block to block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from lowering.analysis.structure.scopes import plain_path
from lowering.analysis.structure.stacks import Stack, Structure
from lowering.ir.paths import spans
from lowering.ir.program import Program


def by_block(program: Program, rows: Iterable[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Merge rows that differ only in the number of their block. The order and the width of the rows stay.

    A row starts with the path of a module or weight, and its other cells are hashable. A merged row starts with
    "model.layers.*.mlp (the same in 30 blocks)", or with "model.layers.{0-3,7}.mlp (...)" if it is not in all.
    """
    table = [tuple(row) for row in rows]
    if len(table) < 2:
        return table
    structure = Structure(program)
    places = {block.path: place for block, place in structure.place.items()}
    groups: dict[tuple[Any, ...], tuple[tuple[Any, ...], list[int]]] = {}
    seen: Counter[Sequence[Any]] = Counter()
    for row in table:
        seen[row] += 1  # a row that one block has twice stays two rows
        stack, at, rest = _split(plain_path(row[0]), places)
        groups.setdefault((stack, rest, seen[row], *row[1:]), (row, []))[1].append(at)
    return [
        (f"{label(stack, numbers)}{rest} (the same in {len(numbers):,} blocks)", *row[1:]) if len(numbers) > 1 else row
        for (stack, rest, *_), (row, numbers) in groups.items()
    ]


def _split(path: str, places: dict[str, tuple[Stack, int]]) -> tuple[Stack | None, int, str]:
    """The innermost stack of several blocks that a path lies in, its block's number, and the rest of the path."""
    head = path
    while head:
        if head in places and len(places[head][0].blocks) > 1:
            return *places[head], path[len(head) :]
        head = head.rpartition(".")[0]
    return None, 0, path


def label(stack: Stack, numbers: Sequence[int]) -> str:
    """A path for some blocks of a stack: `layers.*`, `layers.{0-3,7}` or `layers.2`."""
    if len(numbers) == 1:
        return stack.blocks[numbers[0]].path
    return stack.prefix + ("*" if len(numbers) == len(stack.blocks) else f"{{{spans(numbers)}}}")
