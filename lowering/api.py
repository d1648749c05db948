"""The public functions. Each takes a `Program`, a path, or a live `ExportedProgram`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from lowering.driver import pipeline
from lowering.errors import BadInput
from lowering.ir import storage
from lowering.ir.program import Program
from lowering.passes import custom, options, registry
from lowering.passes.base import Pass

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from lowering.tools.verification.results import Verification


def load(path: str | os.PathLike[str]) -> Program:
    """Open a `.pt2` file. Weights stay on disk, and nothing in the file is executed."""
    return storage.load(path)


def _as_program(source: Any) -> Program:
    if isinstance(source, Program):
        return source
    if isinstance(source, str | os.PathLike):
        return load(source)
    from torch.export import ExportedProgram

    from lowering.bridge import exported

    if not isinstance(source, ExportedProgram):
        raise TypeError(f"expected a Program, a path or an ExportedProgram, not {type(source).__name__}")
    return exported.from_exported(source)


def _as_pass(step: Any) -> Pass:
    if isinstance(step, str):
        return registry.parse(step)
    return step if isinstance(step, Pass) else options.build(custom.from_function(step), {})


@overload
def lower(program: Program | str | os.PathLike[str], *passes: str | Callable[..., Any]) -> Program: ...
@overload
def lower(program: ExportedProgram, *passes: str | Callable[..., Any]) -> ExportedProgram: ...
def lower(program: Any, *passes: Any) -> Any:
    """Apply passes and return the result. The argument is left as it was.

    A pass is spelt as on the command line, or is a function on a `torch.fx.GraphModule`.
    An `ExportedProgram` gives an `ExportedProgram`; a `Program` or a path gives a `Program`.
    """
    steps = list(map(_as_pass, passes))
    if splitter := next((step for step in steps if step.writes_folder), None):
        raise BadInput(f"{splitter.name} writes a folder of programs", hint="use `lower-model run -o DIR`")

    def fresh() -> Program:
        return program.copy() if isinstance(program, Program) else _as_program(program)

    result = fresh()
    with pipeline.blaming_input(fresh):
        reports = pipeline.apply(result, steps)
    for entry in reports:
        for warning in entry.changes.warnings:
            warnings.warn(f"{entry.name}: {warning}", stacklevel=2)
    if isinstance(program, Program | str | os.PathLike):
        return result
    from lowering.bridge.exported import to_exported

    return to_exported(result, program)


def save(program: Any, path: str | os.PathLike[str]) -> None:
    """Write a `.pt2` file. An earlier file at `path` stays whole unless the new one is."""
    storage.save(_as_program(program), path)


def verify(
    a: Any, b: Any, *, inputs: Mapping[str, Any] | None = None, atol: float | None = None, rtol: float | None = None
) -> Verification:
    """Run both programs and compare `b` with `a`. The result is true if they agree; `str` of it says how well.

    `b` may be the path of a back end's own file, such as `model.onnx`, which runs in that back end's runtime.
    """
    from lowering.targets.backends import formats
    from lowering.tools.verification import compare

    if isinstance(b, str | os.PathLike) and (backend := formats.of_suffix(Path(b).suffix)):
        backend.check_runnable(Path(b))
        return compare.verify_file(_as_program(a), Path(b), backend, inputs=inputs, atol=atol, rtol=rtol)
    candidate = Path(b) if isinstance(b, str | os.PathLike) and os.path.isdir(b) else _as_program(b)
    return compare.verify(_as_program(a), candidate, inputs=inputs, atol=atol, rtol=rtol)
