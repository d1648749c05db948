"""The parent's side of a back end's child process. Converters and runtimes log freely, hang and abort."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lowering.errors import Site
from lowering.ir import storage
from lowering.ir.program import Program
from lowering.support import plugins
from lowering.targets.backends import handover
from lowering.targets.backends.failures import Crashed, Refused, TimedOut
from lowering.targets.backends.formats import Backend
from lowering.targets.backends.messages import Conversion, Interface, Refusal

DEBUG = "LOWER_MODEL_DEBUG"  # if this variable is set, the child's logs go to the standard error
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # the only switch of earlier versions of OpenVINO's telemetry
    "JAX_PLATFORMS": "cpu",  # LiteRT's converter imports JAX, which would look for cloud accelerators
    "PYTHONHASHSEED": "0",  # converters walk sets
}
# The child finds the modules that the parent does, and none in the current folder besides.
_START = "import sys; sys.path[:] = sys.argv[2:]; from lowering.targets.backends import child; child.serve()"
_LOG_BYTES, _LINE_LENGTH = 4096, 300


class Session:
    """One child, which converts programs and holds one loaded file. `scratch` is a folder that ends with it."""

    def __init__(self, backend: Backend, scratch: Path) -> None:
        self.backend, self.scratch = backend, scratch
        self.deadline: float | None = None
        self._log = scratch / "log"
        self._log_start = 0
        self._spawn()

    def _spawn(self) -> None:
        scratch = self.scratch
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(far_end.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2 if os.environ.get(DEBUG) else log,
                stderr=subprocess.STDOUT,
                pass_fds=[far_end.fileno()],
                cwd=scratch,
                env=os.environ | _ENVIRONMENT | {"TMPDIR": str(scratch)},
                process_group=0,  # so that what it starts ends with it
            )

    def start(self) -> None:
        self._ask(f"{self.backend.name} cannot be imported", ("start", self.backend.name, plugins.imported_modules()))

    def revive(self) -> None:
        """Start another child, if the last one has crashed or hung."""
        if self._process.returncode is not None:
            self._spawn()
            self.start()

    def convert(self, program: Program, destination: Path, *, has_marks: bool = False) -> list[tuple[str, int]]:
        """Write the back end's file, with any companions beside it. It has a method for each of several models.

        Return the tensors that had marks of encodings, each with its mark.
        """
        copies = {model.name: handover.clean(model, self.backend) for model in program.models}
        sources = {name: self.scratch / f"program_{at}.pt2" for at, name in enumerate(copies)}
        for name, copy in copies.items():
            with sources[name].open("wb") as file:
                storage.write(copy, file)
        inputs, outputs = (
            [value.name for value in copies[program.name].user_inputs],
            list(handover.returned_outputs(program)),
        )
        ops = sorted({node.op for copy in copies.values() for node in copy.graph.walk()})
        methods = sources if program.others else {}
        conversion = Conversion(sources[program.name], destination.absolute(), inputs, outputs, methods, ops, has_marks)
        marks = self._ask(f"the converter of {self.backend.name} refuses the program", ("convert", conversion), program)
        for source in sources.values():
            source.unlink()
        return marks or []

    def load(self, path: Path, method: str = "") -> Interface:
        request = "load", path.absolute(), method if self.backend.holds_several else ""
        interface: Interface = self._ask(f"{self.backend.runtime} cannot load the model", request)
        return interface

    def call(self, calls: Sequence[Sequence[Any]]) -> list[Any]:
        """The outputs of the last of these calls, of which the first meets the file's stored state."""
        outputs: list[Any] = self._ask(f"{self.backend.runtime} cannot run the model", ("call", calls))
        return outputs

    def stop(self) -> None:
        self._pipe.close()
        if self._process.returncode is None:  # once it has been waited for, its number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _ask(self, failure: str, request: tuple[Any, ...], program: Program | None = None) -> Any:
        self._log_start = self._log.stat().st_size
        try:
            self._pipe.send_bytes(pickle.dumps(request))
            if not self._pipe.poll(None if self.deadline is None else max(self.deadline - time.monotonic(), 0)):
                self.stop()
                raise TimedOut(failure)
            reply = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError) as error:
            raise Crashed(failure, self._describe_death()) from error
        if isinstance(reply, Refusal):
            line = reply.line if len(reply.line) <= _LINE_LENGTH else f"{reply.line[:_LINE_LENGTH]}..."
            raise Refused(failure, line, _find_site(program, reply) if program else None)
        return reply

    def _describe_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # its pipe closes a moment before it is gone
        self.stop()
        code = self._process.returncode
        cause = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _LOG_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines()
        return f"its process {cause}" + (f", after: {lines[-1].strip()[:_LINE_LENGTH]}" if lines else "")


@contextlib.contextmanager
def started(backend: Backend) -> Iterator[Session]:
    """The child ends with the block, whatever it is doing."""
    backend.check_installed()
    with TemporaryDirectory(prefix="lower-model-", ignore_cleanup_errors=True) as scratch:
        session = Session(backend, Path(scratch))
        try:
            session.start()
            yield session
        finally:
            session.stop()


def _find_site(program: Program, refusal: Refusal) -> Site | None:
    """Converters decompose and rename nodes, but most keep where each came from. The others name the op."""
    same_line = [node for node in program.graph.walk() if node.metadata.get("stack_trace") == refusal.stack_trace]
    nodes = [node for node in same_line if node.module == refusal.module] or same_line
    words = set(re.findall(r"\w+(?:\.|::)\w+", refusal.line))
    nodes = nodes or [node for node in program.graph.walk() if {node.packet, node.packet.replace(".", "::")} & words]
    return next((node.site for node in nodes if node.name == refusal.node), nodes[0].site if nodes else None)
