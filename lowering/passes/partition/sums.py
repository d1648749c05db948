"""Make a rank's term of a 16-bit sum in float32.

One device accumulates in float32 and rounds once. A term that is rounded on its own may overflow where the sum does
not, and loses the digits that are left when the terms cancel.
"""

from __future__ import annotations

from collections.abc import Collection

from lowering.analysis.sharding.transfers import HALVES
from lowering.ir import regions
from lowering.ir.graph import Argument, Node, Value
from lowering.ir.ops import families
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.types import DType
from lowering.passes.partition.nodes import Cursor


def widen(node: Node, cursor: Cursor, dtype: DType, terms: Collection[Value]) -> None:
    """`dtype` is that of the result on one device. `terms` are the operands that are partial sums themselves."""
    if node.packet in families.SUMS:
        node.set_arg("dtype", DType.float32)
        return
    for operand in dict.fromkeys(node.operands):
        if operand.is_tensor and operand.tensor.dtype in (*HALVES, DType.float32):
            rounded = operand if operand in terms else cursor.cast(operand, dtype)  # as autocast would
            node.replace_operand(operand, cursor.cast(rounded, DType.float32))
    if node.arg("out_dtype", None) is not None:
        node.set_arg("out_dtype", DType.float32)


def exempt_from_autocast(node: Node) -> None:
    """Autocast would narrow the operands again."""
    graph, device = node.graph, node.result.tensor.device.kind
    while graph is not None and (owner := graph.owner) is not None:
        if owner.op == AUTOCAST and owner.arg(0) == device:
            if owner.arg(2):
                settings = [Argument("", setting) for setting in (device, owner.arg(1), False, owner.arg(3))]
                regions.enclose([node], AUTOCAST, settings, node, graph.unknown)
            return
        graph = owner.graph
