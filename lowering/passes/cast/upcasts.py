"""Make every user of a narrowed weight compute in the dtype that it had."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lowering.ir.graph import Argument, Node, Value
from lowering.ir.ops import effects
from lowering.ir.subgraphs import AUTOCAST, bindings, capture
from lowering.ir.types import DType, TensorType
from lowering.rewrite.editor import Editor

# These pass their operands on as they are, to subgraphs that no other node shares.
_ENTERED = (AUTOCAST, "higher_order.wrap_with_set_grad_enabled", "higher_order.cond")


def visit_users(weight: Value, restore: Callable[[Value, Node], None]) -> None:
    """Call `restore` for each use, in subgraphs too, so that a wide copy lives no longer than the layer runs."""
    pending = [weight]
    for value in pending:
        for node in list(value.uses):
            if node.op == effects.METADATA_ASSERT:
                node.arguments = node.arguments[:1]
            elif node.op in _ENTERED:
                for inner in (inner for inner, outer in bindings(node) if outer is value):
                    inner.type = value.type
                    pending.append(inner)
            else:
                restore(value, node)


def is_lookup(node: Node, table: Value) -> bool:
    return node.op == "aten.embedding.default" and node.arg("weight") is table


def insert(editor: Editor, weight: Value, scale: Value | None, compute: DType) -> None:
    def restore(value: Value, node: Node) -> None:
        if is_lookup(node, value):
            _gather_first(editor, node, scale and capture(value.graph, scale), compute)
        else:
            node.replace_operand(value, _widen(value, scale and capture(value.graph, scale), compute, node))

    visit_users(weight, restore)


def _gather_first(editor: Editor, node: Node, scale: Value | None, compute: DType) -> None:
    """An embedding casts only the rows that it gathered."""
    graph, result = node.graph, node.result
    assert graph is not None
    tensor_type = replace(result.tensor, requires_grad=False)

    def gather(table: Value) -> Value:
        gathered = TensorType.dense(
            table.tensor.dtype, (*tensor_type.shape[:-1], table.tensor.shape[1]), tensor_type.device
        )
        arguments = {"weight": table, "indices": node.arg("indices")}
        return graph.add(node.op, arguments, gathered, before=node, like=node).result

    rows = gather(node.arg("weight"))
    scale = gather(scale) if scale is not None and scale.tensor.sizes[0] > 1 else scale
    if scale is not None and scale.tensor.rank > tensor_type.rank:  # one index gives one row
        row = TensorType.dense(compute, scale.tensor.shape[1:], tensor_type.device)
        scale = graph.add("aten.select.int", {"self": scale, "dim": 0, "index": 0}, row, before=node, like=node).result
    wide = _widen(rows, scale, compute, node)
    editor.replace(node, wide, heir=wide.producer, is_checked=False)


def _widen(value: Value, scale: Value | None, compute: DType, before: Node) -> Value:
    graph, tensor_type = value.graph, replace(value.tensor, dtype=compute)
    arguments = [Argument("self", value), Argument("dtype", compute, keyword=True)]
    like = before if before is not graph.sink else None
    wide = graph.add("aten._to_copy.default", arguments, tensor_type, before=before, like=like).result
    if scale is None:
        return wide
    return graph.add("aten.mul.Tensor", {"self": wide, "other": scale}, tensor_type, before=before, like=like).result
