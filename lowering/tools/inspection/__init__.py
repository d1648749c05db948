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
from lowering.ir.listing import Listing, names_of
from lowering.ir.program import InputKind, Program
from lowering.passes import registry
from lowering.support.sections import Section, Table, plural, size_text
from lowering.tools.inspection import obstacles, summary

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
        return _of_folder(path, request) if path.is_dir() else _of_file(path, request)


def _of_file(path: Path, request: Request) -> Inspection:
    program, size = storage.load(path), path.stat().st_size
    models = program.models
    if is_checked := request.check or size <= _CHECKED_BYTES:
        for blob in {it: None for model in models for it in _blobs(model)}:
            blob.check()
    chosen = [model for model in models if request.model in (None, model.name)]
    if not chosen:
        raise BadInput(f"{path} has no model {request.model}", hint=f"it has {', '.join(it.name for it in models)}")
    is_summary = not (request.brief and (request.graph or request.blocks or request.qparams or request.module))
    parts = [_of_model(model, request, is_summary) for model in (chosen[:1] if request.module else chosen)]
    first = parts[0]
    first.models = {model.name: part for model, part in zip(chosen[1:], parts[1:], strict=False)}
    first.warnings = hazards.find(program)
    if is_summary:
        found = {model: obstacles.find(model) for model in models}
        first.command = obstacles.quoted(obstacles.command(str(path), models, sum(found.values(), [])))
        for model, part in zip(chosen, parts, strict=False):
            part.sections["obstacles"] = summary.obstacles(found[model], first.command)
    extras = sorted(name.removeprefix("extra/") for name in program.members if name.startswith("extra/"))
    lines = [f"{size_text(size)}, {first.head.lines[0]}"]
    lines += [f"{len(models)} models: {', '.join(it.name for it in models)}"] * (len(models) > 1)
    lines += [f"extra files: {', '.join(extras)}"] * bool(extras)
    lines += ["the weights were not read (--check finds damage in them)"] * (not is_checked)
    data = {"path": str(path), "bytes": size, "checked": is_checked, "extra_files": extras, **first.head.data}
    title = f"{path}: model {chosen[0].name}" if len(models) > 1 else str(path)
    first.head = Section(title, lines if is_summary else (), data=data)
    return first


def _blobs(program: Program) -> Iterator[Blob]:
    yield from (program.samples, *program.members.values(), *(weight.blob for weight in program.weights.values()))


def _of_model(program: Program, request: Request, is_summary: bool) -> Inspection:
    line, data = summary.provenance(program)
    found = Inspection(Section(f"Model {program.name}", [line], data=data | {"nodes": program.graph.node_count}))
    sections = found.sections
    if is_summary:
        sections |= {"signature": summary.signature(program), "weights": summary.weights(program)}
        sections |= {"ops": summary.ops(program), "history": summary.runs(program)}
    for name in registry.names() if is_summary else ["qdq"] * request.qparams:
        if section := registry.find(name).describe(program, detailed=request.qparams and name == "qdq"):
            sections[name] = section
    if request.blocks or request.module is not None:
        from lowering.analysis.structure import views

        if request.blocks:
            sections["blocks"] = views.blocks_section(program)
        if request.module is not None:
            sections["module"] = views.module_section(program, request.module)
    if request.graph:
        found.graph = list(_graph(program, request.module))
    return found


def _graph(program: Program, module: str | None) -> Iterator[str]:
    """The whole has each weight's CRC, so that the text changes when a weight does."""
    spell = Listing(names_of(program))
    if module:
        inside = (
            node for node in program.graph.walk() if any(f"{it.path}.".startswith(f"{module}.") for it in node.modules)
        )
        chosen = dict.fromkeys(inside)
        yield from spell.nodes(
            [it for it in chosen if it.graph is None or it.graph.owner not in chosen], abridge=registry.abridge
        )
        return
    yield f"# forward{call_text(program)}"
    for value in program.graph.inputs:
        spec, weight = program.inputs[value], program.weight_of(value)
        crc = f"  # crc {weight.blob.checksum():08x}" if weight else ""
        kind = spec.kind.name.lower() if weight or spec.kind is InputKind.TOKEN else "input"
        yield f"{kind} {spell.name(value)}: {spell.stored_type(value.type)}{crc}"
    yield from (f"size {spell.expression(parse(key))}: {range_text(*it)}" for key, it in program.ranges.items())
    yield from (f"guard {guard}" for guard in program.guards)
    yield from spell.nodes([*program.graph.nodes(), program.graph.sink], abridge=registry.abridge)


def _of_folder(folder: Path, request: Request) -> Inspection:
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
    parts = {name: _of_file(folder / name, request) for name in manifest["files"]}
    size = sum(part.head.data["bytes"] for part in parts.values())
    lines = [f"{plural(len(parts), 'program')} that {manifest['kind']} wrote, {size_text(size)}"]
    lines.append(f"inputs: {', '.join(entry['name'] for entry in manifest['inputs']) or 'none'}")
    lines.append("lowering.runtime.load runs the folder, and `lower-model inspect` of a file in it shows that one")
    data = {"path": str(folder), "bytes": size, "kind": manifest["kind"], "manifest": manifest}
    whole = Inspection(Section(str(folder), lines, data=data), models=parts)
    whole.warnings = [f"{name}: {it}" for name, part in parts.items() for it in part.warnings]
    if "history" in (first := parts[manifest["files"][0]]).sections:
        table = Table(
            "", ["file", "inputs", "outputs", "nodes", "weights", "size"], [_row(*it) for it in parts.items()], None
        )
        whole.head = whole.head._replace(tables=[table])
        whole.sections["history"] = first.sections["history"]
    return whole


def _row(name: str, part: Inspection) -> tuple[str | int, ...]:
    signature, head = part.sections["signature"].data, part.head.data
    weights = size_text(part.sections["weights"].data["bytes"])
    return name, len(signature["inputs"]), len(signature["outputs"]), head["nodes"], weights, size_text(head["bytes"])
