"""What stands between a program and a back end, and the command that clears it away."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable

from lowering.analysis.obstacles import (
    EVAL,
    describe_custom_ops,
    describe_data_sizes,
    describe_training,
    describe_unreadable,
    describe_vmaps,
)
from lowering.ir import targets
from lowering.ir.program import Program
from lowering.passes import registry
from lowering.passes.base import Obstacle, Pass, Trait
from lowering.targets import forecast


def find(program: Program) -> list[Obstacle]:
    """In the order of their passes. Those that no pass removes come last, with an empty `fix`."""
    found = [obstacle for name in registry.names() for obstacle in registry.find(name).obstacles(program)]
    fixable = _order_fixable(found)
    left = [obstacle.what for obstacle in found if not obstacle.fix]
    claimed = {obstacle.what for obstacle in fixable}
    left += (what for what in describe_custom_ops(program).values() if what not in claimed)
    left += [*describe_vmaps(program), *describe_unreadable(program)]
    left += (f"{what}: {EVAL}" for what in describe_training(program))
    if not any(Trait.FOLDS in _pass_of(obstacle).traits for obstacle in fixable):
        left += describe_data_sizes(program)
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
    return spell_run(path, models, [word for fix in fixes.values() for word in ("-p", fix)]) if fixes else ""


def spell_run(path: str, models: list[Program], flags: list[str], *, can_verify: bool = True) -> str:
    source = os.path.join(os.curdir, path) if path.startswith("-") else path
    output = f"{os.path.basename(path).removesuffix('.pt2').lstrip('-')}.lowered.pt2"
    words = ["lower-model", "run", source, "-o", output, *flags]
    unknown = (op for model in models for op in describe_custom_ops(model) if op not in forecast.read_table())
    can_run = not any(unknown) and not any(what for model in models for what in describe_unreadable(model))
    is_rank = any(node.op.startswith(targets.COLLECTIVES) for model in models for node in model.graph.walk())
    return " ".join(map(_quote, [*words, "--verify"] if can_verify and can_run and not is_rank else words))


def _quote(word: str) -> str:
    """For a POSIX shell. A word with a control character is spelt with escapes, so that it can be shown."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
