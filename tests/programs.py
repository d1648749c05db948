"""Make small programs, lower them, look into them, and call the command."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

from lowering.driver import job
from lowering.ir import storage
from lowering.passes import registry
from lowering.targets import reading
from lowering.targets.backends import formats
from tests import forked


class Function(torch.nn.Module):
    """A function as a module. With keyword tensors, they are buffers and the function takes the module first."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.function(self, *args) if self._buffers else self.function(*args)


def export(model, args, path, *, dynamic=None, kwargs=None, decompose=False):
    """Export a module or function to `path`. `dynamic` has an entry, such as {0: Dim.DYNAMIC}, for each arg."""
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    if dynamic and isinstance(module, Function):
        dynamic = (tuple(dynamic),)
    program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return Path(path)


def lower(source, destination, *passes, **options):
    """Do what `lower-model run` does, in this process, and return the report."""
    return job.run(job.Job(Path(source), Path(destination), passes=tuple(map(registry.parse, passes)), **options))


def convert(source, destination, *passes, **options):
    """Like `lower`, to the file of a back end."""
    backend = formats.of_suffix(Path(destination).suffix)
    return lower(source, destination, *passes, format=backend, target=reading.find(backend.name), **options)


def document(path):
    """The program's JSON, read without this project's code."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(next(name for name in archive.namelist() if name.endswith("models/model.json"))))


def ops_of(path):
    return [node.op for node in storage.load(path).graph.walk()]


def command(*args, status=0, **options):
    """Run `lower-model` as a process, and assert its exit status. With options of `subprocess`, it starts afresh."""
    if options:
        line = [sys.executable, "-m", "lower_model_cli", *map(str, args)]
        result = subprocess.run(line, capture_output=True, text=True, **options)
    else:
        result = forked.run(["lower-model", *args], env=dict(os.environ))
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def command_json(*args, **options):
    return json.loads(command(*args, "--json", **options).stdout)
