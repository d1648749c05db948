"""All that is not graph or weights, as text by name, to be compared entry by entry."""

from __future__ import annotations

from collections import Counter

from lowering.analysis.snapshot import Change, changes
from lowering.archive.blobs import Blob
from lowering.ir import history
from lowering.ir.call_text import call_text, input_names, range_text, tree_text
from lowering.ir.codec.text import without
from lowering.ir.expressions import depends_on_data, parse, symbols_of
from lowering.ir.graph import Value
from lowering.ir.listing import Listing, dialect
from lowering.ir.program import USER_OUTPUT, Program
from lowering.ir.trees import Tree
from lowering.passes import registry
from lowering.support.sections import plural, size_text
from lowering.tools.diff.alignment import tokens
from lowering.tools.diff.contents import same_bytes

# The rest of the archive and of model.json is compared as it is.
_BOOKKEEPING = (".data/", "archive_format", "archive_version")
_READ_FIELDS = "graph_module range_constraints guards_code verifiers schema_version torch_version opset_version".split()
_READ_MODULE_FIELDS = ("signature", "module_call_graph", "metadata", "treespec_namedtuple_fields")


def signature(old: Program, new: Program, spell_old: Listing, spell_new: Listing) -> list[Change]:
    found = changes(_signature(old, spell_old), _signature(new, spell_new))
    found += _tally_ranges(changes(_ranges(old, spell_old, of_data=True), _ranges(new, spell_new, of_data=True)))
    for name, ours, theirs in (("call", old.in_tree, new.in_tree), ("returns", old.out_tree, new.out_tree)):
        if ours != theirs and not any(change.name == name for change in found):
            found.append(Change(name, _describe_contexts(ours), _describe_contexts(theirs)))
    before, after = set(old.guards), set(new.guards)
    found += (Change("guard", guard, None) for guard in old.guards if guard not in after)
    return found + [Change("guard", None, guard) for guard in new.guards if guard not in before]


def _ranges(program: Program, spell: Listing, *, of_data: bool) -> dict[str, str]:
    trees = ((parse(key), bounds) for key, bounds in program.ranges.items())
    chosen = ((tree, bounds) for tree, bounds in trees if any(map(depends_on_data, symbols_of(tree))) == of_data)
    return {f"range {spell.expression(tree)}": range_text(*bounds) for tree, bounds in chosen}


def _tally_ranges(ranges: list[Change]) -> list[Change]:
    """Sizes that depend on data come and go by the dozen, with their nodes."""
    gone, come = sum(change.after is None for change in ranges), sum(change.before is None for change in ranges)
    found = [change for change in ranges if change.before is not None and change.after is not None]
    found += [Change("ranges", plural(gone, "data-dependent size"), None)] if gone else []
    return [*found, Change("ranges", None, plural(come, "data-dependent size"))] if come else found


def _describe_contexts(tree: Tree) -> str:
    return " ".join(f"{part.type}<{part.context}>" for part in tree.walk() if part.type)


def _signature(program: Program, spell: Listing) -> dict[str, str]:
    names = input_names(program)
    entries = {"call": call_text(program)}
    entries |= {f"input {name}": spell.stored_type(value.type) for value, name in names.items()}
    entries |= _ranges(program, spell, of_data=False)
    entries["returns"] = tree_text(program.out_tree)
    for position, arg in enumerate(program.user_outputs):
        entries[f"output {position}"] = spell.type(arg.type) if type(arg) is Value else spell.arg(arg)
    by_name = {value.name: name for value, name in names.items()}
    for position, spec in enumerate(program.outputs):
        if (kind := spec.role or spec.kind) != USER_OUTPUT or spec.unknown:
            target = by_name.get(spec.target, spec.target) if "user_input" in kind else spec.target
            words = kind.replace("_", " "), target, spell.data(spec.unknown) if spec.unknown else ""
            entries[f"result {position}"] = " ".join(filter(None, words))
    if count := len(tokens(program)):
        entries["tokens"] = str(count)
    for name, record in program.fields["graph_module"].get("treespec_namedtuple_fields", {}).items():
        entries[f"fields of {name}"] = spell.data(record)
    for call in program.calls:
        if preserved := call.fields.get("signature"):
            sides = (call.inputs, call.outputs)
            inputs, outputs = (spell.arg(tuple(getattr(arg, "latest", arg) for arg in side)) for side in sides)
            entries[f"module {call.fields['fqn']}"] = f"{inputs} -> {outputs}"
            entries[f"call of {call.fields['fqn']}"] = spell.data(without(preserved, "inputs", "outputs"))
    return entries


def annotated(program: Program, spell: Listing) -> dict[str, str]:
    """The program's own, and how many nodes have each kind."""
    counts = Counter(key for node in program.graph.walk() for key in node.annotations)
    own = without(spell.remarks(program.graph.sink, registry.abridge), "history")
    return own | {f"{key} on nodes": plural(count, "node") for key, count in counts.items()}


def archive(old: Program, new: Program) -> list[Change]:
    found = changes(_fields(old), _fields(new))
    for name in {**old.members, **new.members}:
        ours, theirs = old.members.get(name), new.members.get(name)
        if not name.startswith(_BOOKKEEPING) and not (ours and theirs and same_bytes(ours, theirs)):
            found.append(Change(f"file {name}", _describe_blob(ours), _describe_blob(theirs)))
    return found


def _describe_blob(blob: Blob | None) -> str | None:
    return None if blob is None else f"{size_text(blob.size)}, CRC {blob.checksum():08x}"


def _fields(program: Program) -> dict[str, str]:
    module, spell = program.fields["graph_module"], Listing(str)
    unknown = without(program.fields, *_READ_FIELDS) | without(module, *_READ_MODULE_FIELDS)
    unknown |= without(module["signature"], "input_specs", "output_specs")
    unknown |= {key: entry for key, entry in program.graph.unknown.items() if entry and not key.endswith("_values")}
    entries = {f"field {key}": spell.data(entry) for key, entry in unknown.items()}
    entries["dialect"] = dialect(program)
    entries["opsets"] = spell.data(program.fields.get("opset_version"))
    if program.guards and not program.samples.size:
        entries["guards"] = "not checked by torch.export.load, for lack of sample inputs"
    return entries


def notes(old: Program, new: Program) -> list[Change]:
    found = changes(_provenance(old), _provenance(new))
    if not same_bytes(old.samples, new.samples):
        blobs = (program.samples if program.samples.size else None for program in (old, new))
        found.append(Change("sample inputs", *map(_describe_blob, blobs)))
    return found


def _provenance(program: Program) -> dict[str, str]:
    entries = {"torch": str(program.fields.get("torch_version"))}
    if runs := history.entries(program):
        entries["history"] = "; ".join(" ".join(history.passes_of(run)) for run in runs)
    return entries
