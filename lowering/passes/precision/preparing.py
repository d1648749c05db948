"""Bring a program into the form that the rewriter expects, while it is still in its own dtypes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lowering.ir import ops
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.passes.precision import literals
from lowering.passes.precision.literals import is_float
from lowering.passes.precision.running import Ranges
from lowering.rewrite.editor import Editor
from lowering.rewrite.folding import folder
from lowering.rewrite.folding.storing import Policy
from lowering.rewrite.functional.decomposer import make_functional
from lowering.rewrite.patterns import Pattern

_RMS = Pattern(lambda x, dim, keepdim, eps: (x.pow(2).mean(dim, keepdim) + eps).rsqrt())
_WIDEST_SPAN = 2.0**24  # between the largest square and the least mean of them, that one scale serves
_FOLDED_BYTES = 1 << 20  # of a table that is better computed now, in full precision


def prepare(program: Program) -> None:
    with Editor(program) as editor:
        make_functional(editor)
    folder.fold(program, Policy(_FOLDED_BYTES), {})
    with Editor(program) as editor:
        for node in program.graph:
            if node.op == effects.METADATA_ASSERT:
                program.graph.remove(node)
            elif (schema := ops.schema(node.op)) and "pointwise" in schema.tags or node.packet == "aten.where":
                _spell_promotion(editor, node)


def _spell_promotion(editor: Editor, node: Node) -> None:
    """PyTorch makes float32 of numbers and integers, whatever the rest computes in."""
    floats = [value.tensor for value in (*node.results, *node.operands) if is_float(value)]
    if not floats:
        return
    if node.packet == "aten.where" and literals.numbers_of(node):
        editor.expand(node, _choose, node.arg("condition"), node.arg("self"), node.arg("other"), floats[0].dtype)
        return
    for name in ("self", "other", "exponent"):
        if type(operand := node.arg(name, None)) is Value and operand.is_tensor and not is_float(operand):
            if not operand.is_complex and node.packet not in families.CASTS:
                node.set_arg(name, editor.call(Tensor.to, operand, floats[0].dtype, before=node))


def _choose(condition: Tensor, a: Tensor | float, b: Tensor | float, dtype: torch.dtype) -> Tensor:
    a, b = (
        x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=condition.device)
        for x in (a, b)
    )
    return torch.where(condition, a, b)


def scale_norms_by_row(program: Program, ranges: Ranges, largest: float) -> int:
    """Where the rows of a spelt-out RMS norm differ too much for one scale, divide each by its own peak first."""
    count = 0
    with Editor(program) as editor:
        for node in program.graph:
            if node.packet == "aten.rsqrt" and (found := _RMS.find(node, editor.memory)):
                x, dim, keepdim, eps = map(found.arguments.get, ("x", "dim", "keepdim", "eps"))
                squares, total = ranges.peaks[found.nodes[0].result.name], ranges.lows[node.operands[0].name]
                if keepdim and type(eps) is float and eps > 0 and squares > min(total * _WIDEST_SPAN, largest * 2**10):
                    editor.expand(node, _by_peak_of_row, x, dim, eps, inner=found.nodes[:-1])
                    count += 1
    return count


def _by_peak_of_row(x: Tensor, dim: list[int], eps: float) -> Tensor:
    peak = x.abs().amax(dim, keepdim=True).clamp(min=math.sqrt(eps))
    relative, floor = x / peak, peak.reciprocal() * math.sqrt(eps)
    return ((relative * relative).mean(dim, keepdim=True) + floor * floor).rsqrt() / peak
