"""Hold all values of a dtype in another, and leave a cast where an op or the caller needs the old one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from lowering.bridge import operators
from lowering.errors import CannotLower
from lowering.ir import ops
from lowering.ir.graph import Node, Value, map_values, values_in
from lowering.ir.leaves import leaves_of
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.legalize.edges import SUBSTITUTES
from lowering.rewrite import narrowing
from lowering.rewrite.editor import Editor
from lowering.targets import widths


def find_values(program: Program, dtype: DType, *, keeps_signature: bool) -> list[Value]:
    """Those of the dtype, less the ones that already lie only between a cast and what needs the dtype."""
    values = (value for graph in program.graph.graphs() for value in graph.values())
    given = set(program.user_inputs) if keeps_signature else set()
    sink = program.graph.sink if keeps_signature else None

    def is_settled(value: Value) -> bool:
        node = value.producer
        if value in given or (node and value in widths.results_in_int64(node)):
            users = [user for user in value.uses if user is not sink and not _needs(user, value)]
            return all(widths.is_cast(user) and user.result.tensor.dtype is not dtype for user in users)
        if node and widths.is_cast(node) and node.operands[0].tensor.dtype is not dtype:
            return all(user is sink or _needs(user, value) for user in value.uses)
        return False

    return [value for value in values if value.is_tensor and value.tensor.dtype is dtype and not is_settled(value)]


def _needs(user: Node, value: Value) -> bool:
    """Whether the user takes the value only where it must be int64, or only for its sizes."""
    return user.op != "output" and not widths.is_cast(user) and value not in widths.values_held(user)


def substitute(editor: Editor, dtype: DType, values: list[Value], *, keeps_signature: bool) -> None:
    program = editor.program
    kept = program.user_inputs if keeps_signature else ()
    touched = {node for value in values for node in (value.producer, *value.uses)}
    narrowing.narrow(editor, {dtype: SUBSTITUTES[dtype]}, values, keep_inputs=kept, keep_outputs=keeps_signature)
    if dtype is DType.int64:
        for node in [node for node in program.graph.walk() if node in touched and node.op.startswith("aten.")]:
            _widen_operands(editor, node)
            _narrow_results(editor, node)
    editor.forget_memory()


def _widen_operands(editor: Editor, node: Node) -> None:
    def widen(value: Value) -> Value:
        is_narrow = value.is_tensor and value.tensor.dtype is DType.int32
        return editor.call(torch.Tensor.to, value, DType.int64, before=node) if is_narrow else value

    for name in widths.arguments_in_int64(node):
        node.set_arg(name, map_values(node.arg(name), widen))


def _find_wide_results(editor: Editor, node: Node) -> Iterable[Value]:
    """Those that are labelled int32, where the op gives int64."""
    labelled = [value for value in node.results if value.is_tensor and value.tensor.dtype is DType.int32]
    if not labelled:
        return []
    try:
        template, _ = editor.tracer.trace(operators.call, (node.op, node.args, node.kwargs), {})
    except CannotLower as error:
        raise CannotLower("cannot do without int64", problems=[node.problem(error.message)]) from error
    pairs = zip(node.results, values_in(leaves_of(template.result)), strict=False)
    return [old for old, new in pairs if old in labelled and new.tensor.dtype is DType.int64]


def _narrow_results(editor: Editor, node: Node) -> None:
    schema = ops.schema(node.op)
    for name, setting in (("dtype", DType.int32), ("out_int32", True)):
        if schema and name in schema.parameters and _find_wide_results(editor, node):
            node.set_arg(name, setting)
    for value in _find_wide_results(editor, node):
        value.type = replace(value.tensor, dtype=DType.int64)
        if value.is_used:
            cast = editor.call(torch.Tensor.to, value, DType.int32, before=node.next, like=node)
            value.replace_uses(cast, keep=[cast.producer])
            value.replacement = None
