"""Take archives apart and put them together with `zipfile`, and call the command in this process."""

import contextlib
import io
import json
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from lower_model_cli import main, process
from lowering.passes import registry

RELEASES = Path(__file__).with_name("releases")
SMALL = RELEASES / "torch-2.14.1.pt2"  # of `releases.make.Model`
MODEL = "models/model.json"
SAMPLES = "data/sample_inputs/model.pt"
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"


def unpack(path=SMALL):
    """Members by their names below the root. Those that are JSON are parsed."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in members.items()}


def pack(members, path, root="archive/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(root + name, data if isinstance(data, bytes) else json.dumps(data))
    return path


def graph_of(members):
    return members[MODEL]["graph_module"]["graph"]


def call_spec_of(members):
    return members[MODEL]["graph_module"]["module_call_graph"][0]["signature"]


def replaced(members, old, new):
    """Text replaced throughout the JSON members."""

    def change(data):
        return data if isinstance(data, bytes) else json.loads(json.dumps(data).replace(old, new))

    changed = {name: change(data) for name, data in members.items()}
    assert changed != members, old
    return changed


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(*args, status=None):
    """`lower-model` without the cost of a process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch.object(process, "prepare"):
        result = Result(
            main.execute((["--debug"] if status is None else []) + list(map(str, args))), out.getvalue(), err.getvalue()
        )
    assert result.status != 70 and status in (None, result.status), result
    return result


def every_command(path, other=SMALL):
    """The lines of the four commands that any program can be given to."""
    output = Path(path).with_name("output.pt2")
    return [("run", path, "-o", output), ("inspect", path), ("diff", other, path), ("verify", other, path)]


# One way to call each pass on `SMALL`. Those that write a folder come last.
PASSES = [
    ["complex"],
    ["prune"],
    ["fold:bind=shift"],
    ["vision:grid=1x2x2"],
    ["qdq"],
    ["cast:storage=float8_e4m3fn"],
    ["decompose:to=core"],
    ["shard:mesh=tp2,plan=auto"],
    ["shard:mesh=tp2,plan=auto", "partition"],
    ["offload:blocks=1"],
]
# A pass that needs no option needs no line above.
PASSES[:0] = [[name] for name in registry.names() if name not in {line[-1].partition(":")[0] for line in PASSES}]


def every_pass(path, *options):
    for number, passes in enumerate(PASSES):
        flags = [flag for step in passes for flag in ("-p", step)]
        yield ("run", path, "-o", Path(path).with_name(f"output{number}"), *flags, *options)
