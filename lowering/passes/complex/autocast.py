"""Autocast leaves complex ops alone, so it must leave their real forms alone too."""

from __future__ import annotations

from collections.abc import Container, Iterator

from torch import Tensor

from lowering.bridge import operators
from lowering.bridge.expansion import has_autocast_rule
from lowering.ir.graph import Arg, Argument, Graph, Node
from lowering.ir.ops import effects, families
from lowering.ir.regions import enclose
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.types import DType
from lowering.rewrite.editor import Editor

_HALVES = (DType.float16, DType.bfloat16)
_ONLY_PROMOTE = families.aten("cat stack index_copy")


def _find_affected(graph: Graph, active: dict[str, Arg]) -> Iterator[tuple[Node, str, Arg]]:
    """The nodes whose dtype autocast chooses, with the device and dtype that it is on for."""
    for node in graph.nodes():
        if node.op == AUTOCAST:
            device, dtype, enabled = node.args[:3]
            inner = {key: active[key] for key in active if key != device} | ({device: dtype} if enabled else {})
            yield from _find_affected(node.subgraphs[0], inner)
        elif node.op.startswith("higher_order."):
            for subgraph in node.subgraphs:
                yield from _find_affected(subgraph, active)
        elif active and node.op.startswith("aten.") and effects.is_known(node) and node.packet not in _ONLY_PROMOTE:
            device = next((value.tensor.device.kind for value in node.operands if value.is_tensor), "")
            if device in active and has_autocast_rule(operators.resolve(node.op), device):
                yield node, device, active[device]


def widen_operands(editor: Editor, nodes: Container[Node]) -> None:
    """Autocast gives float32 to `polar`, `view_as_complex` and the transforms. Spell that out before they go."""
    for node, _, _ in _find_affected(editor.program.graph, {}):
        if node in nodes and not any(value.is_complex for value in node.operands):
            halves = [value for value in node.operands if value.is_tensor and value.tensor.dtype in _HALVES]
            node.substitute({half: editor.call(Tensor.float, half, before=node) for half in dict.fromkeys(halves)})


def shield(graph: Graph, added: Container[Node]) -> None:
    """Move each new node that autocast would touch into a region where it is off."""
    for node, device, dtype in list(_find_affected(graph, {})):
        if node in added:
            enclose([node], AUTOCAST, [Argument("", arg) for arg in (device, dtype, False, False)], node, {})
