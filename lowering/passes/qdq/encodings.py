"""A folded program as a float model, with AIMET's encodings 2.0.0 beside it. docs/qdq.md has the format.

A converter names tensors as it likes. So each tensor that has an encoding is marked by a Q and a DQ whose scale is
-1 less the encoding's number, and the marks are taken out of the converted model.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowering.analysis import liveness
from lowering.analysis.structure.frozen import name_frozen
from lowering.bridge import operators
from lowering.errors import BadInput, Problem
from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.ir.types import DType, generic_size
from lowering.passes.qdq import ops, restoring, seal, stored
from lowering.passes.qdq.analysis import Analysis
from lowering.passes.qdq.params import Params
from lowering.rewrite.editor import Editor
from lowering.rewrite.precomputing import find_sources, store

VERSION = "2.0.0"
Encoding = dict[str, Any]
_WHOLE = {
    **{f"int{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (2, 4, 8, 16, 32)},
    **{f"uint{bits}": (0, (1 << bits) - 1) for bits in (2, 4, 8, 16)},
}


class Marked(NamedTuple):
    program: Program
    encodings: list[Encoding]  # by their numbers, without names
    unsaid: list[Problem]  # what the format lacks

    def to_json(self, marks: list[tuple[str, int]]) -> dict[str, Any]:
        """`marks` has the name of each marked tensor of the converted model, with its encoding's number."""
        return {"version": VERSION, "encodings": [{"name": name, **self.encodings[number]} for name, number in marks]}


class _Unsayable(Exception):
    pass


def mark(folded: Program) -> Marked:
    """The marked program computes what the folded one does, once the marks are taken out."""
    state = seal.state(folded)
    if state not in (seal.State.FOLDED, seal.State.ANNOTATED):
        raise BadInput("--encodings needs the records of qdq", hint="make -p qdq:mode=fold the last pass")
    program = replace(folded, others=[]).copy()
    staying = set(program.graph.walk())
    restoring.restore(program)
    marker = _Marker(program)
    with Editor(program) as editor:
        editor.may_go = lambda node: True
        for node in list(program.graph.walk()):
            if node.op in families.DEQUANTIZE and node in marker.analysis.calls:
                marker.visit(editor, node, was_folded=node not in staying)
    program.remove_weights(liveness.unused_weights(program))
    unsaid = [*marker.unsaid, *marker.analysis.unread]
    unsaid += (node.problem("it stays in the model") for node in program.graph.walk() if ops.is_fake_quantize(node))
    return Marked(program, list(map(json.loads, marker.numbers)), unsaid)


class _Marker:
    def __init__(self, program: Program) -> None:
        self.analysis, self._program, self._names = Analysis(program), program, name_frozen(program)
        self.numbers: dict[str, int] = {}  # by the encoding's text
        self.unsaid: list[Problem] = []
        self._floats: dict[tuple[Value, str], Value] = {}

    def visit(self, editor: Editor, node: Node, *, was_folded: bool) -> None:
        codes = node.arg(0)
        is_weight = not was_folded and node.result in self.analysis.constants and node.graph is self._program.graph
        if not (was_folded or is_weight):
            self.unsaid.append(node.problem("it was not folded, and stays in the model"))
            return
        try:
            text = json.dumps(self._encode(node, is_weight))
        except _Unsayable as error:
            self.unsaid.append(node.problem(f"{error}, so the tensor stays float"))
            text = ""
        if not is_weight:
            source = codes.producer.arg(0)
        elif (source := self._floats.get((codes, text))) is None or not text:
            target = (
                self._program.inputs[first].target if (first := next(iter(find_sources(node.result)), None)) else ""
            )
            name = self._names.get(target) or f"{target or node.name}_float"
            source = self._floats[codes, text] = store(self._program, node.result, name)
        number = self.numbers.setdefault(text, len(self.numbers)) if text else None
        editor.expand(node, _mark, source, number, node.result.tensor.dtype)

    def _encode(self, node: Node, is_weight: bool) -> Encoding:
        params, maker = self.analysis.calls[node], node.arg(0).producer
        if not is_weight and not self.analysis.agree(params, self.analysis.calls[maker]):
            raise _Unsayable("the format cannot say that a DQ disagrees with its Q")
        if node.result.tensor.dtype is not DType.float32:
            raise _Unsayable(f"it is {node.result.tensor.dtype}, not float32")
        parts = params.scale, params.zero_point, params.quant_min, params.quant_max
        scales, zeros, lows, highs = (stored.numbers(self._program, params, part) for part in parts)
        if not (scales and zeros and lows and highs):
            raise _Unsayable("the format has no scale that is computed at run time")
        shape, layout = _lay_out(params, node.result)
        dtype = _name_dtype(params, lows[0], highs[0])
        if not is_weight and _WHOLE.get(dtype, (lows[0], highs[0])) != (lows[0], highs[0]):
            self.unsaid.append(node.problem(f"the format cannot clip {dtype} to {lows[0]:g}..{highs[0]:g}"))
        if any(zero != int(zero) for zero in zeros):
            raise _Unsayable("the format has no fractional zero point")

        def nest(numbers: Any, dtype: torch.dtype) -> Any:
            flat = torch.tensor(list(numbers), dtype=dtype)
            return (flat.reshape(shape) if len(flat) > 1 else flat[0].expand(shape)).tolist()

        offsets = {"y_zero_point": nest(zeros, torch.int64)} if any(zeros) else {}
        return {"output_dtype": dtype, "y_scale": nest(scales, torch.float32), **offsets, **layout}


def _name_dtype(params: Params, low: float, high: float) -> str:
    """The narrowest that holds the codes."""
    if params.dtype.name.startswith("float8"):
        return params.dtype.name.replace("_", "")
    holding = [name for name, (least, most) in _WHOLE.items() if least <= low and high <= most]
    if not holding:
        raise _Unsayable(f"the format has no dtype for {low:g}..{high:g}")
    return min(holding, key=lambda name: (_WHOLE[name][1] - _WHOLE[name][0], name[0] != params.dtype.name[0]))


def _lay_out(params: Params, value: Value) -> tuple[list[int], Encoding]:
    """The shape of the scales, and the keys that place them."""
    varying = [at for at, axis in enumerate(params.axes) if axis.blocks != 1]
    if not varying:
        return [], {}
    if len(varying) == 1 and params.axes[varying[0]].block == 1:
        return [params.axes[varying[0]].blocks], {"axis": varying[0]}
    sizes = [axis.block or generic_size(size) for axis, size in zip(params.axes, value.tensor.shape, strict=True)]
    blocked = [at for at, size in enumerate(sizes) if size != 1] or [len(sizes) - 1]
    if len(blocked) > 1 or not value.tensor.is_static:
        raise _Unsayable("the format has blocks along one static axis alone")
    return [axis.blocks for axis in params.axes], {"axis": blocked[0], "block_size": sizes[blocked[0]]}


def _mark(x: torch.Tensor, number: int | None, dtype: torch.dtype) -> Any:
    if number is None:
        return x.to(dtype)
    arguments = -1.0 - number, 0, -128, 127, torch.int8
    codes = operators.call("quantized_decomposed.quantize_per_tensor.default", (x, *arguments), {})
    return operators.call("quantized_decomposed.dequantize_per_tensor.default", (codes, *arguments), {})
