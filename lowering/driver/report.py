"""The report of a run, and its JSON form."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import lowering
from lowering.analysis.snapshot import PARTS, Change, Outline, changes
from lowering.errors import Site
from lowering.ir.program import Program
from lowering.passes.base import Changes, Fidelity
from lowering.support.failures import problem_json

if TYPE_CHECKING:
    from lowering.targets.delegation import Fallen
    from lowering.targets.target import Ban
    from lowering.tools.diff.results import Diff
    from lowering.tools.verification.results import Verification

VERSION = 1


class PassReport(NamedTuple):
    name: str
    spelling: str
    model: str
    fidelity: Fidelity
    seconds: float
    changes: Changes
    diff: Diff | None = None  # if one was asked for; it covers all the models of an archive
    reason: str = ""  # why the target chose it; empty for a pass that the user gave

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "pass": self.spelling,
            "model": self.model,
            "chosen": self.reason or None,
            "fidelity": str(self.fidelity),
            "error_bound": self.changes.error_bound,
            "seconds": round(self.seconds, 4),
            "summary": self.changes.summary,
            "counts": self.changes.counts,
            "details": self.changes.data,
            "left": [problem_json(problem) for problem in self.changes.left],
            "warnings": self.changes.warnings,
            "diff": None if self.diff is None else self.diff.to_json(),
        }


class ModuleChange(NamedTuple):
    module: str
    before: int  # nodes
    after: int
    ops: tuple[tuple[str, int, int], ...]  # each op whose count changed, with its counts

    def to_json(self) -> dict[str, Any]:
        ops = {op: after - before for op, before, after in self.ops}
        return {"name": self.module, "before": self.before, "after": self.after, "ops": ops}


def changed_ops(before: Counter[str], after: Counter[str]) -> tuple[tuple[str, int, int], ...]:
    return tuple((op, before[op], after[op]) for op in sorted(before.keys() | after.keys()) if before[op] != after[op])


class Lesson(NamedTuple):
    """A form that the back end failed on, though the target took it."""

    ban: Ban
    kind: str
    message: str
    site: Site

    def to_json(self) -> dict[str, Any]:
        form = {"op": self.ban.op, "form": sorted(self.ban.form)}
        return self.site._asdict() | form | {"kind": self.kind, "message": self.message}


@dataclass
class TargetReport:
    name: str
    backend: str
    probed: str
    converter: str = ""  # its packages and their versions, if the output went through it
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # where the back end's file does less than the program
    source: str = ""  # as a target file would name it to extend it
    lessons: Sequence[Lesson] = ()
    fallen: Sequence[Fallen] = ()  # off the back end's delegate

    @property
    def learnt_lines(self) -> list[str]:
        """A target file with which the next run needs no search."""
        if not self.lessons:
            return []
        bans = (f'  "{" ".join([lesson.ban.op, *sorted(lesson.ban.form)])}",' for lesson in self.lessons)
        return [f"extends = {json.dumps(self.source, ensure_ascii=False)}", "bans = [", *bans, "]"]


@dataclass
class Report:
    input: str
    output: str
    before: Outline
    after: Outline
    passes: list[PassReport]
    input_bytes: int
    output_bytes: int = 0
    is_size_estimated: bool = False  # a dry run counts the members, and not the zip around them
    seconds: float = 0
    verification: Verification | None = None
    requirements: tuple[str, ...] = ()  # that were asked for, and hold
    written: bool = False
    files: list[str] = field(default_factory=list)  # the programs of a folder
    format: str = "pt2"
    companions: list[str] = field(default_factory=list)  # the files of weights beside a back end's own file
    dumps: list[str] = field(default_factory=list)
    target: TargetReport | None = None
    # For people: the rows of `modules` and of `changed("weights")`, with those that repeat in many blocks merged.
    grouped_modules: list[ModuleChange] = field(default_factory=list)
    grouped_weights: list[Change] = field(default_factory=list)

    def changed(self, part: str) -> list[Change]:
        """The inputs, outputs or weights that changed. A weight with new values may have its old type."""
        before, after = getattr(self.before, part), getattr(self.after, part)
        found = changes(before, after)
        if part == "weights":
            old, new = self.before.checksums, self.after.checksums
            same_type = (name for name in before if after.get(name) == before[name])
            found += (Change(name, before[name], after[name]) for name in same_type if old[name] != new[name])
        return found

    @property
    def signature_changes(self) -> list[str]:
        """What a caller must do otherwise, in sentences."""
        return [
            _describe_change(part.removesuffix("s"), change)
            for part in ("inputs", "outputs")
            for change in self.changed(part)
        ]

    @property
    def lossy_passes(self) -> list[PassReport]:
        return [entry for entry in self.passes if entry.fidelity is Fidelity.LOSSY]

    @property
    def modules(self) -> list[ModuleChange]:
        before, after = self.before.modules, self.after.modules
        none: Counter[str] = Counter()
        pairs = ((name, before.get(name, none), after.get(name, none)) for name in before | after)
        return [
            ModuleChange(name, old.total(), new.total(), changed_ops(old, new))
            for name, old, new in pairs
            if old.items() != new.items()
        ]

    def group_by_block(self, program: Program) -> None:
        from lowering.analysis.structure.grouping import by_block

        modules, weights = self.modules, self.changed("weights")
        # One call finds the blocks once. Rows of the two kinds differ in width, and so never merge.
        rows = by_block(program, [*modules, *weights])
        self.grouped_modules = [ModuleChange(*row) for row in rows if len(row) == len(ModuleChange._fields)]
        self.grouped_weights = [Change(*row) for row in rows if len(row) == len(Change._fields)]

    def to_json(self) -> dict[str, Any]:
        def side(path: str, size: int, outline: Outline) -> dict[str, Any]:
            counts = {"bytes": size, "nodes": outline.nodes, "weight_bytes": outline.weight_bytes}
            return {"path": path or None, **counts, "ops": dict(sorted(outline.ops.items()))}

        changed = {part: [change._asdict() for change in self.changed(part)] for part in PARTS}
        written = {"files": self.files, "format": self.format, "companions": self.companions}
        return {
            "version": VERSION,
            "tool": lowering.__version__,
            "input": side(self.input, self.input_bytes, self.before),
            "output": side(self.output, self.output_bytes, self.after) | written,
            "written": self.written,
            "target": self.target and self._target_json(self.target),
            "passes": [entry.to_json() for entry in self.passes],
            "changed": changed | {"modules": [module.to_json() for module in self.modules]},
            "requirements": list(self.requirements),
            "verification": None if self.verification is None else self.verification.to_json(),
            "dumps": self.dumps,
            "seconds": round(self.seconds, 4),
        }

    def _target_json(self, target: TargetReport) -> dict[str, Any]:
        chosen = [entry for entry in self.passes if entry.reason]
        return {
            "name": target.name,
            "backend": target.backend or None,
            "probed": target.probed or None,
            "converter": target.converter or None,
            "chosen": [{"pass": entry.spelling, "model": entry.model, "reason": entry.reason} for entry in chosen],
            "signature": self.signature_changes,
            "lossy": [entry.spelling for entry in self.lossy_passes],
            "learnt": [lesson.to_json() for lesson in target.lessons],
            "learnt_toml": "".join(f"{line}\n" for line in target.learnt_lines) or None,
            "off_delegate": [entry.to_json() for entry in target.fallen],
            "notes": target.notes,
            "warnings": target.warnings,
        }


def _describe_change(side: str, change: Change) -> str:
    if change.before is None:
        return f"the {side} {change.name} is new, as {change.after}"
    if change.after is None:
        return f"the {side} {change.name} is gone"
    return f"the {side} {change.name} is now {change.after}, and was {change.before}"
