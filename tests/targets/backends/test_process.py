"""The child process, with a stand-in for OpenVINO that misbehaves, and the files that appear together."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lowering.archive.staging import staged_files
from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from lowering.targets.backends import formats, handover
from tests.programs import command, export

pytestmark = pytest.mark.usefixtures("empty_folder")
STAND_IN = """
import os, sys, time

def PartialShape(shape):
    print("chatter")
    print("switches", os.environ["OPENVINO_TELEMETRY_OPTOUT"], os.environ["ORT_DISABLE_TELEMETRY"], flush=True)
    if marker := os.environ.get("HANG"):
        with open(marker + ".new", "w") as file:
            file.write(str(os.getpid()))
        os.rename(marker + ".new", marker)
        time.sleep(600)
    os.abort()
"""


@pytest.fixture
def stand_in(empty_folder, monkeypatch):
    for name in ("modules", "scratch", "work"):
        os.mkdir(name)
    Path("modules/openvino.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(empty_folder / "modules"))
    monkeypatch.setenv("TMPDIR", str(empty_folder / "scratch"))
    for name in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "0")
    monkeypatch.chdir("work")
    export(torch.nn.ReLU(), [torch.randn(3)], "in.pt2")
    Path("out.xml").write_text("earlier")
    yield
    assert sorted(os.listdir()) == ["in.pt2", "out.xml"] and Path("out.xml").read_text() == "earlier"
    assert [name for name in os.listdir(empty_folder / "scratch") if name.startswith("lower-model")] == []


def test_an_abort_is_one_line_of_a_quiet_log(stand_in):
    result = command("run", "in.pt2", "-o", "out.xml", status=3)
    assert "its process was ended by a signal (Abort" in result.stderr
    assert "after: switches 1 1" in result.stderr
    assert "chatter" not in result.stderr + result.stdout


def test_ctrl_c_ends_the_child_and_debug_shows_its_log(stand_in, empty_folder):
    marker = empty_folder / "pid"
    line = [sys.executable, "-m", "lower_model_cli", "run", "in.pt2", "-o", "out.xml", "--debug"]
    with subprocess.Popen(
        line,
        env=os.environ | {"HANG": str(marker)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not marker.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "chatter" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    with pytest.raises(ProcessLookupError):
        os.kill(int(marker.read_text()), 0)


def test_a_missing_back_end_names_its_extra(monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    for name, backend in formats.BACKENDS.items():
        with pytest.raises(BadInput) as caught:
            backend.check_installed()
        assert caught.value.hint == f"pip install '.[{name}]'"


def test_an_op_that_reads_files_is_not_handed_over():
    program = storage.load(export(torch.nn.ReLU(), [torch.randn(3)], "in.pt2"))
    program.graph.first.retarget("aten.from_file.default")
    with pytest.raises(CannotLower, match="read or write files"):
        handover.clean(program, formats.BACKENDS["onnx"])


def test_a_model_and_its_weights_are_replaced_together_or_not_at_all(monkeypatch):
    def write(text):
        with staged_files("m.xml", lambda: None) as path:
            path.write_text(text)
            path.with_suffix(".bin").write_text(text)

    def fail_at_last(source, place, rename=Path.rename):
        if source.parent.name == "new" and source.suffix == ".xml":
            raise OSError(28, "No space left on device")
        return rename(source, place)

    write("first")
    write("second")
    monkeypatch.setattr(Path, "rename", fail_at_last)
    with pytest.raises(BadInput, match="No space left"):
        write("third")
    assert {name: Path(name).read_text() for name in os.listdir()} == {"m.xml": "second", "m.bin": "second"}
