"""The ways to try a program. Each gives its fault, or None, and takes no longer than the seconds that it is given."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from lowering.ir.program import Program
from lowering.targets.backends.failures import Crashed, Refused, TimedOut
from lowering.targets.backends.session import Session
from lowering.targets.legality import Legality
from lowering.targets.target import Target
from lowering.tools.reduction.faults import Fault

Judge = Callable[[Program, float], Fault | None]
PLACE = "{}"
_NOT_STARTED = (126, 127)  # the statuses of a shell that could not start the command
_LOG_BYTES, _LINE_LENGTH = 4096, 300


def by_table(target: Target) -> Judge:
    """For a target that has no back end to ask."""

    def judge(program: Program, seconds: float) -> Fault | None:
        problems = Legality(program, target).problems().values()
        return next((Fault("refused", problem.reason, site=problem.site) for problem in problems), None)

    return judge


def by_backend(session: Session, *, runs: bool = True) -> Judge:
    """Convert and load the program. With `runs`, compare the runtime's results with the program's own."""

    def attempt(program: Program, path: Path) -> Fault | None:
        from lowering.tools.verification.compare import verify_converted

        session.convert(program, path)
        interface = session.load(path)
        if not (runs and session.backend.can_run):
            return None
        try:
            result = verify_converted(program, program, session, interface, None, None, None)
        except (Refused, Crashed, TimedOut):
            raise
        except CannotLower:  # nothing can be told, as of random numbers
            return None
        return None if result else Fault("wrong", str(result.failures[0]), f"in {session.backend.runtime}")

    def judge(program: Program, seconds: float) -> Fault | None:
        session.revive()
        session.deadline = time.monotonic() + seconds
        try:
            with tempfile.TemporaryDirectory(dir=session.scratch) as folder:
                return attempt(program, Path(folder, f"model{session.backend.suffix}"))
        except Refused as error:
            return Fault("refused", error.line, error.stage, error.problems[0].site if error.problems else None)
        except Crashed as error:
            return Fault("crashed", error.line, error.stage)
        except TimedOut as error:
            return Fault("hung", f"it had not ended after {seconds:.3g} s", error.stage)
        finally:
            session.deadline = None

    return judge


def by_command(command: str, scratch: Path) -> Judge:
    """A shell runs the command, with the path of the program for each `{}`. Any status but 0 is the failure."""
    if PLACE not in command:
        raise BadInput(f"--test has no {PLACE} for the path of the program", hint=f"write --test 'COMMAND {PLACE}'")
    path, log_path = scratch / "candidate.pt2", scratch / "log"
    line = command.replace(PLACE, shlex.quote(str(path)))
    has_started = False

    def judge(program: Program, seconds: float) -> Fault | None:
        nonlocal has_started
        with path.open("wb") as file:
            storage.write(program, file)
        status = _run(line, log_path, seconds)
        if status is None:
            return Fault("hung", f"the command had not ended after {seconds:.3g} s")
        said = _read_last_line(log_path)
        if status in _NOT_STARTED and not has_started:
            raise BadInput(f"the command of --test cannot be started: {said or f'status {status}'}")
        has_started = True
        ending = (
            f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )
        return Fault("failed", f"the command {ending}" + (f", after: {said}" if said else "")) if status else None

    return judge


def _run(line: str, log_path: Path, seconds: float) -> int | None:
    """The command leads a process group, so that what it starts ends with it, and Ctrl-C is no failure of its own."""
    with log_path.open("wb") as log:
        process = subprocess.Popen(line, shell=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _read_last_line(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(path.stat().st_size - _LOG_BYTES, 0))
        return log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()[:_LINE_LENGTH]
