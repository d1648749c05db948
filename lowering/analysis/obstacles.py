"""What a back end may refuse in a program. `inspect` sums these facts up, and `run --require` lists their places."""

from __future__ import annotations

from collections.abc import Iterator

from lowering.errors import Problem
from lowering.ir import dataless, targets
from lowering.ir.expressions import Sym, depends_on_data
from lowering.ir.graph import Node, Operator, Value, op_of
from lowering.ir.listing import op_text
from lowering.ir.ops import effects, is_core
from lowering.ir.program import Program
from lowering.ir.types import ScalarType
from lowering.support.sections import plural

_NOT_CUSTOM = ("higher_order.", "lowering.shard_tensor.", targets.COLLECTIVES, *targets.VMAP)


def _blame_input(program: Program, value: Value, fault: str) -> Problem:
    target = program.inputs[value].target
    return Problem(f"the {f'weight {target}' if target else f'input {value.name}'} {fault}: {value.type}")


def computes_in_complex(node: Node) -> bool:
    return any(value.is_complex for value in (*node.results, *node.operands)) or effects.is_transform(node)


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


def _find_size_sources(program: Program) -> dict[str, tuple[Node, Value]]:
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
    for symbol, (node, value) in _find_size_sources(program).items():
        if symbol not in given and node not in blamed:
            blamed.add(node)
            yield Problem(f"{node.site.op} gives a shape that depends on data: {value.type}", node.site)


def find_non_core_ops(program: Program) -> Iterator[Problem]:
    nodes = (node for node in program.graph.walk() if not is_core(node.op))
    return (Problem(f"{node.site.op} is not in Core ATen", node.site) for node in nodes)


def _locate(node: Node) -> str:
    site = node.site
    return ", ".join(filter(None, [f"in {site.module}" if site.module else f"node {site.node}", site.line]))


def describe_custom_ops(program: Program) -> Iterator[str]:
    calls: dict[str, list[Node]] = {}
    for node in program.graph.walk():
        called = [node.target]
        if node.op.startswith("higher_order."):
            called = [argument.value.target for argument in node.arguments if type(argument.value) is Operator]
        for op in map(op_of, called):
            if not op.startswith((*effects.KNOWN, *_NOT_CUSTOM)):
                calls.setdefault(op, []).append(node)
    for op, nodes in calls.items():
        yield f"{plural(len(nodes), 'call')} of the custom op {op.removesuffix('.default')} ({_locate(nodes[0])})"


def describe_vmaps(program: Program) -> Iterator[str]:
    if opened := [node for node in program.graph.walk() if node.op == targets.OPENS_VMAP]:
        yield f"{plural(len(opened), 'call')} of torch.vmap ({_locate(opened[0])})"


def describe_unreadable(program: Program) -> Iterator[str]:
    weights = program.weights.values()
    if count := sum(weight.is_pickled for weight in weights):
        yield f"{plural(count, 'pickled weight')}: tensor subclasses or objects"
    fakes = sum(map(dataless.is_fake, weights))
    if count := sum(weight.lacks_data for weight in weights) - fakes:
        yield f"{plural(count, 'weight')} on the meta device, with no data"
    if fakes:
        yield f"{plural(fakes, 'fake weight')}, with no data: torch.export.load fills them with zeros, or fails"


def describe_data_sizes(program: Program) -> Iterator[str]:
    if nodes := [node for symbol, (node, _) in _find_size_sources(program).items() if depends_on_data(symbol)]:
        first = f"{op_text(nodes[0].target)} ({_locate(nodes[0])})"
        yield f"{plural(len(nodes), 'data-dependent size')}, the first from {first}"
