"""Autocast leaves complex ops alone, so it must leave their real forms alone too."""

from __future__ import annotations

from collections.abc import Container, Iterator

import torch

from lowering.bridge import operators
from lowering.bridge.expansion import has_autocast_rule
from lowering.ir.graph import Arg, Argument, Graph, Node
from lowering.ir.ops import effects
from lowering.ir.regions import enclose
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.types import DType
from lowering.rewrite.editor import Editor

_ONLY_PROMOTE = ("aten.cat", "aten.stack", "aten.index_copy")


def _affected(graph: Graph, active: dict[str, Arg]) -> Iterator[tuple[Node, str, Arg]]:
    """The nodes whose dtype autocast chooses, with the device and dtype that it is on for."""
    for node in graph.nodes():
        if node.op == AUTOCAST:
            device, dtype, enabled = node.args[:3]
            inner = {key: it for key, it in active.items() if key != device} | ({device: dtype} if enabled else {})
            yield from _affected(node.subgraphs[0], inner)
        elif node.op.startswith("higher_order."):
            for subgraph in node.subgraphs:
                yield from _affected(subgraph, active)
        elif active and node.op.startswith("aten.") and effects.is_known(node) and node.packet not in _ONLY_PROMOTE:
            device = next((it.tensor.device.kind for it in node.operands if it.is_tensor), "")
            if device in active and has_autocast_rule(operators.resolve(node.op), device):
                yield node, device, active[device]


def _single(x: torch.Tensor) -> torch.Tensor:
    return x.float()


def widen_operands(editor: Editor, nodes: Container[Node]) -> None:
    """Autocast gives float32 to `polar`, `view_as_complex` and the transforms. Spell that out before they go."""
    for node, _, _ in _affected(editor.program.graph, {}):
        if node in nodes and not any(value.is_complex for value in node.operands):
            halves = [it for it in node.operands if it.is_tensor and it.tensor.dtype in (DType.float16, DType.bfloat16)]
            node.substitute({it: editor.call(_single, it, before=node) for it in dict.fromkeys(halves)})


def shield(graph: Graph, added: Container[Node]) -> None:
    """Move each new node that autocast would touch into a region where it is off."""
    for node, device, dtype in list(_affected(graph, {})):
        if node in added:
            enclose([node], AUTOCAST, [Argument("", it) for it in (device, dtype, False, False)], node, {})
