"""Keep lazy conjugates right. A file does not record which values are, so decompositions take none to be."""

from __future__ import annotations

import torch

from lowering.ir.ops import effects, families
from lowering.rewrite.editor import Editor

_MAY_RETURN_LAZY = ("aten.fft_i", "aten.linalg_", "aten.svd", "higher_order.")


def resolve_before_viewing(editor: Editor) -> bool:
    """`view_as_real`, which `real` and `imag` decompose to, fails on a lazy conjugate. No write may be left.

    Returns whether any node was replaced.
    """
    graph, changed = editor.program.graph, False
    lazy = {value for inner in graph.graphs() if inner.owner is not None for value in inner.inputs}
    for node in graph.walk():
        if node.packet == "aten.view_as_real":
            if node.operands[0] in lazy:
                editor.expand(node, _resolved_pairs, node.operands[0])
                changed = True
        elif (
            node.packet in families.CONJUGATIONS
            or node.op.startswith(_MAY_RETURN_LAZY)
            or not lazy.isdisjoint(effects.aliased_by(node))
        ):
            lazy.update(node.results)
    return changed


def _resolved_pairs(z: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(z.clone())
