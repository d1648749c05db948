"""Whether a difference comes of random numbers that two programs draw in different ways, and so tells nothing."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from lowering.analysis.memory import Memory
from lowering.bridge.interpreter import RunError
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.subgraphs import bindings
from lowering.tools.verification.closeness import Distance, Tolerance, compare, default_rtol, is_same
from lowering.tools.verification.culprit import Trace
from lowering.tools.verification.inputs import Case
from lowering.tools.verification.pairing import Pair
from lowering.tools.verification.trial import Traces, Trial

_BOTH = frozenset(["expected", "actual"])
_SEEDS = 8  # a result that is the same under all of these is taken not to be random


def find_untold(trial: Trial, case: Case, wrong: list[Pair]) -> list[str]:
    """Those of the wrong results that are random in both programs, if these draw their numbers otherwise."""
    reference, candidate = trial.reference, trial.candidate
    if not wrong or not (ours := _draws_of([reference])) or ours == _draws_of(candidate.programs()):
        return []
    # A back end's runtime takes no seed.
    sides = _BOTH - {"actual"} if candidate.is_converted else _BOTH
    names = _find_random(trial, case, [pair for pair in wrong if not pair.problem], sides)
    if not names or candidate.is_opaque:
        return names
    seen = trial.trace(case)
    if _drew_alike(reference, *seen):
        return []
    return [name for name in names if not _differs_before_draws(trial, seen, name)]


def _find_random(trial: Trial, case: Case, pairs: list[Pair], sides: frozenset[str]) -> list[str]:
    """The results that the seed changes on these sides. It excuses a wrong shape only if it changes the shape."""
    firsts = {pair.name: pair for pair in pairs}
    changes = {name: set[str]() for name in firsts}
    needed = {pair.name: sides if _is_comparable(pair) else sides | {"shape"} for pair in pairs}
    for seed in range(1, _SEEDS):
        if all(changes[name] >= needed[name] for name in firsts):
            break
        with contextlib.suppress(RunError):
            for pair in trial.run_candidate(case, trial.run_original(case, seed=seed), seed=seed):
                if pair.name in firsts:
                    changes[pair.name] |= _find_changes(firsts[pair.name], pair)
    return [name for name in firsts if changes[name] >= needed[name]]


def _differs_before_draws(trial: Trial, seen: Traces, name: str) -> bool:
    if not (found := trial.locate(seen, [name], math.inf)):
        return False
    reached = _reached_by_draws(trial.candidate.program if found.program == "b" else trial.reference)
    return all(node.name != found.site.node for node in reached)


def _draws_of(programs: Iterable[Program]) -> list[Any]:
    """The random ops in order, each with what decides which number of the stream goes to which element."""
    nodes = (node for program in programs for node in program.graph.walk() if effects.is_random(node))
    return [(node.op, [_describe_layout(value) for value in (*node.operands, *node.results)]) for node in nodes]


def _describe_layout(value: Value) -> Any:
    if not value.is_tensor:
        return None
    tensor = value.tensor
    return tensor.dtype, tensor.sizes, [axis for axis in tensor.axis_order if tensor.sizes[axis] != 1]


def _find_changes(first: Pair, second: Pair) -> set[str]:
    """What differs between a result under two seeds: its `expected` value, its `actual` one, its `shape`."""
    changes = {side for side in _BOTH if not is_same(getattr(first, side), getattr(second, side))}
    return changes if _is_comparable(first._replace(actual=second.expected)) else changes | {"shape"}


def _is_comparable(pair: Pair) -> bool:
    """Whether the two are numbers, or tensors of one shape and dtype."""
    is_number = isinstance(pair.expected, int | float) and type(pair.expected) is type(pair.actual)
    return is_number or not compare("", "", pair.expected, pair.actual, Tolerance()).problem


def _drew_alike(reference: Program, ours: Trace, theirs: Trace) -> bool:
    """Whether the candidate too computed the result of each of the original's random ops, by whatever ops."""
    results = (node.results[0] for node in reference.graph.walk() if effects.is_random(node) and node.results)
    return all(
        any(
            other.shape == drawn.shape and Distance(drawn.numbers, other.numbers).relative <= default_rtol(drawn.dtype)
            for other in theirs.sketches.values()
        )
        for drawn in filter(None, map(ours.sketches.get, results))
    )


def _reached_by_draws(program: Program) -> set[Node]:
    """The nodes whose results may depend on a random number."""
    memory = Memory.of(program)
    nodes = list(program.graph.walk())
    readers: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in node.operands:
            readers.setdefault(memory.group(value), []).append(node)
    reached: set[Node] = set()
    pending = list(filter(effects.is_random, nodes))
    while pending:
        if (node := pending.pop()) in reached:
            continue
        reached.add(node)
        for value in (*node.results, *effects.written_by(node), *(inner for inner, _ in bindings(node))):
            pending += readers.get(memory.group(value), [])
        if node.graph and node.graph.owner:
            pending.append(node.graph.owner)
    return reached
