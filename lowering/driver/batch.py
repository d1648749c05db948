"""Run many jobs in worker processes. A worker imports torch once, and one that crashes costs only its file."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from lowering.driver.job import Job, attempt
from lowering.driver.outcomes import Outcome
from lowering.support.failures import BUG, Failure
from lowering.support.interrupts import Interrupted, raise_on_signals

# A fork keeps what is imported. On macOS it is unsafe once a plug-in has loaded a system framework, as torch does.
_FORKS = sys.platform != "darwin"
_SECONDS_TO_CLEAN_UP = 5
_SECONDS_BETWEEN_LOOKS = 1


class _Worker:
    """It has all the jobs, and is told only which to do."""

    def __init__(self, jobs: Sequence[Job], prepare: Callable[[], None], others: Iterable[_Worker]) -> None:
        self.pipe, far_end = multiprocessing.Pipe()
        self.process: BaseProcess
        if _FORKS:
            inherited = [self.pipe, *(other.pipe for other in others)]
            self.process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(lambda: jobs, far_end, inherited)
            )
        else:
            restore = partial(_restore_jobs, prepare, pickle.dumps(jobs))
            self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(restore, far_end, []))
        self.process.start()
        far_end.close()
        self.position: int | None = None  # of the job in hand

    def give(self, position: int) -> None:
        self.position = position
        with contextlib.suppress(OSError):  # a death shows in `receive`
            self.pipe.send(position)

    def receive(self) -> str | Outcome | Failure | None:
        """The stage that it has reached, its job's outcome, the way it died, or nothing yet."""
        is_alive = self.process.is_alive()  # asked first, so that its last words are not missed
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()  # type: ignore[no-any-return]
            if is_alive:
                return None
        self.stop()
        code = self.process.exitcode or 0
        cause = f"was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        hint = "it may have run out of memory: try a smaller -j" if code == -signal.SIGKILL else ""
        return Failure(BUG, f"the worker {cause}", hint=hint)

    def stop(self) -> None:
        self.pipe.close()
        self.process.join(_SECONDS_TO_CLEAN_UP)
        self.process.kill()
        self.process.join()


def _restore_jobs(prepare: Callable[[], None], pickled: bytes) -> Sequence[Job]:
    """The bytes are the parent's own. They name the passes of plug-ins, so those are imported first."""
    prepare()
    jobs: Sequence[Job] = pickle.loads(pickled)
    return jobs


def _serve(get_jobs: Callable[[], Sequence[Job]], pipe: Connection, inherited: list[Connection]) -> None:
    # With no other copy of the parent's ends, the worker sees it when the parent is gone.
    for end in inherited:
        end.close()
    with contextlib.suppress(Interrupted, EOFError, OSError):
        raise_on_signals()
        # Ctrl-C reaches the whole group. The parent passes it on, and a second signal would cut the clean-up short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        get_jobs = cache(get_jobs)
        while True:
            position = pipe.recv()
            try:
                job = get_jobs()[position]
            except Exception as error:
                pipe.send(Failure.of(error))
                return
            pipe.send(attempt(job, pipe.send))
            _release_memory()


def _release_memory() -> None:
    """A graph is all cycles, and keeps its file open until it is collected."""
    gc.collect()
    if "torch" in sys.modules and not gc.get_freeze_count():
        gc.freeze()  # torch's own objects stay, and to look through them again would cost more than a small job


def run(
    jobs: Sequence[Job],
    workers: int,
    *,
    keep_going: bool,
    prepare: Callable[[], None],
    on_stage: Callable[[Job, str], None] = lambda job, stage: None,
    on_done: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """The outcomes, in the jobs' order. Without `keep_going`, no job starts after one has failed.

    `prepare` is pickled, and makes a worker that was not forked like this process: it imports the plug-ins.
    """
    outcomes = [job.outcome() for job in jobs]
    waiting = deque(range(len(jobs)))
    pool: list[_Worker] = []
    try:
        while True:
            while waiting and (worker := _free_worker(pool, workers, jobs, prepare)):
                worker.give(waiting.popleft())
            if not (busy := {worker: worker.position for worker in pool if worker.position is not None}):
                return outcomes
            # A dead worker's own children may hold its pipe open, so the wait is not for ever.
            wait([worker.pipe for worker in busy], _SECONDS_BETWEEN_LOOKS)
            for worker, position in busy.items():
                message = worker.receive()
                if isinstance(message, Failure):
                    worker.stop()
                    pool.remove(worker)
                    message = jobs[position].outcome(failure=message)
                if isinstance(message, Outcome):
                    outcomes[position], worker.position = message, None
                    on_done(message)
                    if message.failure and not keep_going:
                        waiting.clear()
                elif message:
                    on_stage(jobs[position], message)
    finally:
        for worker in pool:
            worker.pipe.close()
            if worker.position is not None:
                worker.process.terminate()
        for worker in pool:
            worker.stop()


def _free_worker(pool: list[_Worker], limit: int, jobs: Sequence[Job], prepare: Callable[[], None]) -> _Worker | None:
    idle = next((worker for worker in pool if worker.position is None), None)
    if idle is None and len(pool) < limit:
        pool.append(idle := _Worker(jobs, prepare, pool))
    return idle
