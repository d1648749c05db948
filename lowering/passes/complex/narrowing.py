"""`truncate_double`: complex128, and the float64 that is computed with it, in single precision."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from lowering.analysis.memory import Memory
from lowering.archive.blobs import Blob
from lowering.bridge import tensors
from lowering.errors import CannotLower, Problem
from lowering.ir import samples, signature
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import Data, Program
from lowering.ir.types import DType, TensorType
from lowering.passes.complex.regions import connected
from lowering.rewrite.editor import Editor

_SINGLE = {DType.float64: DType.float32, DType.complex128: DType.complex64}
_DOUBLE = {single: double for double, single in _SINGLE.items()}


def _cast(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    return x.to(dtype)


def narrow(editor: Editor, *, keep_signature: bool) -> int:
    """Returns how many values were narrowed. A real input keeps its dtype, and is cast as it comes in."""
    groups = connected(editor.program.graph, lambda value: value.is_tensor and value.tensor.dtype in _SINGLE)
    values = [value for group in groups if any(it.is_complex for it in group) for value in group]
    nodes = {node: None for value in values for node in (value.producer, *value.uses) if node}
    with editor.sharing.retyping(nodes):
        for node in nodes:
            _narrow_arguments(node)
        _narrow_values(editor, values, keep_signature)
    if keep_signature:
        _widen_outputs(editor, editor.program, {value.latest for value in values})
    return len(values)


def _narrow_values(editor: Editor, values: list[Value], keep_signature: bool) -> None:
    program, graph = editor.program, editor.program.graph
    written, given = Memory.of(program).written_inputs(), set(program.user_inputs)
    _check_ties(program, written, set(values))
    stored = samples.read(program) if given.intersection(values) else {}
    changed: dict[Value, Any] = {}
    converted: dict[Data, Data] = {}
    for value in values:
        kind = replace(value.tensor, dtype=_SINGLE[value.tensor.dtype])
        if value in given and (keep_signature or not value.is_complex):
            if value in written:
                raise CannotLower(f"cannot truncate {value.name}: the program writes to this input")
            cast = editor.call(_cast, value, kind.dtype, before=graph.first)
            value.replace_uses(cast, keep=[cast.producer])
            value.replacement = None
        elif program.weight_of(value):
            data = program.data_of(value)
            program.set_weight(value, converted.setdefault(data, _single(data, program.inputs[value].target)))
        else:
            value.type = kind
            if isinstance(sample := stored.get(value), Data):
                changed[value] = _single(sample, value.name)
    signature.set_samples(program, changed)


def _check_ties(program: Program, written: set[Value], narrowed: set[Value]) -> None:
    """Only equal weights stay tied. Other views of a weight's memory would no longer see what is written to it."""
    first: dict[Blob, tuple[Value, TensorType | None]] = {}
    for value in program.graph.inputs:
        if value in written and value.is_used and (weight := program.weight_of(value)):
            other, kind = first.setdefault(weight.blob, (value, weight.type))
            if (pair := {value, other}) & narrowed and (kind != weight.type or not pair <= narrowed):
                names = " and ".join(program.inputs[it].target for it in (other, value))
                raise CannotLower(f"cannot truncate {names}: they share memory that the program writes to")


def _narrow_arguments(node: Node) -> None:
    if node.op == "output" or node.subgraphs:
        return
    if not effects.is_known(node) or node.op.endswith(".dtype") and node.packet.startswith("aten.view"):
        raise CannotLower("cannot truncate", problems=[Problem(f"{node.site.op} needs its doubles", node.site)])
    for argument in node.arguments:
        if type(argument.value) is DType and argument.value in _SINGLE:
            node.set_arg(argument.name, _SINGLE[argument.value])
    if node.packet == "aten.float_power":
        node.retarget(node.op.replace("float_power", "pow"))


def _single(data: Data, name: str) -> Data:
    double = tensors.to_tensor(data)
    single = double.to(tensors.to_torch(_SINGLE[data.type.dtype]))
    if (single.isinf() & ~double.isinf()).any():
        raise CannotLower(f"cannot truncate {name}: it holds a value beyond the range of float32")
    dense, blob = tensors.to_data_like(single, data.type)
    return Data(replace(data.type, dtype=dense.dtype, strides=dense.strides, offset=0), blob)


def _widen_outputs(editor: Editor, program: Program, narrowed: set[Value]) -> None:
    graph = program.graph
    graph.outputs = [
        editor.call(_cast, it, _DOUBLE[it.tensor.dtype], before=graph.sink, like=it.producer)
        if type(it) is Value and it in narrowed and it.tensor.dtype in _DOUBLE and not spec.target
        else it
        for it, spec in zip(graph.outputs, program.outputs, strict=True)
    ]
