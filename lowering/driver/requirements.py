"""What `run --require` can demand of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from lowering.analysis.obstacles import find_complex, find_dynamic_sizes, find_non_core_ops
from lowering.errors import BadInput, CannotLower, Problem, suggestion
from lowering.ir.program import Program
from lowering.support.sections import plural


def _find_qdq_faults(program: Program) -> Iterator[Problem]:
    from lowering.passes.qdq import findings

    return iter(findings.list_problems(program))


_CHECKS: dict[str, tuple[Callable[[Program], Iterator[Problem]], str]] = {
    "real": (find_complex, "-p complex removes complex values"),
    "static": (
        find_dynamic_sizes,
        "export with static shapes; -p fold or -p vision removes sizes that follow from fixed inputs",
    ),
    "core-aten": (
        find_non_core_ops,
        "-p decompose:to=core, as the last pass, lowers each op that has a Core ATen form",
    ),
    "clean-qdq": (_find_qdq_faults, "-p qdq:mode=repair mends findings"),
}
NAMES = tuple(_CHECKS)


def parse(texts: Iterable[str]) -> tuple[str, ...]:
    """Each text is a name, or names joined with commas."""
    words = (word.strip() for text in texts for word in text.replace("+", ",").split(","))
    names = tuple(dict.fromkeys(word.lower().replace("_", "-") for word in words))
    for name in names:
        if name not in NAMES:
            hint = suggestion(name, NAMES) or f"there are {', '.join(NAMES)}"
            raise BadInput(f"there is no requirement {name!r}", hint=hint)
    return names


def unmet(program: Program, name: str) -> list[Problem]:
    """All that keeps one model from meeting one requirement."""
    return list(_CHECKS[name][0](program))


def check(program: Program, names: Iterable[str]) -> None:
    """Raise `CannotLower` unless every model of the archive meets every requirement."""
    found = {name: [problem for model in program.models for problem in unmet(model, name)] for name in names}
    if failed := {name: problems for name, problems in found.items() if problems}:
        faults = " and ".join(f"not {name} ({plural(len(problems), 'place')})" for name, problems in failed.items())
        raise CannotLower(
            f"the output is {faults}",
            problems=[problem for problems in failed.values() for problem in problems],
            hint="; ".join(_CHECKS[name][1] for name in failed),
        )
