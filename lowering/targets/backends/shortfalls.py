"""Where a back end's file does less than the program that it was converted from, or is called otherwise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowering.ir.call_text import output_names
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.targets.backends import handover
from lowering.targets.backends.messages import Interface, Port


def match_ports(names: Sequence[str], ports: Sequence[Port]) -> list[int] | None:
    """For each port, the position of its name: by name if all have one of these, and otherwise in order."""
    if all(port.name in names for port in ports) and len({port.name for port in ports}) == len(ports):
        return [names.index(port.name) for port in ports]
    return list(range(len(names))) if len(names) == len(ports) else None


def has_upper_bound(program: Program, size: Sym) -> bool:
    return all(program.ranges.get(symbol, (None, None))[1] is not None for symbol in size.symbols)


def find_notes(program: Program, interface: Interface) -> Iterator[str]:
    passed, returned = handover.passed_inputs(program), handover.returned_outputs(program)
    order = "" if all(port.name for port in interface.inputs) else ", by position"
    yield f"the file takes ({', '.join(value.name for value in passed)}) and returns ({', '.join(returned)}){order}"
    if fixed := [f"{value.name}={value.type}" for value in program.user_inputs if value not in passed]:
        yield f"export fixed {', '.join(fixed)}, which the file does not take"
    if constant := [name for position, name in enumerate(output_names(program)) if position not in returned.values()]:
        yield f"the file does not return the outputs that are constants: {', '.join(constant)}"
    if written := [spec.target for spec in program.outputs if spec.kind == "user_input_mutation"]:
        yield f"the file returns the new contents of {', '.join(written)} before its outputs"


def find_warnings(program: Program, interface: Interface) -> Iterator[str]:
    inputs, outputs = handover.passed_inputs(program), handover.returned_outputs(program)
    positions = match_ports([value.name for value in inputs], interface.inputs) or []
    for position, port in zip(positions, interface.inputs, strict=False):
        value = inputs[position]
        if port.name not in ("", value.name):
            yield f"the input {value.name} is called {port.name} in the file"
        yield from _compare_dtypes(f"input {value.name}", value, port)
        yield from _compare_sizes(program, value, port)
    names = list(outputs)
    for position, port in zip(match_ports(names, interface.outputs) or [], interface.outputs, strict=False):
        yield from _compare_dtypes(f"output {names[position]}", program.user_outputs[outputs[names[position]]], port)


def _compare_dtypes(label: str, value: Value, port: Port) -> Iterator[str]:
    if value.is_tensor and port.dtype not in (None, value.tensor.dtype):
        pairs = ", with a last axis of 2" if value.is_complex else ""
        yield f"the {label} is {port.dtype} in the file{pairs}, not {value.tensor.dtype}"


def _compare_sizes(program: Program, value: Value, port: Port) -> Iterator[str]:
    for axis, size in enumerate(value.tensor.shape if value.is_tensor else ()):
        if not isinstance(size, Sym) or axis >= len(port.shape):
            continue
        where = f"dimension {axis} of {value.name}"
        if port.shape[axis] is not None:
            yield f"{where} is fixed at {port.shape[axis]} in the file: the converter could not keep it dynamic"
        elif port.most and port.most[axis] is not None and not has_upper_bound(program, size):
            yield f"{where} is at most {port.most[axis]} in the file, which needs a bound: export with Dim(max=...)"
