"""What stands between a program and a back end, and the command that clears it away."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator

from lowering.analysis.obstacles import find_size_sources
from lowering.ir import dataless, targets
from lowering.ir.expressions import depends_on_data
from lowering.ir.graph import Node, Operator, op_of
from lowering.ir.listing import op_text
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.passes import registry
from lowering.passes.base import Obstacle, Pass, Trait
from lowering.support.sections import plural

_NOT_CUSTOM = ("higher_order.", "lowering.shard_tensor.", targets.COLLECTIVES, *targets.VMAP)


def find(program: Program) -> list[Obstacle]:
    """In the order of their passes. Those that no pass removes come last, with an empty `fix`."""
    found = [obstacle for name in registry.names() for obstacle in registry.find(name).obstacles(program)]
    fixable = _order_fixable(found)
    left = [obstacle.what for obstacle in found if not obstacle.fix]
    left += [*_custom_ops(program), *_vmaps(program), *_unreadable_weights(program)]
    if not any(Trait.FOLDS in _pass_of(obstacle).traits for obstacle in fixable):
        left += _sizes_from_data(program)
    return [*fixable, *(Obstacle(what, "") for what in left)]


def _pass_of(obstacle: Obstacle) -> type[Pass]:
    return registry.find(obstacle.fix.partition(":")[0])


def _order_fixable(obstacles: Iterable[Obstacle]) -> list[Obstacle]:
    return sorted((obstacle for obstacle in obstacles if obstacle.fix), key=lambda obstacle: _pass_of(obstacle).phase)


def command(path: str, models: list[Program], obstacles: Iterable[Obstacle]) -> str:
    """The `run` command, for a shell; empty if no pass would help."""
    fixes: dict[str, str] = {}
    for obstacle in _order_fixable(obstacles):
        name = _pass_of(obstacle).name
        if fixes.get(name, name) == name:  # the options that one model needs hold for the archive
            fixes[name] = obstacle.fix
    if not fixes:
        return ""
    source = os.path.join(os.curdir, path) if path.startswith("-") else path
    output = f"{os.path.basename(path).removesuffix('.pt2').lstrip('-')}.lowered.pt2"
    words = ["lower-model", "run", source, "-o", output, *(word for fix in fixes.values() for word in ("-p", fix))]
    can_run = not any(what for model in models for what in (*_custom_ops(model), *_unreadable_weights(model)))
    is_rank = any(node.op.startswith(targets.COLLECTIVES) for model in models for node in model.graph.walk())
    return " ".join(map(_quote, [*words, "--verify"] if can_run and not is_rank else words))


def _quote(word: str) -> str:
    """For a POSIX shell. A word with a control character is spelt with escapes, so that it can be shown."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def _locate(node: Node) -> str:
    site = node.site
    return ", ".join(filter(None, [f"in {site.module}" if site.module else f"node {site.node}", site.line]))


def _custom_ops(program: Program) -> Iterator[str]:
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


def _vmaps(program: Program) -> Iterator[str]:
    if opened := [node for node in program.graph.walk() if node.op == targets.OPENS_VMAP]:
        yield f"{plural(len(opened), 'call')} of torch.vmap ({_locate(opened[0])})"


def _unreadable_weights(program: Program) -> Iterator[str]:
    weights = program.weights.values()
    if count := sum(weight.is_pickled for weight in weights):
        yield f"{plural(count, 'pickled weight')}: tensor subclasses or objects"
    fakes = sum(map(dataless.is_fake, weights))
    if count := sum(weight.lacks_data for weight in weights) - fakes:
        yield f"{plural(count, 'weight')} on the meta device, with no data"
    if fakes:
        yield f"{plural(fakes, 'fake weight')}, with no data: torch.export.load fills them with zeros, or fails"


def _sizes_from_data(program: Program) -> Iterator[str]:
    if nodes := [node for symbol, (node, _) in find_size_sources(program).items() if depends_on_data(symbol)]:
        first = f"{op_text(nodes[0].target)} ({_locate(nodes[0])})"
        yield f"{plural(len(nodes), 'data-dependent size')}, the first from {first}"
