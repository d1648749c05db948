"""The sections that `inspect` shows of every program."""

from __future__ import annotations

from collections import Counter
from typing import Any

from lowering.analysis.obstacles import find_written
from lowering.analysis.structure.frozen import name_frozen
from lowering.ir import allowed_sizes, history
from lowering.ir.call_text import call_text, input_names, output_names, path_text, range_text, tree_text
from lowering.ir.expressions import depends_on_data, parse, symbols_of
from lowering.ir.graph import Value, map_values
from lowering.ir.listing import Listing, dialect
from lowering.ir.paths import fold_paths
from lowering.ir.program import USER_OUTPUT, Program, stored_bytes
from lowering.ir.types import LiteralType, TensorType, Type
from lowering.passes.base import Obstacle
from lowering.support.sections import Section, Table, plural, size_text

_LARGEST = 10  # rows of weights


def provenance(program: Program) -> tuple[str, dict[str, Any]]:
    version = program.fields["schema_version"]
    schema, torch = f"{version['major']}.{version.get('minor')}", program.fields.get("torch_version")
    data = {"model": program.name, "torch": torch, "schema": schema, "dialect": dialect(program)}
    exporter = f"torch {torch}" if torch else "an unknown torch"
    return f"exported by {exporter} (schema {schema}, {data['dialect']} dialect)", data


def _type_json(value_type: Type | None, spell: Listing) -> dict[str, Any]:
    """A size is a number, or the text of an expression."""
    if not isinstance(value_type, TensorType):
        return {
            "type": "object" if value_type is None else spell.type(value_type),
            "dtype": None,
            "shape": None,
            "device": None,
        }
    shape = [size if isinstance(size, int) else spell.size(size) for size in value_type.shape]
    text = f"{value_type.dtype}[{', '.join(map(str, shape))}]"
    return {"type": text, "dtype": value_type.dtype.name, "shape": shape, "device": str(value_type.device)}


def signature(program: Program) -> Section:
    spell, paths = Listing(str), input_names(program)
    given = program.user_inputs
    inputs = [{"name": value.name, "argument": paths[value], **_type_json(value.type, spell)} for value in given]
    rows = [("input", value.name, spell.stored_type(value.type)) for value in given]
    outputs, labels = [], output_names(program)
    specs = [spec for spec in program.outputs if spec.kind == USER_OUTPUT]
    for position, (arg, path) in enumerate(zip(program.user_outputs, program.out_tree.paths(), strict=True)):
        value_type = arg.type if type(arg) is Value else LiteralType(arg)
        outputs.append({"name": str(position), "path": path_text(path), **_type_json(value_type, spell)})
        if (spec := specs[position]).role:
            outputs[-1] |= {"role": spec.role, "of": spec.target or None}
        rows.append(("loss" if spec.role == "loss_output" else "output", labels[position], spell.type(value_type)))
    written = find_written(program)
    rows += (
        ("writes", name, spell.type(value_type)) for name, value_type in fold_paths(written.items(), program.weights)
    )
    ranges = {spell.expression(parse(key)): bounds for key, bounds in program.ranges.items()}
    allowed = {key: text for key in program.ranges if (text := allowed_sizes.describe(program, key))}
    for key, bounds in program.ranges.items():
        if not any(map(depends_on_data, symbols_of(parse(key)))):
            by_guards = f"; the guards allow {allowed[key]}" if key in allowed else ""
            rows.append(("size", spell.expression(parse(key)), range_text(*bounds) + by_guards))
    data = {
        "call": call_text(program),
        "returns": tree_text(program.out_tree),
        "inputs": inputs,
        "outputs": outputs,
        "writes": list(written),
        "ranges": {key: {"min": low, "max": high} for key, (low, high) in ranges.items()},
        "guards": program.guards,
        "allowed": allowed,
        "has_samples": bool(program.samples.size),
    }
    guards = [(guard,) for guard in program.guards]
    tables = [Table("", ["", "name", "type"], rows, 40), Table("", ["guard"], guards, 5)]
    return Section("Signature", [f"forward{data['call']} -> {data['returns']}"], tables, data)


def weights(program: Program) -> Section:
    """The largest come first. Weights that differ only in the number of their block share a row."""
    spell, kinds = Listing(str), {spec.target: spec.kind.name.lower() for spec in program.inputs.values()}
    types = {id(weight.type): weight.type for weight in program.weights.values()}
    described = {key: _type_json(value_type, spell) for key, value_type in types.items()}
    sizes = {key: value_type.nbytes if value_type else 0 for key, value_type in types.items()}
    owners: dict[Any, str] = {}
    items, rows, frozen = [], [], name_frozen(program)
    for name, weight in program.weights.items():
        owner = owners.setdefault(weight.blob, name) if weight.nbytes else name
        size = weight.blob.size if weight.is_pickled else sizes[id(weight.type)]
        shared = None if owner == name else owner
        items.append(
            {"name": name, "kind": kinds.get(name), **described[id(weight.type)], "bytes": size, "shares": shared}
        )
        text = spell.type(weight.type) if weight.type else "object"
        if weight.is_pickled:
            text += " pickled"
        rows.append((frozen.get(name, name), (f"{text}, shares memory with {owner}" if shared else text, size)))
    stored = stored_bytes(program.weights.values())
    by_dtype = Counter(item["dtype"] or "object" for item in items).most_common()
    line = f"{plural(len(items), 'weight')}, {size_text(stored)}"
    if by_dtype:
        line += f" ({', '.join(f'{count:,} {dtype}' for dtype, count in by_dtype)})"
    if absent := stored_bytes(weight for weight in program.weights.values() if weight.lacks_data):
        line += f"; the file holds no data for {'them' if absent == stored else size_text(absent)}"
    folded = sorted(fold_paths(rows, [name for name, _ in rows]), key=lambda row: -row[1][1])
    largest = [(name, text, size_text(size)) for name, (text, size) in folded]
    table = Table("", ["name", "type", "size"], largest, _LARGEST)
    return Section("Weights", [line], [table], {"bytes": stored, "items": items})


def ops(program: Program) -> Section:
    counts = sorted(Counter(node.op for node in program.graph.walk()).items(), key=lambda row: (-row[1], row[0]))
    line = f"{plural(sum(count for _, count in counts), 'node')}, {plural(len(counts), 'distinct op')}"
    if subgraphs := len(program.graph.graphs()) - 1:
        line += f", {plural(subgraphs, 'subgraph')}"
    return Section("Ops", [line], [Table("", ["op", "count"], counts, None)], dict(counts))


def runs(program: Program) -> Section:
    """How lower-model made the file."""
    entries = [map_values(entry, lambda value: value.name) for entry in history.entries(program)]
    lines = []
    for entry in entries:
        flags = " ".join(f"-p {spelling}" for spelling in history.passes_of(entry))
        lines.append(f"version {entry.get('tool')}: {flags}")
        lines += [f"  of the input {entry['input']}"] if "input" in entry else []
        lines += [f"  lossy, with an error bound of {entry['error_bound']}"] if "error_bound" in entry else []
    return Section("History", lines, data={"runs": entries})


def obstacles(found: list[Obstacle], command: str, *, is_refused: bool = False) -> Section:
    """`is_refused` says that some target does not take the program."""
    rows = [(what, f"-p {fix}" if fix else "no pass") for what, fix in found]
    lines = [] if found else ["only those of single targets: --target NAME lists them" if is_refused else "none found"]
    data = {"items": [{"what": what, "fix": fix or None} for what, fix in found], "command": command or None}
    return Section("Obstacles", lines, [Table("", ["what", "fix"], rows, None)], data)
