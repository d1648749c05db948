"""Real processes that are killed, run out of room or race leave the input and any earlier output whole."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.archive.archives import SMALL, call, pack, unpack
from tests.programs import command

# Runs the command, and stops before its Nth change to the folder, or opening of a draft, for the test to act.
PAUSING = """
import os, signal, sys
from lower_model_cli.main import main
folder, left = sys.argv.pop(1), int(sys.argv.pop(1))
def pause(event, args):
    global left
    is_change = event in ("os.rename", "os.mkdir", "os.rmdir", "os.chmod") and folder in str(args[0])
    if is_change or event == "os.remove" or (event == "open" and ".partial" in str(args[0])):
        if (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
sys.addaudithook(pause)
main()
"""
WRITING = 5  # a step at which the draft exists and is not yet in place
# For each kind of output: the passes that wrote the earlier one, and those that write the new one.
KINDS = {"file": ([], ["-p", "prune"]), "folder": (["-p", "offload:blocks=2"], ["-p", "offload:blocks=1"])}


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


class Scene:
    """An input, an earlier output, and what the new output would hold."""

    def __init__(self, kind, folder):
        self.folder, self.source, self.output = folder, Path(shutil.copy(SMALL, folder / "in.pt2")), folder / "out"
        self.old_line, self.line = (["run", self.source, "-o", self.output, *passes] for passes in KINDS[kind])
        call(*self.line, status=0)
        self.new = contents(self.output)
        self.reset()
        self.old = contents(self.output)
        assert self.old != self.new

    def reset(self):
        call(*self.old_line, status=0)

    def paused_at(self, step):
        """The stopped process, or None if it has fewer steps."""
        line = [sys.executable, "-c", PAUSING, self.folder, step, *self.line]
        process = subprocess.Popen(list(map(str, line)), stdout=subprocess.DEVNULL)
        if os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED:
            return process
        assert process.wait() == 0
        return None

    def assert_tidy(self):
        assert sorted(file.name for file in self.folder.iterdir()) == ["in.pt2", "out"]
        assert self.source.read_bytes() == SMALL.read_bytes()


@pytest.fixture(params=KINDS)
def scene(request, tmp_path):
    return Scene(request.param, tmp_path)


def test_a_kill_at_any_step_leaves_a_whole_output_and_the_next_run_tidies_up(scene):
    seen = []
    for step in itertools.count(1):
        if not (process := scene.paused_at(step)):
            break
        process.kill()
        process.wait()
        seen.append([scene.old, scene.new].index(contents(scene.output)))
        scene.reset()
        scene.assert_tidy()
    assert len(seen) > WRITING and seen == sorted(seen) and set(seen) == {0, 1}
    assert contents(scene.output) == scene.new


def test_a_polite_signal_leaves_no_draft(scene):
    process = scene.paused_at(WRITING)
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert process.wait() == -signal.SIGTERM
    assert contents(scene.output) == scene.old
    scene.assert_tidy()


def test_a_run_that_is_overtaken_by_another_still_leaves_one_whole_result(scene):
    (shutil.rmtree if scene.output.is_dir() else os.remove)(scene.output)
    process = scene.paused_at(WRITING - 1)
    try:
        scene.reset()
        assert contents(scene.output) == scene.old
    finally:
        process.send_signal(signal.SIGCONT)
    assert process.wait() == 0
    assert contents(scene.output) == scene.new
    scene.assert_tidy()


def test_runs_that_race_leave_one_whole_result(scene):
    lines = [[sys.executable, "-m", "lower_model_cli", *line] for line in (scene.line, scene.old_line) * 2]
    processes = [subprocess.Popen(line, stdout=subprocess.DEVNULL) for line in lines]
    assert [process.wait() for process in processes] == [0] * 4
    assert contents(scene.output) in (scene.old, scene.new)
    scene.assert_tidy()


def test_running_out_of_room_leaves_the_earlier_output(scene):
    """A limit on file size fails a write part way, as a full disk does, and needs no privilege."""
    result = command(*scene.line, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    assert result.stderr == f"error: cannot write {scene.output}: File too large\n"
    assert contents(scene.output) == scene.old
    scene.assert_tidy()


def test_damage_that_is_found_while_writing_leaves_the_earlier_output(scene):
    scene.source.write_bytes(SMALL.read_bytes().replace(unpack()["data/weights/weight_2"][:8], bytes(8)))
    assert "damaged" in call(*scene.line, status=2).err
    assert contents(scene.output) == scene.old
    shutil.copy(SMALL, scene.source)
    scene.assert_tidy()


def test_a_failed_verification_leaves_the_earlier_output(scene):
    lossy = ["-p", "cast:storage=float8_e4m3fn", "--verify", "--atol", "0", "--rtol", "0"]
    call(*scene.line[:4], *lossy, *scene.line[4:], status=1)
    assert contents(scene.output) == scene.old
    scene.assert_tidy()


def test_a_failure_leaves_an_input_that_is_also_the_output(tmp_path):
    path = pack(unpack(), tmp_path / "only.pt2")
    before = path.read_bytes()
    command("run", path, "-o", path, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)))
    assert contents(tmp_path) == {"only.pt2": before}


def test_a_file_put_into_the_output_folder_during_a_run_is_kept(tmp_path):
    scene = Scene("folder", tmp_path)
    process = scene.paused_at(WRITING)
    (scene.output / "notes.txt").write_text("mine")
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 2
    assert contents(scene.output) == scene.old | {"notes.txt": b"mine"}
