"""What `inspect` shows. Imports no torch."""

from __future__ import annotations

from typing import Any

from lowering.ir.program import Program
from lowering.passes import registry
from lowering.sections import Section, Table, plural, size_text
from lowering.snapshot import Snapshot

VERSION = 1


def sections(program: Program) -> dict[str, Section]:
    """By their keys in the JSON form."""
    snapshot = Snapshot.of(program)
    found = {"signature": _signature(snapshot), "weights": _weights(program, snapshot), "ops": _ops(snapshot)}
    described = {name: registry.find(name).describe(program) for name in registry.names()}
    return found | {name: section for name, section in described.items() if section}


def to_json(program: Program, found: dict[str, Section]) -> dict[str, Any]:
    return {"version": VERSION, "path": program.label, **{key: section.data for key, section in found.items()}}


def _signature(snapshot: Snapshot) -> Section:
    sides = {"inputs": snapshot.inputs, "outputs": snapshot.outputs}
    rows = [(side[:-1], name, kind) for side, types in sides.items() for name, kind in types.items()]
    data = {side: [{"name": name, "type": kind} for name, kind in types.items()] for side, types in sides.items()}
    return Section("Signature", tables=[Table("", ["", "name", "type"], rows, None)], data=data)


def _weights(program: Program, snapshot: Snapshot) -> Section:
    rows = [(name, kind, program.weights[name].blob.size) for name, kind in snapshot.weights.items()]
    data = {
        "bytes": snapshot.weight_bytes,
        "items": [dict(zip(("name", "type", "bytes"), it, strict=True)) for it in rows],
    }
    line = f"{plural(len(rows), 'weight')}, {size_text(snapshot.weight_bytes)}"
    return Section("Weights", [line], [Table("", ["name", "type", "bytes"], rows)], data)


def _ops(snapshot: Snapshot) -> Section:
    counts = snapshot.ops.most_common()
    return Section("Ops", [plural(snapshot.nodes, "node")], [Table("", ["op", "count"], counts, None)], dict(counts))
