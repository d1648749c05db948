"""Change what the caller passes. The call spec, argument names, guards and sample inputs follow together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lowering.archive.blobs import MemoryBlob
from lowering.archive.pickles import Call
from lowering.errors import CannotLower
from lowering.ir import guards, samples
from lowering.ir.bound import record_bound
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.samples import Leaf
from lowering.ir.trees import Path, Tree, is_emptied
from lowering.ir.types import sizes_in


def arguments(program: Program) -> list[tuple[str, Tree, range]]:
    """Each argument of the call: its name, its structure, and the positions of its leaves."""
    positional, keywords = program.in_tree.children
    spans = [*positional.spans(), *keywords.spans(positional.size)]
    names = program.argument_names or [key if isinstance(key, str) else f"arg_{key}" for key, _, _ in spans]
    return [(name, tree, span) for name, (_, tree, span) in zip(names, spans, strict=True)]


def input_paths(program: Program) -> list[Path]:
    """For each user input, the argument that holds it and the keys that lead to it."""
    return [(name, *path) for name, tree, _ in arguments(program) for path in tree.paths()]


def _positions(program: Program) -> dict[Path, int]:
    """Every way in which a guard can spell an input."""
    positions: dict[Path, int] = {}
    fields = program.named_tuples

    def visit(tree: Tree, start: int, path: Path) -> None:
        if tree.type is None:
            positions[path] = positions["flat_args", start] = start
        names = dict(enumerate(fields.get(tree.context, ()) if isinstance(tree.context, str) else ()))
        for key, child, span in tree.spans(start):
            visit(child, span.start, (*path, names.get(key, key)))

    for name, tree, span in arguments(program):
        stem, _, index = name.rpartition("_")
        if index.isdecimal():  # export names the items of `*rest` rest_0, rest_1, ...
            visit(tree, span.start, (stem, int(index)))
        visit(tree, span.start, (name,))
    return positions


def failed_guards(program: Program, given: Mapping[Value, Any]) -> list[str]:
    """The guards that do not hold for inputs of these static types or values. Others are not judged."""
    positions, values = _positions(program), program.user_inputs
    known = {path: given[values[position]] for path, position in positions.items() if values[position] in given}
    judged = [guard for guard in program.guards if all(path in known for path in guards.paths_in(guard))]
    return [guard for guard in judged if not guards.holds(guard, known.__getitem__)]


def carry_guards(whole: Program, part: Program) -> tuple[list[str], list[str]]:
    """Guards for a part with flat inputs, which shares symbols with the whole; and those that it cannot state."""
    positions, values = _positions(whole), whole.user_inputs
    shown = {
        str(size): guards.spell_query(position, "size", dim)
        if value.is_tensor
        else guards.spell_query(position, "", None)
        for position, value in reversed(list(enumerate(part.user_inputs)))
        for dim, size in enumerate(sizes_in(value.type))
        if isinstance(size, Sym)
    }
    are_shown: list[bool] = []

    def spell(path: Path, method: str, index: int | None) -> str | None:
        sizes = sizes_in(values[positions[path]].type) if path in positions and method in ("size", "") else ()
        size = sizes[index or 0] if sizes else None
        if size is not None and not isinstance(size, Sym):
            return repr(size)
        are_shown.append(str(size) in shown)
        return shown.get(str(size))

    kept, lost = [], []
    for guard in whole.guards:
        are_shown.clear()
        respelt = guards.respell(guard, spell)
        if any(are_shown) and all(are_shown):
            kept.append(respelt)
        elif any(are_shown):
            lost.append(guard)
    return list(dict.fromkeys(kept)), lost


def set_samples(program: Program, leaves: Mapping[Value, Leaf | Call]) -> None:
    """Replace the samples of user inputs, as a pass must when it changes their types."""
    changed = {position: leaves[value] for position, value in enumerate(program.user_inputs) if value in leaves}
    if changed:
        program.samples = samples.edit(program, changed)


def remove_inputs(program: Program, bound: Mapping[Value, Leaf]) -> None:
    """Remove user inputs that nothing uses any more. The program is now valid only for the values in `bound`.

    Those values are kept in the archive, so that `verify` can give them to the original.
    """
    values = program.user_inputs
    removed = {position for position, value in enumerate(values) if value in bound}
    if not removed:
        return
    differentiated = {spec.target for spec in program.outputs if spec.role == "gradient_to_user_input"}
    if names := [value.name for value in bound if value.name in differentiated]:
        raise CannotLower(f"the program returns the gradient of the input {names[0]}, so that input must stay")
    known = samples.types_of(bound)
    if failed := failed_guards(program, known):
        raise CannotLower(f"the bound inputs break the program's guard {failed[0]}")
    positional, keywords = program.in_tree.children
    trees = (positional.without(removed), keywords.without(removed, positional.size))
    new_guards = _guards_without(program, known)
    program.samples = samples.edit(program, {}, removed)
    if program.argument_names is not None:
        program.argument_names = [name for name, _, span in arguments(program) if not is_emptied(span, removed)]
    program.in_tree, program.guards = replace(program.in_tree, children=trees), new_guards
    program.graph.inputs[:] = [value for value in program.graph.inputs if value not in bound]
    for value in bound:
        del program.inputs[value]
    record_bound(program, {value.name: leaf for value, leaf in bound.items()})


def _guards_without(program: Program, known: Mapping[Value, Any]) -> list[str]:
    positions, values = _positions(program), program.user_inputs
    moved = {value: range(at, at + 1) for at, value in enumerate(value for value in values if value not in known)}
    touched = {name for name, _, span in arguments(program) if any(values[at] in known for at in span)}
    intact = {name for name, _, _ in arguments(program)} - touched

    def change(path: Path) -> Any:
        if path[0] in intact:
            return None
        if path not in positions:
            raise CannotLower(f"a guard reads {path}, which cannot be matched to an input")
        value = values[positions[path]]
        return known[value] if value in known else moved[value]

    return [guard for guard in (guards.rewrite(old, change) for old in program.guards) if guards.paths_in(guard)]


def flatten(program: Program) -> None:
    """Make the caller pass each leaf as a positional argument, named after its value."""
    positions, values, leaves = _positions(program), program.user_inputs, samples.read(program)

    def change(path: Path) -> range:
        if path not in positions:
            raise CannotLower(f"a guard reads {path}, which cannot be matched to an input")
        return range(positions[path], positions[path] + 1)

    program.guards = [guards.rewrite(guard, change) for guard in program.guards]
    is_whole = len(leaves) == len(values)
    program.samples = samples.of_leaves([leaves[value] for value in values]) if is_whole else MemoryBlob(b"")
    program.in_tree, program.argument_names = Tree.of_call(len(values)), [value.name for value in values]
