"""What `run --require` can demand of a program. Only `core-aten` needs torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from lowering.errors import BadInput, CannotLower, Problem, suggestion
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.ops.effects import is_transform
from lowering.ir.program import Program
from lowering.ir.types import ScalarType, TensorType
from lowering.support.sections import plural


def _of_input(program: Program, value: Value, fault: str) -> Problem:
    target = program.inputs[value].target
    return Problem(f"the {f'weight {target}' if target else f'input {value.name}'} {fault}: {value.type}")


def _complex(program: Program) -> Iterator[Problem]:
    yield from (_of_input(program, value, "is complex") for value in program.graph.inputs if value.is_complex)
    for node in program.graph.walk():
        if value := next((it for it in (*node.results, *node.operands) if it.is_complex), None):
            verb = "gives" if value.producer is node else "takes"
            yield Problem(f"{node.site.op} {verb} {value.type}", node.site)
        elif is_transform(node):
            yield Problem(f"{node.site.op} computes with complex numbers inside", node.site)


def _symbols(value: Value) -> frozenset[str]:
    """A number read from a tensor is data: it counts only once it is the size of something."""
    kind = value.type
    sizes = kind.shape if isinstance(kind, TensorType) else ()
    return frozenset(symbol for size in sizes if isinstance(size, Sym) for symbol in size.symbols)


def _dynamic(program: Program) -> Iterator[Problem]:
    """Each place where a dynamic size enters, and not the many values that only carry it on."""
    seen: set[str] = set()
    for value in program.graph.inputs:
        seen |= _symbols(value)
        if _symbols(value):
            yield _of_input(program, value, "has a dynamic shape")
        elif isinstance(value.type, ScalarType) and isinstance(value.type.value, Sym):
            seen |= value.type.value.symbols
            yield _of_input(program, value, "is a dynamic number")
    for node in program.graph.walk():
        if first := next((it for it in node.results if not _symbols(it) <= seen), None):
            seen.update(*map(_symbols, node.results))
            yield Problem(f"{node.site.op} gives a shape that depends on data: {first.type}", node.site)


def _not_core(program: Program) -> Iterator[Problem]:
    from lowering.ir.ops import is_core

    nodes = (node for node in program.graph.walk() if not is_core(node.op))
    return (Problem(f"{node.site.op} is not in Core ATen", node.site) for node in nodes)


_CHECKS: dict[str, tuple[Callable[[Program], Iterator[Problem]], str]] = {
    "real": (_complex, "-p complex removes complex values"),
    "static": (_dynamic, "export with static shapes; -p fold or -p vision removes sizes that follow from fixed inputs"),
    "core-aten": (_not_core, "-p decompose:to=core, as the last pass, lowers each op that has a Core ATen form"),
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
    found = {name: [it for model in program.models for it in unmet(model, name)] for name in names}
    if failed := {name: problems for name, problems in found.items() if problems}:
        faults = " and ".join(f"not {name} ({plural(len(problems), 'place')})" for name, problems in failed.items())
        raise CannotLower(
            f"the output is {faults}",
            problems=[problem for problems in failed.values() for problem in problems],
            hint="; ".join(_CHECKS[name][1] for name in failed),
        )
