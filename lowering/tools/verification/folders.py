"""Run a folder of programs in this process, from its stored state or from that which an earlier call leaves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lowering.analysis.sharding.mesh import Mesh
from lowering.bridge.interpreter import Outcome
from lowering.ir import storage
from lowering.tools.verification.state import carry_state


def run(folder: Path, manifest: Mapping[str, Any], inputs: Sequence[Any], earlier: Sequence[Any] | None) -> Outcome:
    from lowering.runtime import offload, partition, simulation  # torch.distributed is slow to import

    if earlier is None:
        interpret = offload.interpret if manifest["kind"] == "offload" else partition.interpret
        return interpret(folder, manifest, inputs)
    if manifest["kind"] == "offload":
        staged = offload.load(folder, manifest)
        staged._run(earlier)
        return staged._run(inputs)
    ranks = [storage.load(folder / name) for name in manifest["files"]]
    outcomes = simulation.run(Mesh.from_json(manifest["mesh"]), ranks, earlier)
    with TemporaryDirectory() as later:
        for name, program, outcome in zip(manifest["files"], ranks, outcomes, strict=True):
            storage.save(carry_state(program, outcome), Path(later, name))
        return partition.interpret(Path(later), manifest, inputs)
