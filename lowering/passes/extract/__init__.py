"""The `extract` pass."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lowering.errors import BadInput, CannotLower
from lowering.ir import history
from lowering.ir.bound import bound_member
from lowering.ir.graph import values_in
from lowering.ir.ops import effects
from lowering.ir.program import Program, stored_bytes
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.support.sections import Table, plural, size_text

if TYPE_CHECKING:
    from lowering.rewrite.cutting.excerpts import Excerpt

_SLACK = {2: 5e-2, 4: 1e-3, 8: 1e-8}  # by the bytes of a float: dense inputs may take other kernels


@dataclass(frozen=True)
class Extract(Pass):
    """Cut out a module, or the nodes between two values, as a program of its own.

    It holds only the weights that it reads. Its inputs are the tensors that it takes from the rest, and their
    samples are the values that flowed there. Its outputs are those that the rest reads.
    """

    name = "extract"
    fidelity = Fidelity.EXACT
    phase = Phase.BIND
    traits = (Trait.REWRITES, Trait.STARTS_ANEW)

    module: tuple[str, ...] = option((), "Paths or globs of the modules to keep.")
    from_: tuple[str, ...] = option((), "Values that become inputs, or modules that begin the part.")
    to: tuple[str, ...] = option((), "Values that become outputs, or modules that end the part.")
    call: int = option(1, "Which call of a module that runs more than once.")
    inputs: Path | None = option(None, "A safetensors file of inputs to run the whole on, in place of its samples.")

    def __post_init__(self) -> None:
        if bool(self.module) == bool(self.from_ or self.to):
            raise BadInput("extract takes either module=PATH, or from=VALUE and to=VALUE")
        if self.call < 1:
            raise BadInput(f"extract: calls count from 1, so there is no call {self.call}")

    def apply(self, program: Program) -> Changes:
        from lowering.passes.extract.choosing import Chooser
        from lowering.rewrite.cutting.excerpts import Excerpts
        from lowering.rewrite.sample_call import read_call

        excerpts, total = Excerpts(program, read_call(program, self.inputs)), program.graph.node_count
        chooser = Chooser(excerpts.whole, excerpts.memory, self.call)
        nodes, results = (chooser.of_modules(self.module), []) if self.module else chooser.between(self.from_, self.to)
        excerpt = excerpts.cut(nodes, results)
        _check(excerpt)
        entries, members = history.entries(program), program.members
        members.pop(bound_member(program), None)
        program.become(excerpt.program)
        program.members = members
        program.annotate("history", entries or None)
        inputs, outputs = program.user_inputs, values_in(program.user_outputs)
        rows = [
            (side, value.name, str(value.type))
            for side, values in (("in", inputs), ("out", outputs))
            for value in values
        ]
        weights = f"{plural(len(program.weights), 'weight')} ({size_text(stored_bytes(program.weights.values()))})"
        return Changes(
            f"kept {program.graph.node_count:,} of {plural(total, 'node')}, and {weights}",
            counts={"nodes": program.graph.node_count, "weights": len(program.weights)},
            tables=[Table("", ("", "value", "type"), rows)],
            data={"inputs": [value.name for value in inputs], "outputs": [value.name for value in outputs]},
            warnings=[
                *chooser.warnings,
                *(f"the part cannot state the guard {guard}" for guard in excerpt.lost_guards),
            ],
        )


def _check(excerpt: Excerpt) -> None:
    """Inputs that shared memory no longer do, and a node outside may have written between two inside."""
    import torch

    from lowering.bridge.interpreter import Interpreter
    from lowering.rewrite.sample_call import read_call

    part, hint = excerpt.program, "cut out a larger part, or run decompose:to=functional first"
    if excerpt.parted:
        raise CannotLower(f"the part writes to {excerpt.parted[0]}, which shares memory with the rest", hint=hint)
    outputs = Interpreter().run(part, read_call(part, None)).outputs
    if any(map(effects.is_random, part.graph.walk())):
        return
    for value, actual, expected in zip(part.user_outputs, outputs, excerpt.expected or (), strict=True):
        is_inexact = expected.is_floating_point() or expected.is_complex()
        slack = _SLACK.get(expected.real.dtype.itemsize, 0) if is_inexact else 0
        actual, expected = (x.to(torch.cdouble if x.is_complex() else torch.double) for x in (actual, expected))
        scale = float(expected.abs().nan_to_num(0, 0).max()) if expected.numel() else 0
        if actual.shape != expected.shape or not torch.allclose(actual, expected, 0, slack * scale, equal_nan=True):
            raise CannotLower(f"alone, the part gives another {value.name}: it shares memory with the rest", hint=hint)
