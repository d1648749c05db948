from __future__ import annotations

from dataclasses import dataclass

from lowering.analysis import liveness
from lowering.ir.program import Program, stored_bytes
from lowering.passes.base import Changes, Fidelity, Obstacle, Pass, Phase
from lowering.support.sections import plural, size_text


@dataclass(frozen=True)
class Prune(Pass):
    """Drop nodes and weights that no output depends on.

    Asserts, random ops, custom ops and writes to inputs and buffers stay, and so does what an annotation
    refers to. Inputs stay even if they are unused.
    """

    name = "prune"
    fidelity = Fidelity.EXACT
    phase = Phase.CLEAN_UP

    def apply(self, program: Program) -> Changes:
        nodes = liveness.remove_dead_nodes(program)
        targets, size = _find_unused(program)
        program.remove_weights(liveness.unused_weights(program))
        program.weights = {target: weight for target, weight in program.weights.items() if target not in targets}
        weights = f"{plural(len(targets), 'unused weight')} ({size_text(size)})"
        return Changes(
            f"dropped {plural(len(nodes), 'dead node')} and {weights}",
            counts={"nodes": len(nodes), "weights": len(targets), "bytes": size},
        )

    @classmethod
    def obstacles(cls, program: Program) -> list[Obstacle]:
        targets, size = _find_unused(program)
        return [Obstacle(f"{plural(len(targets), 'unused weight')} ({size_text(size)})", cls.name)] if size else []


def _find_unused(program: Program) -> tuple[set[str], int]:
    """The unused weights, and the bytes that only they hold."""
    unused = set(liveness.unused_weights(program))
    used = {program.inputs[value].target for value in program.weight_inputs if value not in unused}
    targets = program.weights.keys() - used
    return targets, stored_bytes(program.weights.values()) - stored_bytes(program.weights[target] for target in used)
