"""Find user inputs by the names that people give them."""

from __future__ import annotations

from collections.abc import Iterable

from lowering.errors import BadInput, suggestion
from lowering.ir import signature
from lowering.ir.graph import Value
from lowering.ir.program import Program


def names_of(program: Program) -> dict[str, list[Value]]:
    """An input goes by its name in the graph and by its dotted path. A shorter path names all that lies below it."""
    names: dict[str, list[Value]] = {}
    for value, path in zip(program.user_inputs, signature.input_paths(program), strict=True):
        for length in range(1, len(path) + 1):
            names.setdefault(".".join(map(str, path[:length])), []).append(value)
    return {value.name: [value] for value in program.user_inputs} | names


def find_inputs(program: Program, wanted: Iterable[str]) -> list[Value]:
    """The named inputs, in the order of the signature. One that an earlier pass bound is passed over."""
    names, found = names_of(program), set[Value]()
    for name in wanted:
        if name in names:
            found.update(names[name])
        elif name not in signature.bound_inputs(program):
            others = ", ".join(value.name for value in program.user_inputs) or "none"
            raise BadInput(f"there is no input {name!r}", hint=suggestion(name, names) or f"the inputs are {others}")
    return [value for value in program.user_inputs if value in found]
