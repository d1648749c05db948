"""The `legalize` pass. It imports torch only if a node must be rewritten."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from lowering.analysis.obstacles import describe_custom_ops
from lowering.errors import BadInput, CannotLower, Problem
from lowering.ir.program import Program
from lowering.passes.base import Changes, Choice, Fidelity, Obstacle, Pass, Trait, option
from lowering.support.sections import plural

if TYPE_CHECKING:
    from lowering.targets.fit import Fit
    from lowering.targets.target import Target

BuiltIn = Literal["onnx", "executorch", "litert", "openvino", "coreml"]


@dataclass(frozen=True)
class Legalize(Pass):
    """Rewrite what a target lacks, in ops that it has.

    Nodes that the target takes stay as they are. Dynamic sizes stay dynamic.
    """

    name = "legalize"
    fidelity = Fidelity.ROUNDING
    traits = (Trait.REWRITES, Trait.ADDS_VALUES, Trait.CHANGES_SHAPES, Trait.REWRITES_QDQ)

    target: BuiltIn | Path | None = option(None, "A built-in target, or a TOML file.")
    without: tuple[str, ...] = option((), "Dtypes and ops to do without, as in int64+float64+aten.unfold.")
    max_rank: int | None = option(None, "The most axes that a tensor may have.")
    bans: tuple[str, ...] = option((), "Forms of ops to do without, as in amax/keepdim=false/self:rank3.")

    def __post_init__(self) -> None:
        if self.target is None and not self.without and self.max_rank is None and not self.bans:
            raise BadInput("legalize needs target=, without= or max_rank=")

    def check_order(self, later: list[Pass]) -> None:
        self.resolve()

    def resolve(self) -> Target:
        from lowering.targets import reading

        return reading.narrowed(reading.for_pass(self.target, self.bans), self.without, self.max_rank)

    @classmethod
    def choose(cls, fit: Fit) -> Choice | None:
        from lowering.passes.legalize import edges
        from lowering.targets.forecast import find_mendable

        target, ops = fit.target, Counter(node.packet for node in fit.objections)
        if ops:
            reason = f"{target.name} refuses {plural(ops.total(), 'node')}, such as {ops.most_common(1)[0][0]}"
        elif edges.needs_work(fit.program, target, set()):
            reason = f"{target.name} takes at most {target.limits.max_rank} axes"
        else:
            return None
        return Choice(cls.for_target(target), reason, find_mendable(fit), edges.describe_misfits(fit.program, target))

    @classmethod
    def for_target(cls, target: Target) -> Legalize:
        return cls(target.files[0] if target.files else cast(BuiltIn, target.name), bans=tuple(map(str, target.learnt)))

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        from lowering.targets.forecast import read_table

        ruled = {op: what for op, what in describe_custom_ops(program).items() if op in read_table()}
        fix = f"{cls.name}:without={'+'.join(op.removesuffix('.default') for op in ruled)}"
        return [Obstacle(what, fix) for what in ruled.values()]

    def apply(self, program: Program) -> Changes:
        from lowering.passes.legalize import edges
        from lowering.passes.legalize.outcome import Outcome
        from lowering.targets.fit import Calls

        target = self.resolve()
        if misfits := edges.describe_misfits(program, target):
            raise CannotLower("the signature cannot be kept", problems=list(map(Problem, misfits)))
        named = {word.removeprefix("torch.") for word in self.without}
        banned = {dtype for dtype in edges.find_lacking(target) if dtype.name in named}
        if not Calls(program).fit(target).objections and not edges.needs_work(program, target, banned):
            return Outcome().report(target.name)
        from lowering.passes.legalize.steps import Legalizer

        return Legalizer(program, target, banned).run().report(target.name)
