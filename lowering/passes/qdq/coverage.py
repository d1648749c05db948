"""Which compute ops an integer back end can run, and the float islands between them."""

from __future__ import annotations

from dataclasses import dataclass, field

from lowering.analysis.groups import Groups
from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.types import FLOATING
from lowering.passes.qdq import flow, ops
from lowering.passes.qdq.analysis import Analysis, reads_elements, slots

_PRODUCTS = families.MATRIX_PRODUCTS | families.ALL_CONVOLUTIONS
_INTEGER_KERNELS = ("quantized_decomposed.", "quantized.", "aten._int_mm", "aten._scaled_mm", "higher_order.out_dtype")


@dataclass
class Coverage:
    quantized: list[Node] = field(default_factory=list)
    weight_only: list[Node] = field(default_factory=list)  # float ops too
    floats: list[Node] = field(default_factory=list)
    islands: list[list[Node]] = field(default_factory=list)


def is_product(node: Node) -> bool:
    return node.packet in _PRODUCTS


def _is_float(value: Value) -> bool:
    return value.is_tensor and (value.tensor.dtype in FLOATING or value.is_complex)


def measure(analysis: Analysis, nodes: list[Node]) -> Coverage:
    """A compute op reads float activations or weights. It is quantized if it reads them all, bias aside, quantized."""
    coverage, quantized = Coverage(), set[Node]()
    islands, in_float = Groups[Node](), set[Node]()
    for node in nodes:
        if (
            node.op in families.QDQ
            or node in analysis.fakes
            or not reads_elements(node)
            or all(value in analysis.constants for value in node.results)
        ):
            continue
        if node.op.startswith(_INTEGER_KERNELS) and not ops.is_fake_quantize(node):
            coverage.quantized.append(node)
            continue
        edges = analysis.edges.get(node, {})
        operands = {key: value for key, value in slots(node) if _is_float(value) and not _is_bias(node, key)}
        floats = [value for key, value in operands.items() if key not in edges or not edges[key].params]
        if not operands or node.subgraphs:
            continue
        if not flow.carried_by(node):
            if not floats or _is_fused_clamp(node, quantized):
                quantized.add(node)
                coverage.quantized.append(node)
                continue
            coverage.floats.append(node)
            if any(value in analysis.weights and value not in floats for value in operands.values()):
                coverage.weight_only.append(node)
        in_float.add(node)
        for value in floats:
            if value.producer in in_float:
                islands.join(value.producer, node)
    coverage.islands = islands.split(coverage.floats)
    return coverage


def _is_bias(node: Node, key: str) -> bool:
    return key == "bias" or (key == "self" and node.packet in ("aten.addmm", "aten.baddbmm"))


def _is_fused_clamp(node: Node, quantized: set[Node]) -> bool:
    """A back end clamps as it requantizes the result of the op before."""
    if node.packet.removesuffix("_") not in families.CLAMPS:
        return False
    value = node.operands[0]
    is_requantized = any(user.op in families.QUANTIZE for user in node.result.uses)
    return value.producer in quantized and len(value.uses) == 1 and is_requantized
