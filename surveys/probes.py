"""The cases that `make targets` tries, each with the facts of its nodes. What is slow to make is kept in .cache/."""

from __future__ import annotations

import hashlib
import json
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

import lowering
from lowering.analysis.dependence import Dependence
from lowering.bridge import decompositions
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.targets.forms import facts_of
from surveys import batches, calls, samples
from surveys.batches import Case
from surveys.calls import Call
from surveys.learning import Use

CACHE = Path(__file__).parents[1] / ".cache" / "probe" / torch.__version__
SOURCES = ("samples", "opinfos")
_MOST_OF_OPINFOS = 2  # calls of one op


class Probe(NamedTuple):
    case: Case
    uses: list[Use]

    @property
    def op(self) -> str:
        """The one that it is about: the last, but for the `neg` that gives an assertion something to return."""
        return next((use.op for use in reversed(self.uses) if use.op != "aten.neg.default"), self.uses[-1].op)


def uses_by_case(program: Program) -> dict[int, list[Use]]:
    """For a program from `batches.export`. A node that export added, such as a size, belongs with its users."""
    is_computed, owners = Dependence(program).is_computed, {}
    for node in reversed(program.graph.nodes()):
        if found := re.match(r"case(\d+)", node.module):
            owners[node] = {int(found[1])}
        else:
            owners[node] = {case for value in node.results for user in value.uses for case in owners.get(user, ())}
    uses = defaultdict[int, list[Use]](list)
    for node in program.graph:
        if not effects.is_in_place(node):
            for case in owners[node]:
                uses[case].append(Use(node.op, facts_of(node, is_computed)))
    return uses


def _export(cases: Sequence[Case]) -> None:
    """Write programs that hold the cases, each beside a list of their names. A case that fails has a list alone."""
    names = json.dumps([case.name for case in cases])
    path = CACHE / "exports" / f"{hashlib.sha256(names.encode()).hexdigest()[:16]}.pt2"
    try:
        torch.export.save(batches.export(cases), path)
    except Exception as error:
        path.unlink(missing_ok=True)
        if len(cases) > 1:
            step = max(1, len(cases) // 4)
            for start in range(0, len(cases), step):
                _export(cases[start : start + step])
            return
        print(f"cannot export {cases[0].name}: {str(error).strip()[:100]!r}")
    path.with_suffix(".json").write_text(names)


def _read_exports() -> dict[str, list[Use]]:
    found = {}
    for path in (CACHE / "exports").glob("*.json"):
        program = path.with_suffix(".pt2")
        uses = uses_by_case(lowering.load(program)) if program.exists() else {}
        found |= {name: uses.get(at, []) for at, name in enumerate(json.loads(path.read_text()))}
    return found


def _with_uses(sources: Iterable[samples.Sample | Call]) -> list[Probe]:
    cases = {}
    for source in sources:
        with suppress(Exception):  # eager PyTorch does not take it
            cases[str(source)] = source.case()
    (CACHE / "exports").mkdir(parents=True, exist_ok=True)
    known = _read_exports()
    if new := [case for name, case in cases.items() if name not in known]:
        for start in range(0, len(new), 48):
            _export(new[start : start + 48])
        known = _read_exports()
    return [Probe(case, known[name]) for name, case in cases.items() if known[name] and case.outputs]


def _can_pickle(call: Call) -> bool:
    with suppress(Exception):
        return bool(pickle.loads(pickle.dumps(call)))
    return False


def _cached(name: str, collect: Callable[[], Iterable[Call]]) -> list[Call]:
    path = CACHE / "calls" / f"{name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(list(filter(_can_pickle, collect()))))
    found: list[Call] = pickle.loads(path.read_bytes())  # our own cache
    return found


def _novel(found: Iterable[Call], probes: Sequence[Probe]) -> Iterator[Call]:
    """The calls that show their op with a fact that no earlier case does. The plainest come first.

    An op that no sample of ours has is left out if PyTorch decomposes it, as the converters would.
    """
    seen, counts = defaultdict[str, set[str]](set), defaultdict[str, int](int)
    for use in (use for probe in probes for use in probe.uses):
        seen[use.op] |= use.facts
    for call in (call for call in found if call.op in seen or not decompositions.has_step(call.op)):
        telling = {fact for fact in call.facts if not re.fullmatch(r"\w+:rank[1-3]|fragile|weight_only", fact)}
        if not telling <= seen[call.op] and counts[call.op] < _MOST_OF_OPINFOS:
            seen[call.op] |= telling
            counts[call.op] += 1
            yield call


def collect(sources: Sequence[str] = SOURCES) -> list[Probe]:
    probes = _with_uses(samples.samples())
    if "opinfos" in sources:
        probes += _with_uses(_novel(_cached("opinfos", calls.calls_of_opinfos), probes))
    return probes
