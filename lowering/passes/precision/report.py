"""What the pass did: the share of the work that is narrow, each island, and the error."""

from __future__ import annotations

from math import prod

from lowering.ir.graph import Node
from lowering.ir.ops import families
from lowering.ir.paths import fold_paths
from lowering.ir.types import DType
from lowering.passes.base import Changes
from lowering.passes.precision import kinds
from lowering.passes.precision.search import Trial
from lowering.support.sections import Table, plural


def _count_work(node: Node) -> int:
    """Multiplications, at the samples' sizes."""
    result, operands = node.results[0].tensor, [value.tensor for value in node.operands if value.is_tensor]
    if node.packet in families.ATTENTION:
        return 2 * result.numel * operands[1].sizes[-2]
    if node.packet in families.CONVOLUTIONS | families.TRANSPOSED_CONVOLUTIONS:
        is_transposed = node.packet in families.TRANSPOSED_CONVOLUTIONS or node.arg("transposed", False)
        return (operands[0] if is_transposed else result).numel * prod(operands[1].sizes[1:])
    left = operands[1] if node.packet in ("aten.addmm", "aten.baddbmm") else operands[0]
    return result.numel * prod(left.sizes[-1:])


def changes_of(trial: Trial, narrow: DType, budget: float) -> Changes:
    rewriter = trial.rewriter
    products = {node: _count_work(node) for node in trial.program.graph.walk() if node.packet in kinds.MATRIX_WORK}
    narrowed = [node for node in products if node.results[0].tensor.dtype is narrow]
    share = sum(map(products.__getitem__, narrowed)) / total if (total := sum(products.values())) else 1.0
    islands: dict[tuple[str, str], list[Node]] = {}
    for node, reason in rewriter.islands.items():
        islands.setdefault((node.module, reason), []).append(node)
    rows = [(module or "(top level)", (len(nodes), reason)) for (module, reason), nodes in islands.items()]
    scaled = sum(map(bool, rewriter.forms.exponents.values()))
    summary = (
        f"{len(narrowed):,} of {plural(len(products), 'matrix product')} ({share:.0%} of their work) are in {narrow}, "
        f"with {plural(len(islands), 'island')} and a relative error of {trial.error:.2g}\n"
        f"scaled {plural(scaled, 'value')}, clamped {plural(rewriter.clamped, 'fill')}, "
        f"and added {plural(rewriter.forms.casts, 'dtype cast')}"
    )
    counts = {"products": len(products), "narrow_products": len(narrowed), "islands": len(islands)}
    listed = [
        {"module": module, "reason": reason, "nodes": [node.name for node in nodes], "line": nodes[0].site.line}
        for (module, reason), nodes in islands.items()
    ]
    folded = [(module, *rest) for module, rest in fold_paths(rows, [module for module, _ in rows])]
    return Changes(
        summary,
        counts | {"scaled": scaled, "clamped": rewriter.clamped, "casts": rewriter.forms.casts},
        [Table("Islands", ("module", "nodes", "why"), folded)],
        {"to": str(narrow), "share": share, "error": trial.error, "islands": listed},
        error_bound=budget,
    )
