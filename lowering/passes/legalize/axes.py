"""Finish what the rules on axes began: a value with too many is left only between reshapes, or is a weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod

from lowering.archive.blobs import ComputedBlob
from lowering.ir.elements import row_major
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program
from lowering.ir.types import TensorType
from lowering.rewrite.catalogue.views import reshaped
from lowering.rewrite.editor import Editor

RESHAPE = "aten.reshape.default"


def fuse_reshapes(editor: Editor, is_legal: Callable[[Node], bool]) -> None:
    """Make one reshape of each two, where the first is illegal or a rule made it."""
    nodes = [node for node in editor.program.graph.walk() if node.op == RESHAPE]
    loose = {node for node in nodes if node in editor.added or not is_legal(node)}
    for node in nodes:
        earlier = node.operands[0].producer
        if earlier is None or earlier.op != RESHAPE or earlier not in loose:
            continue
        if not editor.memory.is_pinned(node.result):
            loose.update(editor.expand(node, reshaped, earlier.operands[0], node.result.tensor.shape))


def relabel_weights(editor: Editor, max_rank: int) -> int:
    """Give fewer axes to each weight that has too many and is only reshaped. Returns how many there were."""
    program, count = editor.program, 0
    written = {spec.target for spec in program.outputs}
    for value in program.weight_inputs:
        if not value.is_tensor or value.tensor.rank <= max_rank or program.inputs[value].target in written:
            continue
        weight, users = program.weight_of(value), list(value.uses)
        if weight is None or weight.is_pickled or value.mentions or any(user.op != RESHAPE for user in users):
            continue
        shapes = [user.result.tensor.sizes for user in users if user.result.tensor.rank <= max_rank]
        _relabel(program, value, shapes[0] if shapes else (prod(value.tensor.sizes),))
        for user in users:
            editor.expand(user, reshaped, value, user.result.tensor.shape)
        count += 1
    return count


def _relabel(program: Program, value: Value, shape: tuple[int, ...]) -> None:
    """Its bytes stay as they are, unless they lie in another order."""
    name = program.inputs[value].target
    weight = program.weights[name]
    assert weight.type is not None
    blob, offset = weight.blob, weight.type.offset
    if weight.data is not None and not weight.type.is_contiguous:
        blob, offset = ComputedBlob(weight.type.nbytes, partial(row_major, weight.data)), 0
    layout = {"shape": shape, "strides": TensorType.dense(weight.type.dtype, shape).strides, "offset": offset}
    program.weights[name] = replace(weight, type=replace(weight.type, **layout), blob=blob)  # type: ignore[arg-type]
    value.type = replace(value.tensor, **layout)  # type: ignore[arg-type]
