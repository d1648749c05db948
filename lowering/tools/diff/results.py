"""What a comparison of two programs found, and its JSON form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowering.analysis.snapshot import Change

VERSION = 1


class Side(NamedTuple):
    path: str
    bytes: int | None  # of the file; None for a program in memory
    nodes: int
    weight_bytes: int


class OpCount(NamedTuple):
    op: str
    before: int
    after: int


class WeightChange(NamedTuple):
    name: str
    change: str  # "added", "removed", "renamed", "retyped" or "value"
    before: str | None  # its type, or for "renamed" its name
    after: str | None
    detail: str = ""


class Line(NamedTuple):
    sign: str  # " ", "-" or "+"
    text: str


class Hunk(NamedTuple):
    module: str  # one path for all of `modules`, such as "layers.{0-29}.mlp"
    modules: list[str]  # an entry for each place where the change is; `lines` are those of the first
    source: str  # "model.py:41"
    lines: list[Line]


@dataclass
class Diff:
    """`notes` are differences that do not count, since they cannot change what the program does."""

    old: Side
    new: Side
    signature: list[Change] = field(default_factory=list)
    ops: list[OpCount] = field(default_factory=list)
    weights: list[WeightChange] = field(default_factory=list)
    annotations: list[Change] = field(default_factory=list)
    archive: list[Change] = field(default_factory=list)
    nodes: dict[str, int] = field(default_factory=dict)  # how many were added, removed, changed, moved, annotated
    hunks: list[Hunk] = field(default_factory=list)
    notes: list[Change] = field(default_factory=list)
    scales: list[Change] = field(default_factory=list)  # of the Q and DQ nodes that differ in nothing else
    models: dict[str, Diff] = field(default_factory=dict)  # further models of an archive, or the files of a folder

    @property
    def differs(self) -> bool:
        here = self.signature or self.weights or self.annotations or self.archive or any(self.nodes.values())
        return bool(here) or any(model.differs for model in self.models.values())

    def to_json(self) -> dict[str, Any]:
        hunks = [hunk._asdict() | {"lines": [line._asdict() for line in hunk.lines]} for hunk in self.hunks]
        lists = ("signature", "ops", "weights", "annotations", "archive", "notes", "scales")
        return {
            "version": VERSION,
            "differs": self.differs,
            "old": self.old._asdict(),
            "new": self.new._asdict(),
            **{key: [entry._asdict() for entry in getattr(self, key)] for key in lists},
            "nodes": self.nodes,
            "hunks": hunks,
            "models": {name: model.to_json() for name, model in self.models.items()},
        }
