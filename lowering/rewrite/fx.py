"""Run a function that edits a `torch.fx.GraphModule` on a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from lowering.bridge import operators
from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir.graph import values_in
from lowering.ir.program import Program
from lowering.rewrite.editor import Editor
from lowering.rewrite.fx_reader import Reader
from lowering.rewrite.fx_writer import Writer


class Edits(NamedTuple):
    """Counts of nodes. One that was changed counts as removed and added."""

    added: int
    removed: int


def apply_function(program: Program, function: Callable[[fx.GraphModule], Any]) -> Edits:
    """Edit the program as `function` edits its graph module. What the function raises passes through.

    The module is like `ExportedProgram.graph_module`: weights are placeholders, and `meta["val"]` is fake.
    The function edits it in place, or returns another module or a `PassResult`. New nodes may call any torch
    function, method or submodule, or read a tensor attribute; they become ATen ops and constants, and the
    types of all that follows are inferred again. The inputs and the number of outputs must stay.
    """
    with Editor(program) as editor:
        editor.may_go = None  # what is dead is for the function to say
        writer = Writer(editor.tracer.fakes)
        module = writer.write(program.graph)
        with editor.tracer.fakes.shapes.trusted():
            result = function(module)
        result = getattr(result, "graph_module", result)
        if not isinstance(result, fx.GraphModule | bool | int | None):
            raise BadInput(f"the function returned a {type(result).__name__}, where a GraphModule or None is expected")
        reader = Reader(writer, editor)
        reader.read(result if isinstance(result, fx.GraphModule) else module, program.graph)
    _check_annotations(program)
    schemas = (operators.schema_of(operators.resolve(node.op)) for node in editor.added if node.op.startswith("aten."))
    if program.is_functional and any(schema.is_mutable for schema in schemas):
        program.fields = {**program.fields, "verifiers": ["TRAINING"]}
    return Edits(len(editor.added), len(reader.removed))


def _check_annotations(program: Program) -> None:
    problems = [
        Problem(f"its annotation refers to {value.name}", node.site)
        for node in (*program.graph.walk(), program.graph.sink)
        for value in values_in(node.annotations)
        if value.producer is not None and value.producer.graph is None
    ]
    if problems:
        raise CannotLower("the function removed values that annotations refer to", problems=problems)
