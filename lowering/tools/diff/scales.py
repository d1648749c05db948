"""Another calibration changes the numbers of every Q and DQ. They get a line for each tensor, and no hunk."""

from __future__ import annotations

from collections.abc import Callable

from lowering.analysis.snapshot import Change
from lowering.ir.annotation_keys import QPARAMS
from lowering.ir.graph import Node, map_values
from lowering.ir.ops import families
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.edits import ADDED, KEPT, REMOVED, Row, module_of

_NUMBERS = ("scale", "zero_point")


def sum_up(alignment: Alignment, rows: list[Row], is_shown: Callable[[Node], bool]) -> tuple[list[Change], list[Row]]:
    """The changes, and the rows with those nodes as kept ones."""
    partners, values = alignment.matching.nodes, alignment.matching.values

    def is_rescaled(new: Node) -> bool:
        old = partners[new]
        if not old.op == new.op or new.op not in families.QDQ or _spell(old) == _spell(new) or not _spell(new):
            return False
        ours, theirs = ({**node.all_arguments(), **dict.fromkeys(_NUMBERS)} for node in (old, new))
        return bool(map_values(ours, values.get) == theirs)

    changed = [row.node for row in rows if (row.sign, row.kind, row.part) == (ADDED, "changed", None)]
    if not (found := [node for node in changed if is_shown(node) and is_rescaled(node)]):
        return [], rows
    nodes = {*found, *map(partners.__getitem__, found)}
    changes = [
        Change(f"{module_of(node) or '(top level)'}, {node.arg(0).name}", _spell(partners[node]), _spell(node))
        for node in found
        if node.op in families.QUANTIZE or node.arg(0).producer not in nodes
    ]
    same_nodes = {row.node for row in rows if row.part == QPARAMS and row.sign == REMOVED and row.kind == "annotated"}
    same_nodes |= set(map(partners.__getitem__, same_nodes))
    kept = [
        row._replace(sign=KEPT, kind="") if row.node in nodes and row.part is None else row
        for row in rows
        if not (row.node in nodes and row.sign == REMOVED and row.part is None)
        if not (row.node in same_nodes and row.part == QPARAMS)  # the records only repeat the numbers
    ]
    return changes, kept


def _spell(node: Node) -> str:
    scale, zero = (node.arg(name, None) for name in _NUMBERS)
    if not (isinstance(scale, int | float) and isinstance(zero, int | float)):
        return ""
    return f"{scale:.8g}" + (f" at {zero}" if zero else "")
