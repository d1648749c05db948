"""Pair a program's weights with a checkpoint's tensors, whose names may differ in a prefix on either side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lowering.analysis import liveness
from lowering.analysis.structure.scopes import split_path
from lowering.errors import BadInput, Problem, suggestion
from lowering.ir.program import Data, Program
from lowering.ir.types import FLOATING
from lowering.support.sections import plural

_MOST_SUGGESTED = 20  # since each looks at all names


class Matched(NamedTuple):
    found: dict[str, Data]  # by the weight's name
    dropped: list[str]  # weights without data that nothing reads
    surplus: list[str]
    prefixes: list[tuple[str, str, int]]  # each pair that was taken for the same, with how many names it matched


def match(program: Program, checkpoints: Sequence[Mapping[str, Data]]) -> Matched:
    weights = {name: weight for name, weight in program.weights.items() if weight.type and not weight.is_pickled}
    found: dict[str, Data] = {}
    surplus, prefixes, misfits = list[str](), list[tuple[str, str, int]](), list[Problem]()
    for tensors in checkpoints:
        keys: dict[str, str] = {}
        for ours, theirs, pairs in _pair_names(weights, tensors):
            keys |= pairs
            prefixes.append((f"{ours}*", f"{theirs}*", len(pairs)))
        taken = set(keys.values())
        surplus += (key for key in tensors if key not in taken)
        for name, key in keys.items():
            wanted, given = weights[name].type, tensors[key].type
            assert wanted is not None
            if wanted.shape != given.shape or (
                wanted.dtype is not given.dtype and not {wanted.dtype, given.dtype} <= FLOATING
            ):
                misfits.append(
                    Problem(f"misshapen: {key} is {given}, and {name} is {wanted.dtype}{list(wanted.shape)}")
                )
            found[name] = tensors[key]
    tied = {(weights[name].blob, weights[name].type): data for name, data in found.items()}
    found = {name: tied[one.blob, one.type] for name, one in weights.items() if (one.blob, one.type) in tied} | found
    lacking = [name for name, weight in weights.items() if weight.lacks_data and name not in found]
    unread = {program.inputs[value].target for value in liveness.unused_weights(program)}
    if (missing := [name for name in lacking if name not in unread]) or misfits:
        raise _describe_faults(program, missing, misfits, surplus)
    return Matched(found, lacking, surplus, prefixes)


def _list_ends(name: str) -> Iterator[tuple[str, str]]:
    """Each way to part a name into a prefix and the rest. A prefix holds no block's number."""
    words = split_path(name)
    for cut, word in enumerate(words):
        yield "".join(f"{one}." for one in words[:cut]), ".".join(words[cut:])
        if word.isdecimal():
            return


def _pair_names(names: Iterable[str], keys: Iterable[str]) -> Iterator[tuple[str, str, dict[str, str]]]:
    """The two prefixes that match the most names come first. One of the two is empty."""
    by_end: dict[str, list[tuple[str, str]]] = {}
    for key in keys:
        for prefix, end in _list_ends(key):
            by_end.setdefault(end, []).append((prefix, key))
    options: dict[tuple[str, str], dict[str, str]] = {}
    for name in names:
        for ours, end in _list_ends(name):
            for theirs, key in by_end.get(end, ()):
                if not (ours and theirs):
                    options.setdefault((ours, theirs), {})[name] = key
    while options := {prefixes: pairs for prefixes, pairs in options.items() if pairs}:
        best = max(options, key=lambda prefixes: (len(options[prefixes]), prefixes == ("", "")))
        chosen = options.pop(best)
        taken = set(chosen.values())
        rest = {
            prefixes: {name: key for name, key in pairs.items() if name not in chosen and key not in taken}
            for prefixes, pairs in options.items()
        }
        rivals = (other for other, pairs in options.items() if len(pairs) == len(chosen) > len(rest[other]))
        if best != ("", "") and (rival := next(rivals, None)):
            first, second = ("* for ".join(prefixes) + "*" for prefixes in (best, rival))
            raise BadInput(f"the names fit in two ways: {first}, and {second}", hint="rename the checkpoint's tensors")
        yield *best, chosen
        options = rest


def _describe_faults(program: Program, missing: list[str], misfits: list[Problem], surplus: list[str]) -> BadInput:
    def near(at: int, name: str, others: list[str]) -> str:
        return f"; {text}" if at < _MOST_SUGGESTED and (text := suggestion(name, others)) else ""

    problems = [Problem(f"missing: {name}{near(at, name, surplus)}") for at, name in enumerate(missing)]
    problems += [*misfits, *(Problem(f"surplus: {key}{near(at, key, missing)}") for at, key in enumerate(surplus))]
    counts = {"missing": len(missing), "misshapen": len(misfits), "surplus": len(surplus)}
    told = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    buffers = [name for name in missing if not program.weights[name].is_parameter]
    hint = (
        f"checkpoints leave out buffers such as {buffers[0]}: add a file that holds them, as in weights=DIR+FILE"
        if buffers
        else ""
    )
    return BadInput(
        f"the checkpoint does not fit the {plural(len(program.weights), 'weight')}: {told}",
        problems=problems,
        hint=hint,
    )
