"""Which values are lazy conjugates or negations. A file does not record it, so it is told from the ops."""

from __future__ import annotations

from lowering.ir import effects
from lowering.ir.graph import Graph, Value

CONJUGATE = ("aten._conj", "aten.conj", "aten.adjoint", "aten.mH", "aten.matrix_H")
_CONJUGATE_OF_REAL = ("aten.fft_ifft.default", "aten.fft_ihfft.default")


def copy_where_resolved(graph: Graph) -> None:
    """Resolving a lazy conjugate or negation gives fresh memory, where resolving a plain tensor gives the operand.

    Export lets no lazy value into or out of a `cond`, and none into a loop, so each graph stands alone.
    """
    lazy: dict[str, set[Value]] = {"aten.resolve_conj": set(), "aten.resolve_neg": set()}
    conjugated, negated = lazy.values()
    for node in graph.walk():
        if node.op in _CONJUGATE_OF_REAL and not node.operands[0].is_complex:
            conjugated.update(node.results)
        if not (sources := effects.aliased_by(node)):
            continue
        source = sources[0]
        if source in lazy.get(node.packet, ()):
            node.retarget("aten.clone.default")
            continue
        if (source in conjugated) != (node.packet in CONJUGATE):
            conjugated.update(value for value in node.results if value.is_complex)
        if (source in negated) != (
            node.packet == "aten._neg_view" or (node.packet == "aten.imag" and source in conjugated)
        ):
            negated.update(node.results)
