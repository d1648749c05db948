"""What `inspect` shows of a file, or of a folder that `partition` or `offload` wrote. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lowering.archive.blobs import Blob
from lowering.errors import BadInput
from lowering.ir import hazards, storage
from lowering.ir.call_text import call_text, range_text
from lowering.ir.codec.text import without_collection
from lowering.ir.expressions import parse
from lowering.ir.graph import Node
from lowering.ir.listing import Listing, names_of
from lowering.ir.program import InputKind, Program
from lowering.passes import registry
from lowering.passes.base import Trait
from lowering.support.sections import Section, Table, plural, size_text
from lowering.targets import reading
from lowering.targets.fit import Calls
from lowering.targets.target import Target
from lowering.tools import choosing
from lowering.tools.inspection import obstacles, summary, verdicts

VERSION = 1

_CHECKED_BYTES = 64 << 20  # a file up to this size is read whole even without --check, since that costs nothing


class Request(NamedTuple):
    graph: bool = False
    blocks: bool = False
    qparams: bool = False
    module: str | None = None
    model: str | None = None
    check: bool = False
    brief: bool = False  # only the sections asked for above, if any are
    target: Target | None = None
    all_places: bool = False  # of what the target refuses


@dataclass
class Inspection:
    """`sections` go by their keys in the JSON form. One with nothing to show is only in that form."""

    head: Section
    sections: dict[str, Section] = field(default_factory=dict)
    graph: list[str] | None = None
    models: dict[str, Inspection] = field(default_factory=dict)  # further models, or a folder's files
    warnings: list[str] = field(default_factory=list)
    command: str = ""

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **self.head.data,
            **{key: section.data for key, section in self.sections.items()},
            **({} if self.graph is None else {"graph": self.graph}),
            "models": {name: model.to_json() for name, model in self.models.items()},
            "warnings": self.warnings,
        }


def inspect(path: Path, request: Request) -> Inspection:
    with without_collection():
        return _inspect_folder(path, request) if path.is_dir() else _inspect_file(path, request)


def _inspect_file(path: Path, request: Request) -> Inspection:
    program, size = storage.load(path), path.stat().st_size
    models = program.models
    names = ", ".join(model.name for model in models)
    if is_checked := request.check or size <= _CHECKED_BYTES:
        for blob in dict.fromkeys(blob for model in models for blob in _list_blobs(model)):
            blob.check()
    chosen = [model for model in models if request.model in (None, model.name)]
    if not chosen:
        raise BadInput(f"{path} has no model {request.model}", hint=f"it has {names}")
    is_summary = not (
        request.brief and (request.graph or request.blocks or request.qparams or request.module or request.target)
    )
    parts = [_inspect_model(model, request, is_summary) for model in (chosen[:1] if request.module else chosen)]
    first = parts[0]
    first.models = {model.name: part for model, part in zip(chosen[1:], parts[1:], strict=False)}
    first.warnings = hazards.find(program)
    shown = dict(zip(chosen, parts, strict=False))
    if request.target:
        first.command = _add_verdicts(path, models, shown, request.target, request.all_places)
        first.warnings += (warning for model in shown for warning in choosing.find_warnings(model))
    elif is_summary:
        first.command = _add_obstacles(path, models, shown)
    extras = sorted(name.removeprefix("extra/") for name in program.members if name.startswith("extra/"))
    lines = [f"{size_text(size)}, {first.head.lines[0]}"]
    if len(models) > 1:
        lines.append(f"{len(models)} models: {names}")
    if extras:
        lines.append(f"extra files: {', '.join(extras)}")
    if not is_checked:
        lines.append("the weights were not read (--check finds damage in them)")
    data = {"path": str(path), "bytes": size, "checked": is_checked, "extra_files": extras, **first.head.data}
    title = f"{path}: model {chosen[0].name}" if len(models) > 1 else str(path)
    first.head = Section(title, lines if is_summary else (), data=data)
    return first


def _add_obstacles(path: Path, models: list[Program], parts: dict[Program, Inspection]) -> str:
    """Return the command, which is for all the archive's models."""
    found = {model: obstacles.find(model) for model in models}
    command = obstacles.command(str(path), models, sum(found.values(), []))
    for model, part in parts.items():
        calls = Calls(model)
        judged = [verdicts.Verdict(calls.fit(reading.find(name))) for name in reading.BUILT_IN]
        part.sections["targets"] = verdicts.overview(judged)
        is_refused = not all(verdict.is_legal for verdict in judged)
        part.sections["obstacles"] = summary.obstacles(found[model], command, is_refused=is_refused)
    return command


