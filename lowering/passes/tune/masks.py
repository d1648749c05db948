"""Attention masks that hide nothing, as transformers makes for a model that was given none."""

from __future__ import annotations

import torch

from lowering.ir.graph import Node, Value
from lowering.passes.tune import finding
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding import eligibility
from lowering.rewrite.folding.contents import Contents

_MOST_BYTES = 1 << 26  # of a tensor on the way to a mask


def drop_open_masks(editor: Editor) -> int:
    """Each mask is computed to look at it. None is stored, since a converter may clamp a stored infinity."""
    attentions = [node for node in editor.program.graph if _has_mask(node) and finding.can_change(node, editor.memory)]
    if not attentions:
        return 0
    contents, constant = _find_constants(editor)
    masks = {node.arg("attn_mask") for node in attentions} & constant
    open_masks = {mask for mask in masks if _hides_nothing(contents[mask])}
    nodes = [node for node in attentions if node.arg("attn_mask") in open_masks]
    for node in nodes:
        editor.expand(node, _attend, node.all_arguments() | {"attn_mask": None})
    return len(nodes)


def _attend(arguments: dict[str, object]) -> object:
    return torch.ops.aten.scaled_dot_product_attention.default(**arguments)


def _has_mask(node: Node) -> bool:
    return node.op == "aten.scaled_dot_product_attention.default" and type(node.arg("attn_mask")) is Value


def _hides_nothing(mask: torch.Tensor) -> bool:
    return bool(mask.all() if mask.dtype == torch.bool else not mask.any())


def _find_constants(editor: Editor) -> tuple[Contents, set[Value]]:
    """The small tensors that follow from weights and literals, and that nothing writes."""
    program, memory = editor.program, editor.memory
    spoilt = eligibility.unpredictable_memory(program, memory)

    def is_steady(value: Value) -> bool:
        is_small = value.is_tensor and value.tensor.is_static and value.tensor.nbytes <= _MOST_BYTES
        return is_small and not memory.is_written(value) and memory.group(value) not in spoilt

    contents, constant = Contents(program), set(filter(is_steady, eligibility.readable_weights(program)))
    for node in program.graph:
        if constant.issuperset(node.operands) and all(map(is_steady, node.results)):
            if eligibility.can_compute(node, autocast=False):
                contents.nodes[node] = len(contents.nodes)
                constant.update(node.results)
    return contents, constant
