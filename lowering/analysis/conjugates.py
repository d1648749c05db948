"""Which values are lazy conjugates or negations. A file does not record it, so it is told from the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.ir.graph import Graph, Node, Value
from lowering.ir.ops import effects, families


def _made_conjugate(node: Node) -> Sequence[Value]:
    """The results that PyTorch computes afresh and then conjugates lazily."""
    match node.op:
        case "aten.fft_ifft.default" | "aten.fft_ihfft.default":
            is_lazy = not node.operands[0].is_complex
        case "aten.fft_ihfft2.default" | "aten.fft_ihfftn.default":
            dims = node.arg("dim", (-2, -1) if node.packet.endswith("2") else None)
            is_lazy = len(dims or node.arg("s", None) or node.operands[0].tensor.shape) == 1
        case "aten.linalg_lu_solve.default":
            is_lazy = not node.arg("left", True) and node.result.is_complex
        case "aten.svd.default" if node.arg("compute_uv", True):
            return [value for value in node.results[2:] if value.is_complex]
        case _:
            is_lazy = False
    return node.results if is_lazy else ()


def copy_where_resolved(graph: Graph, aliased_by: Callable[[Node], list[Value]] = effects.aliased_by) -> None:
    """Resolving a lazy conjugate or negation gives fresh memory, where resolving a plain tensor gives the operand.

    Export lets no lazy value into or out of a `cond`, and none into a loop, so each graph stands alone.
    """
    lazy: dict[str, set[Value]] = {"aten.resolve_conj": set(), "aten.resolve_neg": set()}
    conjugated, negated = lazy.values()
    for node in graph.walk():
        conjugated.update(_made_conjugate(node))
        has_lazy_operand = any(value in conjugated or value in negated for value in node.operands)
        if not (sources := aliased_by(node) if has_lazy_operand else effects.aliased_by(node)):
            continue
        source = sources[0]
        if source in lazy.get(node.packet, ()):
            node.retarget("aten.clone.default")
            continue
        if (source in conjugated) != (node.packet in families.CONJUGATIONS):
            conjugated.update(value for value in node.results if value.is_complex)
        if (source in negated) != (
            node.packet == "aten._neg_view" or (node.packet == "aten.imag" and source in conjugated)
        ):
            negated.update(node.results)
