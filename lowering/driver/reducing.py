"""What `lower-model reduce` does: set up the judge, shrink, and write the best, even when it is interrupted."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

from lowering.archive.staging import write_text
from lowering.driver import planning
from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from lowering.support.interrupts import Interrupted
from lowering.targets.backends import session
from lowering.targets.backends.formats import BACKENDS, Backend
from lowering.targets.target import Target
from lowering.tools.reduction import judges, script
from lowering.tools.reduction.results import Reduction

if TYPE_CHECKING:
    from lowering.tools.reduction.reducer import Reducer


class Task(NamedTuple):
    source: Path
    destination: Path
    target: Target | None
    command: str | None
    script: Path | None = None
    random_weights: bool = False
    try_seconds: float = 300
    seconds: float = 3600

    @property
    def backend(self) -> Backend | None:
        return BACKENDS.get(self.target.backend) if self.target else None


def _check(task: Task) -> None:
    if (task.target is None) == (task.command is None):
        raise BadInput("reduce takes either --target NAME or --test 'COMMAND {}'")
    if task.script and not task.backend:
        raise BadInput("--script shows how a back end fails, so it needs a --target that has one")
    for flag, seconds in (("--timeout", task.try_seconds), ("--time-limit", task.seconds)):
        if not 0 < seconds < math.inf:
            raise BadInput(f"{flag} takes a number of seconds above 0, not {seconds:g}")
    reads = [task.source, *(task.target.files if task.target else ())]
    planning.check_output(task.destination, reads)
    if task.script:
        planning.check_output(task.script, [*reads, task.destination])


@contextlib.contextmanager
def _open_judge(task: Task) -> Iterator[judges.Judge]:
    if task.backend:
        with session.started(task.backend) as started:
            yield judges.by_backend(started)
    elif task.target:
        yield judges.by_table(task.target)
    else:
        with TemporaryDirectory(prefix="lower-model-") as scratch:
            yield judges.by_command(task.command or "", Path(scratch))


def run(task: Task, announce: Callable[[str], None]) -> tuple[Reduction, Interrupted | None]:
    """An interruption that is returned is for the caller to raise, once it has told of the result."""
    _check(task)
    start, program = time.perf_counter(), storage.load(task.source)
    stopped, interruption, is_random = "", None, False
    with _open_judge(task) as judge:
        from lowering.tools.reduction.reducer import Exhausted, Limits, Reducer

        reducer = Reducer(judge, Limits(task.try_seconds, task.seconds), announce)
        try:
            if (failing := next(filter(reducer.start, program.models), None)) is None:
                test = f"on {task.target.name}" if task.target else "under the command, which exits with status 0"
                raise BadInput(f"{task.source} does not fail {test}, so there is nothing to reduce")
            reducer.notes += [f"the model that fails is {failing.name}"] if program.others else []
            reducer.shrink()
            reducer.fix_sizes()
            is_random = task.random_weights and _hide_weights(reducer)
        except Exhausted:
            stopped = f"the time limit of {task.seconds:g} s is spent"
            if reducer.best is None:
                raise CannotLower("the first try did not end in the time given", hint="raise --time-limit") from None
        except Interrupted as error:
            stopped, interruption = "it was interrupted", error
            if reducer.best is None:
                raise
    assert reducer.best is not None
    storage.save(reducer.best, task.destination)
    if task.script and task.backend:
        file = os.path.relpath(os.path.realpath(task.destination), os.path.dirname(os.path.abspath(task.script)))
        write_text(task.script, script.write(reducer.best, file, task.backend, reducer.fault))
    if not stopped and not reducer.culprits:
        reducer.notes.append("no part of it fails in the same way, so the cause may lie in its signature or samples")
    why = "the search stopped early" if stopped else "the failure goes away with random ones"
    warnings = (
        [f"{task.destination} holds the model's own weights: {why}"] if task.random_weights and not is_random else []
    )
    return Reduction(
        str(task.source),
        str(task.destination),
        str(task.script) if task.script else None,
        reducer.fault,
        sum(model.graph.node_count for model in program.models),
        reducer.best.graph.node_count,
        [node.site for node in reducer.culprits],
        reducer.tries,
        time.perf_counter() - start,
        stopped,
        is_random,
        reducer.notes,
        warnings,
    ), interruption


def _hide_weights(reducer: Reducer) -> bool:
    from lowering.tools.reduction.hiding import randomize

    assert reducer.best is not None
    return reducer.offer(randomize(reducer.best))
