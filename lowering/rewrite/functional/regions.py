"""Inline the regions that run once, such as `torch.autocast` and `torch.no_grad`. Autocast becomes casts."""

from __future__ import annotations

import torch

from lowering.bridge import operators
from lowering.bridge.expansion import has_autocast_rule
from lowering.errors import CannotLower
from lowering.ir.graph import Graph, Node
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.regions import inline
from lowering.ir.subgraphs import AUTOCAST, WRAPPERS
from lowering.ir.types import FLOATING, REAL_OF, DType, TensorType
from lowering.rewrite.editor import Editor, hand_over
from lowering.rewrite.tracer import TraceError


def inline_regions(editor: Editor, graph: Graph, autocast: frozenset[str] = frozenset()) -> int:
    """`autocast` holds the kinds of device for which it is on. Returns how many regions there were."""
    count = 0
    for node in graph:
        if not node.op.startswith("higher_order."):
            if autocast:
                _spell_out_casts(editor, node, autocast)
            continue
        inside = autocast
        if node.op == AUTOCAST:
            inside = autocast | {node.arg(0)} if node.arg(2) else autocast - {node.arg(0)}
        count += sum(inline_regions(editor, subgraph, inside) for subgraph in node.subgraphs)
        if node.op in WRAPPERS or node.op == "higher_order.hints_wrapper":
            for last in inline(node.subgraphs[0]).nodes[-1:]:
                hand_over(node, last)
            count += 1
    return count


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


def _spell_out_casts(editor: Editor, node: Node, devices: frozenset[str]) -> None:
    """Whatever autocast's policy for an op, it runs the op in the dtype that the result was recorded with."""
    results = [value.tensor.dtype for value in node.results if value.is_tensor]
    if not results or not node.op.startswith("aten.") or effects.written_by(node):
        return
    dtype = REAL_OF.get(results[0], results[0])
    floats = [value for value in dict.fromkeys(node.operands) if value.is_tensor and value.tensor.dtype in FLOATING]
    others = [
        value
        for value in floats
        if value.tensor.device.kind in devices and value.tensor.dtype not in (dtype, DType.float64)
    ]
    if not others or dtype not in FLOATING:
        return
    op = operators.resolve(node.op)
    if any(has_autocast_rule(op, device) for device in devices) or not _holds_as_it_is(editor, node):
        node.substitute({value: editor.call(_cast, value, dtype, before=node) for value in others})
        if not _holds_as_it_is(editor, node):
            problem = node.problem("the casts inside it cannot be told from its result")
            raise CannotLower("cannot inline an autocast region", problems=[problem])


def _holds_as_it_is(editor: Editor, node: Node) -> bool:
    """Whether the op gives its recorded dtypes outside the region too."""
    try:
        inferred = editor.tracer.infer(node)
    except TraceError:
        return False
    pairs = zip(leaves_of(node.outputs), inferred, strict=False)
    return all(old.tensor.dtype == new.dtype for old, new in pairs if old and isinstance(new, TensorType))
