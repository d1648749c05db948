"""Bring each complex node to ops that have rules, by PyTorch's own definitions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lowering.bridge import expansion, operators
from lowering.errors import CannotLower
from lowering.ir.graph import Node
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects, families
from lowering.passes.complex import regions, table
from lowering.rewrite.editor import Editor

NO_REAL_FORM = "no real form"
_QUERIES = families.SIZE_QUERIES - {"aten.sym_numel"}


def has_rule(op: str) -> bool:
    if table.find(op) is None:
        return False
    return op == "aten.copy_.default" or not operators.schema_of(operators.resolve(op)).is_mutable


def _must_expand(op: Any, arguments: Any, result: Any) -> bool:
    leaves = leaves_of((arguments, result))
    is_complex = any(isinstance(arg, complex) or (isinstance(arg, torch.Tensor) and arg.is_complex()) for arg in leaves)
    is_complex |= bool((found := table.find(str(op))) and found.always)
    return is_complex and not has_rule(str(op)) and str(op.overloadpacket) not in _QUERIES


def _expand_op(op: str, args: Any, kwargs: Any) -> Any:
    return expansion.expand(_must_expand, operators.resolve(op), args, kwargs)


def expand(editor: Editor, nodes: Iterable[Node]) -> dict[Node, str]:
    """Replace the nodes that have no rule. Returns those that could not be, with the reason."""
    failed = {}
    editor.forget_memory()
    for node in nodes:
        if node.op == "aten.sym_size.int" or node.op.startswith("higher_order."):
            continue
        try:
            if has_rule(node.op):
                continue
            if node.packet in regions.FACTORISATIONS or not effects.is_known(node):
                raise CannotLower(NO_REAL_FORM)
            if _reshapes_an_input(node):
                raise CannotLower("it changes the shape of an input or a weight in place")
            editor.expand(node, _expand_op, node.op, node.args, node.kwargs)
        except CannotLower as error:
            failed[node] = error.message
    return failed


def _reshapes_an_input(node: Node) -> bool:
    if not effects.is_in_place(node) or node.packet == "aten.detach_":
        return False
    target = node.operands[0]
    while target.producer is not None and effects.is_in_place(target.producer):
        target = target.producer.operands[0]
    return target.producer is None and torch.Tag.inplace_view in operators.resolve(node.op).tags
