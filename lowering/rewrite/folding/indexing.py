"""Ops that select from any tensor by a mask or by counts. Once those are known, plain indices do the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lowering.bridge import tensors
from lowering.ir.graph import Argument, Node, Value
from lowering.ir.subgraphs import capture
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding.dependence import is_mask

Contents = Callable[[Value], torch.Tensor | None]

_INDEXED = ("aten.index.Tensor", "aten.index_put.default", "aten.index_put_.default")


def make_static(node: Node, contents: Contents, editor: Editor) -> bool:
    """Rewrite the node in place, if it is such an op and `contents` knows its selector. Its results stay."""
    if node.annotations or not node.operands or not node.operands[0].is_tensor:
        return False

    def constant(indices: torch.Tensor) -> Value:
        assert node.graph is not None
        data = tensors.to_data(indices, node.operands[0].tensor.device)
        return capture(node.graph, editor.constant(f"indices_{node.name}", data))

    if node.op in _INDEXED:
        return _replace_masks(node, contents, constant)
    if node.op == "aten.masked_select.default":
        x, mask = node.operands
        if x.tensor.rank and x.tensor.shape == mask.tensor.shape and (known := contents(mask)) is not None:
            return _become(node, "aten.index.Tensor", indices=tuple(map(constant, known.nonzero().unbind(1))))
    elif node.op == "aten.repeat_interleave.self_Tensor":
        tensor, dim = node.operands[0].tensor, node.arg("dim", None if node.operands[0].tensor.rank != 1 else 0)
        if dim is not None and type(size := tensor.shape[dim]) is int and (counts := contents(node.arg(1))) is not None:
            indices = constant(torch.arange(size).repeat_interleave(counts))
            return _become(node, "aten.index_select.default", dim=dim, index=indices)
    elif node.op == "aten.tensor_split.tensor_indices_or_sections" and (cuts := contents(node.arg(1))) is not None:
        dim = node.arg("dim", 0)
        if cuts.dim():
            return _become(node, "aten.tensor_split.indices", indices=tuple(cuts.tolist()), dim=dim)
        return _become(node, "aten.tensor_split.sections", sections=int(cuts), dim=dim)
    return False


def _replace_masks(node: Node, contents: Contents, constant: Callable[[torch.Tensor], Value]) -> bool:
    indices: list[Any] = []
    shape = node.operands[0].tensor.shape
    for index in node.arg(1):
        mask = contents(index) if is_mask(index) and index.tensor.rank else None
        if mask is not None and tuple(mask.shape) == shape[len(indices) : len(indices) + mask.dim()]:
            indices += map(constant, mask.nonzero().unbind(1))
        elif is_mask(index):
            return False
        else:
            indices.append(index)
    if not any(map(is_mask, node.arg(1))):
        return False
    node.set_arg(1, tuple(indices))
    return True


def _become(node: Node, op: str, **rest: Any) -> bool:
    node.retarget(op, [node.arguments[0], *(Argument(name, arg) for name, arg in rest.items())])
    return True
