"""What stands between a program and a back end, and the command that clears it away."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

from lowering.ir import dataless, targets
from lowering.ir.expressions import depends_on_data
from lowering.ir.graph import Node, Operator, op_of
from lowering.ir.listing import op_text
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.types import TensorType
from lowering.passes import registry
from lowering.passes.base import Obstacle
from lowering.support.sections import plural

# Folding first leaves less to lower. Records and placements describe the graph as it ends up, so they come late.
_ORDER = ("vision", "fold", "decompose", "complex", "cast", "qdq", "shard", "prune")
_FIX_SIZES = ("vision", "fold")
_NOT_CUSTOM = ("higher_order.", "lowering.shard_tensor.", targets.COLLECTIVES, *targets.VMAP)


def find(program: Program) -> list[Obstacle]:
    """In the order of their passes. Those that no pass removes come last, with an empty `fix`."""
    fixable = _ordered(it for name in registry.names() for it in registry.find(name).obstacles(program))
    left = [*_custom_ops(program), *_vmaps(program), *_unreadable_weights(program)]
    if not any(_pass_of(it) in _FIX_SIZES for it in fixable):
        left += _sizes_from_data(program)
    return [*fixable, *(Obstacle(what, "") for what in left)]


def _pass_of(obstacle: Obstacle) -> str:
    return obstacle.fix.partition(":")[0]


def _ordered(obstacles: Iterable[Obstacle]) -> list[Obstacle]:
    return sorted(obstacles, key=lambda it: _ORDER.index(_pass_of(it)) if _pass_of(it) in _ORDER else len(_ORDER))


def command(path: str, models: list[Program], obstacles: Iterable[Obstacle]) -> list[str]:
    """The words of the `run` command; none if no pass would help."""
    fixes: dict[str, str] = {}
    for obstacle in _ordered(it for it in obstacles if it.fix):
        name = _pass_of(obstacle)
        if fixes.get(name, name) == name:  # the options that one model needs hold for the archive
            fixes[name] = obstacle.fix
    if not fixes:
        return []
    source = os.path.join(os.curdir, path) if path.startswith("-") else path
    output = f"{os.path.basename(path).removesuffix('.pt2').lstrip('-')}.lowered.pt2"
    words = ["lower-model", "run", source, "-o", output, *(word for fix in fixes.values() for word in ("-p", fix))]
    can_run = not any(what for model in models for what in (*_custom_ops(model), *_unreadable_weights(model)))
    is_rank = any(node.op.startswith(targets.COLLECTIVES) for model in models for node in model.graph.walk())
    return [*words, "--verify"] if can_run and not is_rank else words


def quoted(words: list[str]) -> str:
    """For a POSIX shell. A word with a control character is spelt with escapes, so that it can be shown."""

    def spelt(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return (
            "$'"
            + "".join(chr(it) if chr(it).isalnum() and it < 128 else f"\\x{it:02x}" for it in os.fsencode(word))
            + "'"
        )

    return " ".join(map(spelt, words))


def _where(node: Node) -> str:
    site = node.site
    return ", ".join(filter(None, [f"in {site.module}" if site.module else f"node {site.node}", site.line]))


def _custom_ops(program: Program) -> Iterator[str]:
    counts: Counter[str] = Counter()
    first: dict[str, Node] = {}
    for node in program.graph.walk():
        called = [node.target]
        if node.op.startswith("higher_order."):
            called = [it.value.target for it in node.arguments if type(it.value) is Operator]
        for op in map(op_of, called):
            if not op.startswith((*effects.KNOWN, *_NOT_CUSTOM)):
                counts[op] += 1
                first.setdefault(op, node)
    for op, count in counts.items():
        yield f"{plural(count, 'call')} of the custom op {op.removesuffix('.default')} ({_where(first[op])})"


def _vmaps(program: Program) -> Iterator[str]:
    if opened := [node for node in program.graph.walk() if node.op == targets.OPENS_VMAP]:
        yield f"{plural(len(opened), 'call')} of torch.vmap ({_where(opened[0])})"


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
    """A number read from a tensor is data. It counts only once it is the size of something."""
    first: dict[str, Node] = {}
    for node in program.graph.walk():
        for value in node.results:
            for size in value.type.shape if isinstance(value.type, TensorType) else ():
                for symbol in () if isinstance(size, int) else filter(depends_on_data, size.symbols):
                    first.setdefault(symbol, node)
    if first:
        node = next(iter(first.values()))
        yield f"{plural(len(first), 'data-dependent size')}, the first from {op_text(node.target)} ({_where(node)})"
