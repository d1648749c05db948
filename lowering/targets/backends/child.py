"""A back end's child process. It answers the requests of one `Session`, in order."""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from lowering.bridge import operators
from lowering.support import plugins
from lowering.targets.backends.causes import explain
from lowering.targets.backends.messages import Conversion, Interface


class Server:
    """A back end's module has `convert(program, conversion)`, and a class `Model(path)` with `interface` and `call`."""

    def start(self, name: str, imports: list[str]) -> None:
        plugins.import_modules(imports)
        self._backend = importlib.import_module(f"{__package__}.{name}")

    def convert(self, conversion: Conversion) -> Any:
        for op in conversion.ops:
            operators.find_overload(op)
        return self._backend.convert(torch.export.load(conversion.source), conversion)

    def load(self, path: Path, method: str) -> Interface:
        self._model = self._backend.Model(path, method) if method else self._backend.Model(path)
        interface: Interface = self._model.interface
        return interface

    def call(self, calls: list[list[Any]]) -> list[Any]:
        outputs: list[Any] = self._model.call(calls)
        return outputs


def serve() -> None:
    pipe, server = Connection(int(sys.argv[1])), Server()
    os.set_inheritable(pipe.fileno(), False)
    del sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    while True:
        try:
            method, *arguments = pickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            reply = pickle.dumps(getattr(server, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            reply = pickle.dumps(explain(error))
        sys.stdout.flush()
        pipe.send_bytes(reply)


def _end_with_parent(parent: int) -> None:
    """A parent that is killed outright cannot end its child, which leads a process group of its own."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)
