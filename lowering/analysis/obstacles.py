"""What a back end may refuse in a program. `inspect` sums these facts up, and `run --require` lists their places."""

from __future__ import annotations

from collections.abc import Iterator

from lowering.errors import Problem
from lowering.ir.expressions import Sym
from lowering.ir.graph import Node, Value
from lowering.ir.ops import is_core
from lowering.ir.ops.effects import is_transform
from lowering.ir.program import Program
from lowering.ir.types import ScalarType


def _blame_input(program: Program, value: Value, fault: str) -> Problem:
    target = program.inputs[value].target
    return Problem(f"the {f'weight {target}' if target else f'input {value.name}'} {fault}: {value.type}")


def computes_in_complex(node: Node) -> bool:
    return any(value.is_complex for value in (*node.results, *node.operands)) or is_transform(node)


def find_complex(program: Program) -> Iterator[Problem]:
    yield from (_blame_input(program, value, "is complex") for value in program.graph.inputs if value.is_complex)
    for node in filter(computes_in_complex, program.graph.walk()):
        if value := next((value for value in (*node.results, *node.operands) if value.is_complex), None):
            verb = "gives" if value.producer is node else "takes"
            yield Problem(f"{node.site.op} {verb} {value.type}", node.site)
        else:
            yield Problem(f"{node.site.op} computes with complex numbers inside", node.site)


def _symbols_in_shape(value: Value) -> list[str]:
    sizes = value.tensor.shape if value.is_tensor else ()
    return [symbol for size in sizes if isinstance(size, Sym) for symbol in size.symbols]


def find_size_sources(program: Program) -> dict[str, tuple[Node, Value]]:
    """Each symbol, in graph order, with the first node and result whose shape holds it.

    A number read from a tensor is data: it counts only once it is the size of something.
    """
    sources: dict[str, tuple[Node, Value]] = {}
    for node in program.graph.walk():
        for value in node.results:
            for symbol in _symbols_in_shape(value):
                sources.setdefault(symbol, (node, value))
    return sources


def find_dynamic_sizes(program: Program) -> Iterator[Problem]:
    """Each place where a dynamic size enters, and not the many values that only carry it on."""
    given: set[str] = set()
    for value in program.graph.inputs:
        if symbols := _symbols_in_shape(value):
            given.update(symbols)
            yield _blame_input(program, value, "has a dynamic shape")
        elif isinstance(value.type, ScalarType) and isinstance(value.type.value, Sym):
            given |= value.type.value.symbols
            yield _blame_input(program, value, "is a dynamic number")
    blamed: set[Node] = set()
    for symbol, (node, value) in find_size_sources(program).items():
        if symbol not in given and node not in blamed:
            blamed.add(node)
            yield Problem(f"{node.site.op} gives a shape that depends on data: {value.type}", node.site)


def find_non_core_ops(program: Program) -> Iterator[Problem]:
    nodes = (node for node in program.graph.walk() if not is_core(node.op))
    return (Problem(f"{node.site.op} is not in Core ATen", node.site) for node in nodes)
