"""Make the weights that a call writes to into inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lowering.bridge import tensors
from lowering.ir import threaded
from lowering.ir.graph import Value
from lowering.ir.program import InputKind, InputSpec, OutputSpec, Program
from lowering.rewrite.editor import Editor
from lowering.rewrite.functional.decomposer import make_functional

_WRITES = ("buffer_mutation", "parameter_mutation")


def make_explicit(program: Program, is_wanted: Callable[[Value], bool] = lambda value: True) -> dict[str, Value]:
    """Return the new inputs, by the names that they had as weights. The program becomes functional."""
    with Editor(program) as editor:
        make_functional(editor)
    weights = {program.inputs[value].target: value for value in program.weight_inputs}
    outputs = list(zip(program.graph.outputs, program.outputs, strict=True))
    renewed = {spec.target: new for new, spec in outputs if spec.kind in _WRITES and is_wanted(weights[spec.target])}
    state = {name: weights[name] for name in renewed}
    if not state:
        return state
    stored = {name: program.data_of(value) for name, value in state.items()}
    contents = {name: tensors.to_data(tensors.to_tensor(data), data.type.device) for name, data in stored.items()}
    threaded.extend_call(program, contents)
    kept = [(output, spec) for output, spec in outputs if spec.kind not in _WRITES or spec.target not in state]
    program.graph.outputs = [*(output for output, _ in kept), *renewed.values()]
    program.outputs = [*(spec for _, spec in kept), *[OutputSpec()] * len(state)]
    blobs = {data.blob for data in stored.values() if data.blob.size}
    aliases = [value for name, value in weights.items() if program.weights[name].blob in blobs and not value.is_used]
    program.remove_weights([*state.values(), *aliases])
    with Editor(program) as editor:
        for name, value in state.items():
            old, value.type = value.tensor, replace(contents[name].type, requires_grad=False)
            value.name = _claim(program, f"{threaded.ARGUMENT}_{name}")
            program.graph.inputs.append(value)
            program.inputs[value] = InputSpec(InputKind.USER)
            editor.note_strides(value, old)
    return state


def _claim(program: Program, wanted: str) -> str:
    name = "".join(char if char.isascii() and char.isalnum() else "_" for char in wanted).lower()
    if name in program.graph.names:
        return program.graph.fresh_name(name)
    program.graph.names.add(name)
    return name
