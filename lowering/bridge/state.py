"""A program as a call leaves it, so that the next call starts from what that one wrote."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lowering.archive.blobs import Blob, MemoryBlob
from lowering.bridge import tensors
from lowering.bridge.interpreter import RunError, RunResult
from lowering.ir.program import Program


def carry_state(program: Program, outcome: RunResult) -> Program:
    """Return a program with the same graph, whose weights hold what the call wrote. Tied weights stay tied."""
    memory: dict[Blob, Any] = {}
    for target, contents in outcome.mutated.items():
        if target in program.weights and (data := program.weights[target].data):
            if data.blob not in memory:
                memory[data.blob] = data.blob.map()
            stored = tensors.to_tensor(data, memory[data.blob])
            if stored.shape != contents.shape:
                raise RunError(f"a call changes the shape of {target}")
            stored.copy_(contents)
    blobs = {blob: MemoryBlob(buffer) for blob, buffer in memory.items()}
    weights = {name: replace(old, blob=blobs.get(old.blob, old.blob)) for name, old in program.weights.items()}
    return replace(program, weights=weights)
