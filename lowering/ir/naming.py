"""Find user inputs by the names that people give them."""

from __future__ import annotations

from collections.abc import Iterable

from lowering.errors import BadInput, suggestion
from lowering.ir import signature
from lowering.ir.bound import bound_inputs
from lowering.ir.call_text import path_text
from lowering.ir.graph import Value
from lowering.ir.program import Program


def inputs_by_name(program: Program) -> dict[str, list[Value]]:
    """An input goes by its name in the graph, and by the caller's: `cache[0].keys` or `cache.0.keys`.

    A shorter path names all that lies below it.
    """
    names: dict[str, list[Value]] = {}
    for value, path in zip(program.user_inputs, signature.input_paths(program), strict=True):
        for length in range(1, len(path) + 1):
            for name in dict.fromkeys([".".join(map(str, path[:length])), path_text(path[:length])]):
                names.setdefault(name, []).append(value)
    return names | {value.name: [value] for value in program.user_inputs}


def input_by_name(program: Program) -> dict[str, Value]:
    """The names that stand for one input, as the keys of a file of tensors must."""
    return {name: values[0] for name, values in inputs_by_name(program).items() if len(values) == 1}


def find_inputs(program: Program, wanted: Iterable[str]) -> list[Value]:
    """The named inputs, in the order of the signature. One that an earlier pass bound is passed over."""
    names, found = inputs_by_name(program), set[Value]()
    for name in wanted:
        if name in names:
            found.update(names[name])
        elif name not in bound_inputs(program):
            others = ", ".join(value.name for value in program.user_inputs) or "none"
            raise BadInput(f"there is no input {name!r}", hint=suggestion(name, names) or f"the inputs are {others}")
    return [value for value in program.user_inputs if value in found]
