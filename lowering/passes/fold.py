from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lowering.errors import BadInput
from lowering.ir import naming, samples
from lowering.ir.bound import bound_inputs
from lowering.ir.expressions import depends_on_data
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Data, Program
from lowering.ir.samples import Leaf
from lowering.ir.types import LiteralType, expressions_in
from lowering.passes.base import Changes, Choice, Fidelity, Pass, Phase, Trait, option
from lowering.passes.options import Size
from lowering.rewrite.folding.dependence import foldable_nodes, is_data_dependent
from lowering.support.sections import Section, Table, plural, size_text

if TYPE_CHECKING:
    from lowering.targets.fit import Fit

# These compute nothing, and are as easily rewritten as folded.
_TRIVIAL = (
    effects.VIEWS
    | effects.MAYBE_VIEWS
    | families.CLONES
    | families.CASTS
    | families.aten("lift_fresh_copy new_ones new_zeros new_full new_empty ones_like zeros_like full_like empty_like")
)


@dataclass(frozen=True)
class Fold(Pass):
    """Bind named inputs, and compute now what does not depend on the others.

    Known numbers are inlined, asserts on them are checked, sizes that follow from them become static, and a
    `cond` on a known flag becomes its branch. Random ops, state that the program writes, quantization and
    annotated nodes stay. No weight is duplicated or widened, and no small constant becomes a large one.
    """

    name = "fold"
    fidelity = Fidelity.EXACT
    phase = Phase.FOLD
    traits = (Trait.REWRITES, Trait.FOLDS, Trait.REWRITES_QDQ)

    bind: tuple[str, ...] = option((), "Inputs to fix at their values in `inputs`, or else at the archive's samples.")
    inputs: Path | None = option(None, "A safetensors file of values, by input name. Without `bind`, all are bound.")
    max_bytes: Size = option(Size(65536), "The largest constant to make, unless it replaces weights that are as large.")

    def __post_init__(self) -> None:
        if self.max_bytes < 0:
            raise BadInput(f"fold: max_bytes is {self.max_bytes}, and cannot be negative")

    def apply(self, program: Program) -> Changes:
        from lowering.rewrite.folding import binding, folder
        from lowering.rewrite.folding.storing import Policy

        given, strays = binding.read_leaves(program, self.inputs) if self.inputs else ({}, [])
        bound = bound_inputs(program) if strays else {}
        strays = [name for name in strays if name not in bound]
        if strays and not given:
            naming.find_inputs(program, strays)  # raises, with the nearest names
        chosen = naming.find_inputs(program, self.bind or [value.name for value in given])
        leaves = _find_values(program, chosen, given)
        file = self.inputs.name if self.inputs else ""
        rows = [(value.name, _spell(leaf), file if value in given else "the sample") for value, leaf in leaves.items()]
        folded = folder.fold(program, Policy(self.max_bytes), leaves)
        counts = folded.counts
        warnings = [f"{file} holds {', '.join(strays)}, which the program does not take"] if strays else []
        if empty := sum(weight.lacks_data for weight in program.weights.values()):
            warnings.append(f"what follows from {plural(empty, 'weight')} with no data was not folded")
        summary = f"folded {plural(counts['nodes'], 'node')} into {plural(counts['constants'], 'constant')}"
        if leaves:
            summary = f"bound {plural(len(leaves), 'input')} and {summary}"
        return Changes(
            f"{summary} ({size_text(counts['bytes'])})",
            counts={"inputs": len(leaves), **counts},
            tables=[Table("Bound inputs", ("input", "value", "from"), rows)] if rows else [],
            data={"bound": [value.name for value in leaves]},
            left=folded.left,
            warnings=warnings,
            fidelity=None if folded.is_exact else Fidelity.ROUNDING,
        )

    @classmethod
    def describe(cls, program: Program, *, detailed: bool = False) -> Section | None:
        if not (bound := {name: _spell(leaf) for name, leaf in bound_inputs(program).items()}):
            return None
        table = Table("", ("input", "value"), list(bound.items()))
        return Section("Bound inputs", ["These are constants now, and are no longer passed."], [table], bound)

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        step, program = cls(), fit.program
        suspects = [node for node in fit.objections if _is_worth_folding(node)]
        unsized = [node for node in fit.objections if _has_size_from_data(node)]
        constant = fit.analyse(foldable_nodes) if suspects or unsized else set()
        limit = max([step.max_bytes, *(weight.nbytes for weight in program.weights.values())])
        nodes = [node for node in suspects if node in constant and _is_within(node, limit)]
        if not nodes and unsized and any(map(is_data_dependent, constant)):
            return Choice(step, f"constants settle sizes that {fit.target.name} refuses, as in {unsized[0].site.op}")
        if not nodes:
            return None
        reason = f"constants settle {plural(len(nodes), 'node')} that {fit.target.name} refuses"
        cleared = {node for node in constant if _is_within(node, step.max_bytes)}
        return Choice(step, f"{reason}, such as {nodes[0].site.op}", cleared.union(nodes))


def _is_worth_folding(node: Node) -> bool:
    is_trivial = node.packet in _TRIVIAL or effects.is_in_place(node)
    return bool(node.results) and not is_trivial


def _has_size_from_data(node: Node) -> bool:
    sizes = (size for value in (*node.operands, *node.results) for size in expressions_in(value.type))
    return any(depends_on_data(symbol) for size in sizes for symbol in size.symbols)


def _is_within(node: Node, limit: int) -> bool:
    tensors = (value.tensor for value in node.results if value.is_tensor)
    return all(tensor.nbytes <= limit for tensor in tensors if tensor.is_static)


def _find_values(program: Program, chosen: list[Value], given: dict[Value, Leaf]) -> dict[Value, Leaf]:
    fixed = {value: value.type.value for value in chosen if isinstance(value.type, LiteralType)}
    known = (samples.read(program) if set(chosen) - given.keys() - fixed.keys() else {}) | fixed | given
    if missing := [value.name for value in chosen if value not in known]:
        hint = "give the values with inputs=FILE.safetensors"
        raise BadInput(f"the archive has no sample of {', '.join(missing)}", hint=hint)
    return {value: known[value] for value in chosen}


def _spell(leaf: Leaf) -> str:
    return str(leaf.type) if isinstance(leaf, Data) else repr(leaf)
