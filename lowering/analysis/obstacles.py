"""What a back end may refuse in a program. `inspect` sums these facts up, and `run --require` lists their places."""

from __future__ import annotations

from collections.abc import Iterator

from lowering.analysis.memory import Memory
from lowering.errors import Problem
from lowering.ir import dataless, targets
from lowering.ir.annotation_keys import LENT_STATE
from lowering.ir.expressions import Sym, depends_on_data
from lowering.ir.graph import Node, Operator, Value, op_of
from lowering.ir.listing import op_text
from lowering.ir.ops import effects, is_core
from lowering.ir.program import Program
from lowering.ir.types import ScalarType, Type
from lowering.support.sections import plural

EVAL = "call model.eval() before export"

_NOT_CUSTOM = ("higher_order.", "lowering.shard_tensor.", targets.COLLECTIVES, *targets.VMAP)
_WORDS_OF_TRAINING = ("dropout", "batch_norm", "attention", "rrelu", "lstm", "gru", "rnn_")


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


def _symbols_of_input(value: Value) -> list[str]:
    if isinstance(value.type, ScalarType) and isinstance(value.type.value, Sym):
        return list(value.type.value.symbols)
    return _symbols_in_shape(value)


def find_dynamic_inputs(program: Program) -> Iterator[Problem]:
    for value in filter(_symbols_of_input, program.graph.inputs):
        yield _blame_input(program, value, "has a dynamic shape" if value.is_tensor else "is a dynamic number")


def find_dynamic_sizes(program: Program) -> Iterator[Problem]:
    """Each place where a dynamic size enters, and not the many values that only carry it on."""
    yield from find_dynamic_inputs(program)
    given = {symbol for value in program.graph.inputs for symbol in _symbols_of_input(value)}
    blamed: set[Node] = set()
    for symbol, (node, value) in _find_size_sources(program).items():
        if symbol not in given and node not in blamed:
            blamed.add(node)
            yield Problem(f"{node.site.op} gives a shape that depends on data: {value.type}", node.site)


def find_non_core_ops(program: Program) -> Iterator[Problem]:
    nodes = (node for node in program.graph.walk() if not is_core(node.op))
    return (Problem(f"{node.site.op} is not in Core ATen", node.site) for node in nodes)


def find_written(program: Program) -> dict[str, Type]:
    """The buffers and inputs that a call changes, in place or through an output."""
    names = {value: spec.target or value.name for value, spec in program.inputs.items()}
    targets = {spec.target for spec in program.outputs if spec.kind.endswith("_mutation")}
    one_of_each = {node.op: node for node in program.graph.walk()}.values()
    if any(effects.written_by(node) or "norm" in node.op for node in one_of_each):  # a norm writes only in training
        memory = Memory.declared(program)
        targets.update(name for value, name in names.items() if value.is_tensor and memory.is_written(value))
    return {name: value.type for value, name in names.items() if name in targets}


def find_written_weights(program: Program) -> list[str]:
    return [name for name in find_written(program) if name in program.weights]


def find_lent_state(program: Program) -> list[str]:
    """The weights of a stage that a later stage writes."""
    match program.annotations.get(LENT_STATE):
        case {"weights": list(names)}:
            return [name for name in map(str, names) if name in program.weights]
    return []


def _is_training(node: Node) -> bool:
    if "batch_norm" in node.op:  # one that has no statistics says `training` in eval mode too
        return node.arg("training", False) is True and node.arg("running_mean", None) is not None
    return effects.is_known(node) and effects.is_random(node)


def find_training_nodes(program: Program) -> list[Node]:
    """The dropouts that drop, and the batch norms that learn. A joint graph is meant to have them."""
    if any(spec.is_gradient for spec in program.outputs):
        return []
    nodes = list(program.graph.walk())
    suspects = {op for op in {node.op for node in nodes} if any(word in op for word in _WORDS_OF_TRAINING)}
    return [node for node in nodes if node.op in suspects and _is_training(node)]


def _locate(node: Node) -> str:
    site = node.site
    return ", ".join(filter(None, [f"in {site.module}" if site.module else f"node {site.node}", site.line]))


def describe_custom_ops(program: Program) -> dict[str, str]:
    """A sentence for each."""
    calls: dict[str, list[Node]] = {}
    for node in program.graph.walk():
        called = [node.target]
        if node.op.startswith("higher_order."):
            called = [argument.value.target for argument in node.arguments if type(argument.value) is Operator]
        for op in map(op_of, called):
            if not op.startswith((*effects.KNOWN, *_NOT_CUSTOM)):
                calls.setdefault(op, []).append(node)
    return {
        op: f"{plural(len(nodes), 'call')} of the custom op {op.removesuffix('.default')} ({_locate(nodes[0])})"
        for op, nodes in calls.items()
    }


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


def describe_training(program: Program) -> Iterator[str]:
    if nodes := find_training_nodes(program):
        yield f"{plural(len(nodes), 'node')} in training mode, the first {nodes[0].site.op} ({_locate(nodes[0])})"