def _add_verdicts(
    path: Path, models: list[Program], parts: dict[Program, Inspection], target: Target, all_places: bool
) -> str:
    """Return the command, which is for all the archive's models."""
    judged = {model: verdicts.Verdict(Calls(model).fit(target)) for model in models}
    command = verdicts.command(str(path), target, list(judged.values()))
    for model, part in parts.items():
        part.sections |= verdicts.details(judged[model], command, all_places=all_places)
    return command


def _list_blobs(program: Program) -> Iterator[Blob]:
    yield from (program.samples, *program.members.values(), *(weight.blob for weight in program.weights.values()))


def _inspect_model(program: Program, request: Request, is_summary: bool) -> Inspection:
    line, data = summary.provenance(program)
    found = Inspection(Section(f"Model {program.name}", [line], data=data | {"nodes": program.graph.node_count}))
    sections = found.sections
    if is_summary:
        sections |= {"signature": summary.signature(program), "weights": summary.weights(program)}
        sections |= {"ops": summary.ops(program), "history": summary.runs(program)}
    for pass_class in map(registry.find, registry.names()):
        is_asked_for = request.qparams and Trait.LISTS_QPARAMS in pass_class.traits
        if (is_summary or is_asked_for) and (section := pass_class.describe(program, detailed=is_asked_for)):
            sections[pass_class.name] = section
    if request.blocks or request.module is not None:
        from lowering.analysis.structure import views

        if request.blocks:
            sections["blocks"] = views.blocks_section(program)
        if request.module is not None:
            sections["module"] = views.module_section(program, request.module)
    if request.graph:
        found.graph = list(_list_graph(program, request.module))
    return found


def _is_inside(node: Node, path: str) -> bool:
    return any(f"{module.path}.".startswith(f"{path}.") for module in node.modules)


def _list_graph(program: Program, module: str | None) -> Iterator[str]:
    """A full listing has each weight's CRC, so that the text changes when a weight does."""
    spell = Listing(names_of(program))
    if module:
        inside = dict.fromkeys(node for node in program.graph.walk() if _is_inside(node, module))
        outermost = [node for node in inside if node.graph is None or node.graph.owner not in inside]
        yield from spell.nodes(outermost, abridge=registry.abridge)
        return
    yield f"# forward{call_text(program)}"
    for value in program.graph.inputs:
        spec, weight = program.inputs[value], program.weight_of(value)
        crc = f"  # crc {weight.blob.checksum():08x}" if weight else ""
        kind = spec.kind.name.lower() if weight or spec.kind is InputKind.TOKEN else "input"
        yield f"{kind} {spell.name(value)}: {spell.stored_type(value.type)}{crc}"
    yield from (f"size {spell.expression(parse(key))}: {range_text(*span)}" for key, span in program.ranges.items())
    yield from (f"guard {guard}" for guard in program.guards)
    yield from spell.nodes([*program.graph.nodes(), program.graph.sink], abridge=registry.abridge)


def _inspect_folder(folder: Path, request: Request) -> Inspection:
    from lowering.ir import bundle

    if not (folder / bundle.MANIFEST).exists() and (files := sorted(folder.glob("*.pt2"))):
        raise BadInput(
            f"{folder} is a folder that neither partition nor offload wrote", hint=f"name a file, as {files[0]}"
        )
    manifest = bundle.read_manifest(folder)
    if request.module is not None or request.model is not None:
        raise BadInput(
            "--module and --model take a file, not a folder", hint=f"name one, as {folder / manifest['files'][0]}"
        )
    parts = {name: _inspect_file(folder / name, request) for name in manifest["files"]}
    size = sum(part.head.data["bytes"] for part in parts.values())
    lines = [f"{plural(len(parts), 'program')} that {manifest['kind']} wrote, {size_text(size)}"]
    lines.append(f"inputs: {', '.join(entry['name'] for entry in manifest['inputs']) or 'none'}")
    lines.append("lowering.runtime.load runs the folder, and `lower-model inspect` of a file in it shows that one")
    data = {"path": str(folder), "bytes": size, "kind": manifest["kind"], "manifest": manifest}
    whole = Inspection(Section(str(folder), lines, data=data), models=parts)
    whole.warnings = [f"{name}: {warning}" for name, part in parts.items() for warning in part.warnings]
    if "history" in (first := parts[manifest["files"][0]]).sections:
        columns = ["file", "inputs", "outputs", "nodes", "weights", "size"]
        rows = [_summarize_part(name, part) for name, part in parts.items()]
        whole.head = whole.head._replace(tables=[Table("", columns, rows, None)])
        whole.sections["history"] = first.sections["history"]
    return whole


def _summarize_part(name: str, part: Inspection) -> tuple[str | int, ...]:
    signature, head = part.sections["signature"].data, part.head.data
    weights = size_text(part.sections["weights"].data["bytes"])
    return name, len(signature["inputs"]), len(signature["outputs"]), head["nodes"], weights, size_text(head["bytes"])
