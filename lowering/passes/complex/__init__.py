from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, cast

from lowering.errors import CannotLower, Problem
from lowering.ir.graph import Node
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.base import Changes, Choice, Fidelity, Obstacle, Pass, Phase, Trait, option
from lowering.passes.complex import regions
from lowering.support.sections import Table, plural

if TYPE_CHECKING:
    from lowering.targets.fit import Fit

Form = Literal["factored", "convolution", "product"]
_SINGLE_PRECISION = 1e-4  # the relative error that `verify` allows an output that was computed in double


@dataclass(frozen=True)
class RemoveComplex(Pass):
    """Remove every complex value, FFTs included.

    Complex inputs, outputs and weights become real, with a last axis of 2 as in torch.view_as_real.
    Fourier transforms become real matrix products. Dynamic shapes stay dynamic.
    """

    name = "complex"
    fidelity = Fidelity.ROUNDING
    phase = Phase.TYPES
    traits = (Trait.REWRITES, Trait.CHANGES_SHAPES)

    io: Literal["real", "keep"] = option("real", "keep: leave inputs and outputs complex, and convert at the edge.")
    truncate_double: bool = option(False, "Compute complex128, and the float64 around it, in float32.")
    unsupported: Literal["error", "keep"] = option("error", "keep: lower around the ops that have no real form.")
    only: tuple[str, ...] = option((), "Lower only these modules: path globs, or kinds such as @attention.")
    skip: tuple[str, ...] = option((), "Leave these modules complex.")
    fft: Literal["lower", "keep"] = option("lower", "keep: leave Fourier transforms native, and lower all around them.")
    stft: Form = option("factored", "The form of an STFT with frames of up to 512 samples.")

    def is_idle(self, program: Program) -> bool:
        return not self.obstacles(program)

    def apply(self, program: Program) -> Changes:
        from lowering.analysis.structure.selection import select

        is_selected = select(program, self.only, self.skip)

        def chosen(node: Node) -> bool:
            return is_selected(node) and not (self.fft == "keep" and effects.is_transform(node))

        found, before = regions.regions(program), _count_nodes(program)
        if not found and not before:
            counts = {"lowered": 0, "regions": 0, "left": 0}
            return Changes("no complex value", counts, data={"regions": [], "notes": []}, fidelity=Fidelity.EXACT)

        from lowering.passes.complex.extension import load_installed
        from lowering.passes.complex.steps import lower

        broken = load_installed()
        outcome = lower(program, chosen, self.stft, keep_signature=self.io == "keep", truncate=self.truncate_double)
        if outcome.refused and self.unsupported == "error":
            these = "this op" if len(outcome.refused) == 1 else "these ops"
            raise CannotLower(
                f"cannot lower {plural(len(outcome.refused), 'node')}",
                problems=[*outcome.refused, *map(Problem, broken)],
                hint=f"-p complex:unsupported=keep lowers the rest and leaves {these} complex",
            )
        left = [*outcome.refused, *outcome.skipped]
        summary = f"lowered {plural(before - len(left), 'complex node')} in {plural(len(found), 'region')}"
        return Changes(
            summary + (f", and left {len(left):,}" if left else ""),
            {"lowered": before - len(left), "regions": len(found), "left": len(left)},
            [_tabulate_regions(program, found)] if found else [],
            {"regions": [region._asdict() for region in found], "notes": [note.reason for note in outcome.notes]},
            left,
            [f"{note.reason} ({note.site})" for note in outcome.notes] + broken,
            Fidelity.LOSSY if outcome.narrowed else None,
            _SINGLE_PRECISION if outcome.narrowed else None,
        )

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        values = sum(value.is_complex for graph in program.graph.graphs() for value in graph.values())
        nodes = (node for node in program.graph.walk() if node.packet in regions.FACTORISATIONS)
        if stuck := list(filter(regions.is_complex, nodes)):
            what = f"{plural(len(stuck), 'complex factorisation')}, the first {stuck[0].packet} ({stuck[0].site})"
            return [Obstacle(plural(values, "complex value"), f"{cls.name}:unsupported=keep"), Obstacle(what, "")]
        if values:
            return [Obstacle(plural(values, "complex value"), cls.name)]
        return [Obstacle(plural(hidden, "Fourier transform"), cls.name)] if (hidden := _count_nodes(program)) else []

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        graph, name = fit.program.graph, fit.target.name
        nodes = list(filter(regions.is_complex, fit.objections))
        if not nodes and all(fit.takes(value.tensor.dtype) for value in graph.inputs if value.is_complex):
            return None
        dtypes = fit.analyse(_find_complex_dtypes)
        reason = f"{name} refuses {'complex values' if dtypes else 'Fourier transforms'}"
        if any(value.is_complex for value in (*fit.program.user_inputs, *graph.sink.operands)):
            reason += "; complex inputs and outputs become real, with a last axis of 2"
        if truncate := DType.complex128 in dtypes and not fit.takes(DType.float64):
            reason += f"; lossy: complex128 is computed in float32, since {name} has no float64"
        known = (node for node in nodes if effects.is_known(node) or node.subgraphs)
        cleared = {node for node in known if node.packet not in regions.FACTORISATIONS}
        # What it cannot lower is then refused together with all else that the target lacks.
        step = cls(truncate_double=truncate, unsupported="keep" if len(cleared) < len(nodes) else "error")
        return Choice(replace(step, stft=cast(Form, fit.target.preferences.stft)), reason, cleared)


def _find_complex_dtypes(program: Program) -> set[DType]:
    return {value.tensor.dtype for graph in program.graph.graphs() for value in graph.values() if value.is_complex}


def _count_nodes(program: Program) -> int:
    return sum(regions.is_complex(node) and not node.subgraphs for node in program.graph.walk())


def _tabulate_regions(program: Program, found: list[regions.Region]) -> Table:
    from lowering.analysis.structure.grouping import by_block

    rows = []
    for region in found:
        sources = ", ".join(name.removeprefix(f"{region.module}.") for name in region.sources)
        rows.append((region.module or "(top level)", region.nodes, sources, ", ".join(region.sinks)))
    return Table("Regions", ["module", "nodes", "from", "to"], by_block(program, rows))
