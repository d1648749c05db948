"""The copy of a program that a converter gets: flat, on the CPU, and with nothing that stock PyTorch would execute.

The call specs, guards, sample inputs and other members of the archive are left behind. So the converter needs no class
of the model's library, and is given no pickle.
"""

from __future__ import annotations

import re
from dataclasses import replace

from lowering.analysis.obstacles import find_written
from lowering.archive.blobs import MemoryBlob
from lowering.errors import CannotLower, Problem
from lowering.ir import devices, hazards, storage, threaded
from lowering.ir.call_text import output_names
from lowering.ir.graph import Argument, Node, Value, target_of
from lowering.ir.program import USER_OUTPUT, ModuleCall, OutputSpec, Program
from lowering.ir.trees import Tree
from lowering.ir.types import CPU, DType, LiteralType
from lowering.targets.backends.formats import Backend


def passed_inputs(program: Program) -> list[Value]:
    """The inputs of a back end's file: all but those that export fixed to one value."""
    return [value for value in program.user_inputs if not isinstance(value.type, LiteralType)]


def returned_outputs(program: Program) -> dict[str, int]:
    """The outputs of a back end's file, by name, each with its position among the program's. Constants are not."""
    taken = {value.name for value in program.graph.inputs}
    names, keys = {}, output_names(program)
    if state := threaded.names_of(program):
        own = [key.removeprefix("[0]") for key in keys[: -len(state)]]
        keys = [*own, *(f"{value.name}_out" for value in program.user_inputs[-len(state) :])]
    for position, (key, output) in enumerate(zip(keys, program.user_outputs, strict=True)):
        if type(output) is Value:
            name = re.sub(r"\W+", "_", key, flags=re.ASCII).strip("_")
            name = name if name.isidentifier() else f"output_{name}"
            while name in taken:
                name += "_out"
            taken.add(name)
            names[name] = position
    return names


def clean(program: Program, backend: Backend) -> Program:
    """Raises `CannotLower` for a program that must not be handed over."""
    if not backend.keeps_state and (written := find_written(program)):
        hint = "-p stateless makes state an input and an output"
        raise CannotLower(f"a {backend.suffix} file would lose what a call writes to {', '.join(written)}", hint=hint)
    if not backend.takes_numbers and (
        numbers := [value.name for value in passed_inputs(program) if not value.is_tensor]
    ):
        message = f"a {backend.suffix} file takes only tensors, and {numbers[0]} is a number"
        raise CannotLower(message, hint="export it as a tensor, or with a fixed value")
    copy = replace(program, others=[]).copy()
    copy.name, copy.origin, copy.guards, copy.samples = "model", None, [], MemoryBlob(b"")
    copy.members = storage.plain_members()
    copy.calls = [ModuleCall({**call.fields, "signature": None}) for call in copy.calls]
    copy.persist_weights()  # ExecuTorch can fail on those outside `state_dict`
    _flatten_inputs(copy)
    _flatten_outputs(copy)
    devices.move(copy, lambda device: CPU)
    _copy_shared_outputs(copy)
    if found := hazards.find(copy):
        raise CannotLower(f"{program.label} is not given to a converter", problems=list(map(Problem, found)))
    return copy


def _flatten_inputs(program: Program) -> None:
    for value in program.user_inputs:
        if isinstance(value.type, LiteralType):
            value.replace_uses(value.type.value)
            program.graph.inputs.remove(value)
            del program.inputs[value]
    program.argument_names = [value.name for value in program.user_inputs]
    program.in_tree = Tree.of_call(len(program.argument_names))


def _flatten_outputs(program: Program) -> None:
    pairs = zip(program.graph.sink.arguments, program.outputs, strict=True)
    kept = [(argument, spec) for argument, spec in pairs if spec.kind != USER_OUTPUT or type(argument.value) is Value]
    program.graph.sink.arguments = [argument for argument, _ in kept]
    program.outputs = [OutputSpec() if spec.kind == USER_OUTPUT else spec for _, spec in kept]
    program.out_tree = Tree.of_sequence([Tree()] * len(program.user_outputs))


def _copy_shared_outputs(program: Program) -> None:
    """Most formats give a tensor one name, so an output may be neither an input nor another output.

    Converters see through a clone, so the copy is made by arithmetic.
    """
    graph, outputs = program.graph, list(program.graph.outputs)
    named = set(graph.inputs)
    for position, (output, spec) in enumerate(zip(graph.outputs, program.outputs, strict=True)):
        if spec.kind == USER_OUTPUT and output.is_tensor:
            if output in named:
                is_bool = output.tensor.dtype is DType.bool
                op, other = ("aten.logical_and.default", output) if is_bool else ("aten.mul.Tensor", 1)
                copy = graph.new_value(f"{output.name}_copy", output.type)
                arguments = [Argument("self", output), Argument("other", other)]
                graph.insert(Node(target_of(op), arguments, [copy], name=copy.name))
                outputs[position] = copy
            named.add(output)
    graph.outputs = outputs
