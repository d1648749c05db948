from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowering.analysis import obstacles
from lowering.ir import threaded
from lowering.ir.graph import Value
from lowering.ir.paths import fold_paths
from lowering.ir.program import Program
from lowering.passes.base import Changes, Choice, Fidelity, Pass, Trait, option
from lowering.support.sections import Section, Table, plural, size_text

if TYPE_CHECKING:
    from lowering.targets.fit import Fit


@dataclass(frozen=True)
class Stateless(Pass):
    """Turn written buffers and tensor attributes, such as a KV cache, into inputs and outputs.

    The program takes a keyword argument `state`, a dict by name, and returns `(outputs, state)`. The sample inputs
    hold the first state.
    """

    name = "stateless"
    fidelity = Fidelity.ROUNDING
    traits = (Trait.REWRITES, Trait.ADDS_VALUES)

    only: tuple[str, ...] = option((), "Only this state: globs over its names, or the paths of its modules.")

    def apply(self, program: Program) -> Changes:
        from lowering.analysis.structure.selection import Selection
        from lowering.analysis.structure.stacks import Structure
        from lowering.rewrite.state import make_explicit

        wanted: set[Value] = set(program.weight_inputs)
        if self.only:
            structure = Structure(program)
            chosen = Selection(program, structure, self.only, "only")
            held = (
                value for scope in structure.scopes.root.walk() if chosen.has_scope(scope) for value in scope.weights
            )
            wanted = {*held, *filter(chosen.has_weight, wanted)}
        state = make_explicit(program, wanted.__contains__) if obstacles.find_written_weights(program) else {}
        if not state:
            warning = f"a call writes to no {'chosen ' if self.only else ''}weight, so the signature stays"
            return Changes("found no state", {"tensors": 0, "bytes": 0}, warnings=[warning])
        size = sum(value.tensor.nbytes for value in state.values())
        return Changes(
            f"made {plural(len(state), 'tensor')} ({size_text(size)}) the argument {threaded.ARGUMENT} and a result",
            counts={"tensors": len(state), "bytes": size},
            tables=[_tabulate(state)],
            data={"state": list(state)},
        )

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        if not (names := threaded.names_of(program)):
            return None
        line = f"Pass each call the {threaded.ARGUMENT} that the last one returned. The samples hold the first."
        state = dict(zip(names, program.user_inputs[-len(names) :], strict=True))
        return Section("State", [line], [_tabulate(state)], {"names": names})

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        if fit.target.state or not (names := fit.analyse(obstacles.find_written_weights)):
            return None
        more = f" and {len(names) - 1:,} more" if names[1:] else ""
        caution = f"the program now takes {threaded.ARGUMENT} and returns (outputs, {threaded.ARGUMENT})"
        return Choice(cls(), f"{fit.target.name} cannot keep what a call writes to {names[0]}{more}; {caution}")


def _tabulate(state: dict[str, Value]) -> Table:
    return Table("", ("state", "type"), fold_paths(((name, str(value.type)) for name, value in state.items()), state))
