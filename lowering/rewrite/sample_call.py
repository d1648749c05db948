"""The inputs on which a pass runs a program: those of a file, and the archive's samples for the rest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lowering.bridge import tensors
from lowering.errors import BadInput
from lowering.ir import acceptance, naming, samples
from lowering.ir.program import Data, Program
from lowering.ir.types import LiteralType
from lowering.rewrite.folding.binding import read_leaves


def read_call(program: Program, path: Path | None) -> list[Any]:
    """One item for each of `program.user_inputs`."""
    given, strays = read_leaves(program, path) if path else ({}, [])
    naming.find_inputs(program, strays)  # raises, with the nearest names
    values = program.user_inputs
    fixed = {value: value.type.value for value in values if isinstance(value.type, LiteralType)}
    leaves = (samples.read(program) if set(values) - given.keys() - fixed.keys() else {}) | fixed | given
    if missing := [value.name for value in values if value not in leaves]:
        hint = "give the values with inputs=FILE.safetensors"
        raise BadInput(f"the archive has no sample of {', '.join(missing)}", hint=hint)
    if why := acceptance.misfit(program, samples.types_of(leaves)):
        raise BadInput(f"{program.label} does not accept {path.name if path else 'its own samples'}: {why}")
    items = []
    for value in values:
        leaf = leaves[value]
        if isinstance(leaf, Data) and value in given:  # its users were exported for an order of axes in memory
            leaf = tensors.to_data_like(tensors.to_tensor(leaf), value.tensor)
        items.append(tensors.to_tensor(leaf) if isinstance(leaf, Data) else leaf)
    return items
