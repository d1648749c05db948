"""Control flow as straight code: `cond` as a choice between both branches' results, and short loops unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.ir import subgraphs
from lowering.ir.expressions import depends_on_data
from lowering.ir.graph import Arg, Graph, Node, Value, map_values
from lowering.ir.ops import effects, families
from lowering.ir.types import FLOATING, expressions_in
from lowering.rewrite.editor import Editor
from lowering.rewrite.rules import require

MOST_TURNS = 64
COND, MAP, SCAN, ASSOCIATIVE = (f"higher_order.{name}" for name in ("cond", "map_impl", "scan", "associative_scan"))
_DIVISIONS = families.aten("div floor_divide remainder fmod")
_TAKE_PLACES = frozenset(["index", "indices", "target", "offsets", "repeats"])


def flatten(editor: Editor, node: Node) -> str:
    """Replace a node of control flow, and return the name of the rule. Raises `CannotLower` before any edit."""
    sizes = (size for body in node.subgraphs for value in body.values() for size in expressions_in(value.type))
    require(not any(depends_on_data(name) for size in sizes for name in size.symbols), "its sizes depend on data")
    if node.op == COND:
        results, name = _choose(editor, node), "as_choice_of_both_branches"
    else:
        results, name = _unroll(editor, node), "as_unrolled_loop"
    editor.replace(node, results, heir=node.previous)
    return name


def _run(editor: Editor, body: Graph, operands: Sequence[Arg], before: Node) -> list[Arg]:
    assert before.graph is not None
    mapping = dict(zip(body.inputs, operands, strict=True))
    for copy in before.graph.copy_nodes(body.nodes(), mapping, before):
        editor.added.add(copy)
        if not copy.modules and "nn_module_stack" in before.metadata:
            copy.metadata = {**copy.metadata, "nn_module_stack": before.metadata["nn_module_stack"]}
    for inner, outer in zip(body.inputs, operands, strict=True):
        if type(outer) is Value and inner.is_tensor:
            editor.note_strides(outer, inner.tensor)
    return list(map_values(body.outputs, mapping.__getitem__))


def _can_fail(node: Node) -> bool:
    """Whether some values make the node raise, which the branch's condition may be there to prevent."""
    if node.op == effects.METADATA_ASSERT:
        return False
    if (
        not effects.is_pure(node)
        or node.subgraphs
        or node.op.startswith(("aten.linalg_", "aten.one_hot", "aten.inverse"))
    ):
        return node.packet not in ("aten.linalg_vector_norm", "aten.linalg_norm")
    if node.packet in _DIVISIONS and node.result.tensor.dtype not in FLOATING:
        return type(node.arg(1)) is Value
    return any(argument.name in _TAKE_PLACES and type(argument.value) is not int for argument in node.arguments)


def _choose(editor: Editor, node: Node) -> list[Value]:
    for inner in (inner for body in node.subgraphs for inner in body):
        require(not _can_fail(inner), f"{inner.site.op} is not safe to run in the branch that is not taken")
    for body in node.subgraphs:
        pairs = zip(body.outputs, node.results, strict=True)
        is_alike = all(type(a) is Value and a.is_tensor and a.tensor.shape == b.tensor.shape for a, b in pairs)
        require(is_alike, "its branches do not give tensors of one shape")
    if_true, if_false = (_run(editor, body, subgraphs.passed_by(node), node) for body in node.subgraphs)
    return editor.call(_where, node.args[0], if_true, if_false, before=node)  # type: ignore[no-any-return]


def _where(flag: Any, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(flag, Tensor):
        flag = torch.full((), flag, dtype=torch.bool, device=if_true[0].device)
    flag = (flag.reshape(()) if flag.dim() else flag).bool()
    return [torch.where(flag, a, b) for a, b in zip(if_true, if_false, strict=True)]


def _unroll(editor: Editor, node: Node) -> list[Value]:
    (body,), groups = node.subgraphs, node.args[1:]
    parts: list[Any] = [*groups[:3]] if node.op == SCAN else [(), *groups[:2]]
    carried, mapped, extra = parts
    turns = mapped[0].tensor.shape[0]
    require(
        isinstance(turns, int) and 0 < turns <= MOST_TURNS, f"its length is {turns}, not fixed at 1 to {MOST_TURNS}"
    )
    require(all(type(output) is Value for output in body.outputs), "its body returns more than tensors")
    rows: list[list[Value]] = []
    for turn in range(turns):
        row = [editor.call(torch.select, value, 0, turn, before=node) for value in mapped]
        if node.op != ASSOCIATIVE:
            results = _run(editor, body, [*carried, *row, *extra], node)
            carried, row = results[: len(carried)], results[len(carried) :]
        elif rows:
            row = _run(editor, body, [*rows[-1], *row, *extra], node)
        rows.append(row)
    return [*carried, *(editor.call(torch.stack, column, before=node) for column in zip(*rows, strict=True))]
