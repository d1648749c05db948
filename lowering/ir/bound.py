"""The inputs that passes have bound, which the archive keeps so that `verify` can give them to the original."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.archive.pickles import read_saved, write_saved
from lowering.errors import BadInput
from lowering.ir import samples
from lowering.ir.program import Program
from lowering.ir.samples import Leaf


def bound_member(program: Program) -> str:
    return f"lower_model/bound/{program.name}.pt"


def record_bound(program: Program, leaves: Mapping[str, Leaf]) -> None:
    inputs = {name: samples.encode_leaf(leaf) for name, leaf in {**bound_inputs(program), **leaves}.items()}
    program.members[bound_member(program)] = write_saved({"version": 1, "inputs": inputs})


def bound_inputs(program: Program) -> dict[str, Leaf]:
    """The inputs that passes removed from this program, by name, with the values that they were bound to."""
    if (blob := program.members.get(bound_member(program))) is None:
        return {}
    match read_saved(blob, f"{program.label}: the bound inputs").root:
        case {"version": 1, "inputs": dict(inputs)}:
            leaves = {name: samples.decode_leaf(item) for name, item in inputs.items()}
            return {name: leaf for name, leaf in leaves.items() if leaf is not NotImplemented}
    raise BadInput(f"{program.label}: the bound inputs are damaged, or were written by a newer lower-model")
