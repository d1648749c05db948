"""What cannot succeed is refused before any work: a platform, or a destination."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import command

pytestmark = pytest.mark.usefixtures("empty_folder")
WINDOWS = "import signal, sys; sys.platform = 'win32'; del signal.SIGHUP, signal.SIGPIPE; sys.modules['fcntl'] = None"
NEEDS = "lower-model needs Linux or macOS; on Windows, run it in WSL\n"


def run_on_windows(code):
    return subprocess.run([sys.executable, "-c", f"{WINDOWS}; {code}", "--version"], capture_output=True, text=True)


def test_on_windows_one_line_says_what_is_needed():
    result = run_on_windows("from lower_model_cli.__main__ import start; start()")
    assert (result.returncode, result.stdout, result.stderr) == (2, "", f"error: {NEEDS}")
    assert run_on_windows("import lowering").stderr.endswith(f"ImportError: {NEEDS}")


# Each input is bad too, so the message shows which was looked at first.
@pytest.mark.parametrize("words", [["grid", "1x5x5"], ["weights", "file"], ["run", "file"]])
@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("folder", "it is a folder"),
        ("file/below", "is not a folder"),
        ("pipe", "not a regular file"),
        ("loop", "symbolic links"),
        pytest.param("x" * 300, "too long", id="long"),
    ],
)
def test_a_destination_is_checked_before_the_work(words, output, cause):
    os.mkdir("folder")
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    Path("file").write_text("not a zip")
    message = command(*words, "-o", output, status=2).stderr
    assert "cannot write" in message and cause in message


def test_a_dump_is_checked_before_the_work():
    os.mkdir("out.after-prune.pt2")
    result = command("run", "absent.pt2", "-o", "out.pt2", "-p", "prune", "--dump-after", "prune", status=2)
    assert "cannot write out.after-prune.pt2" in result.stderr


@pytest.mark.parametrize("words", ["grid 4x4 --config .", "grid 4x4 --config config.json", "weights config.json"])
def test_an_output_does_not_replace_what_the_command_reads(words):
    Path("config.json").write_text(text := '{"spatial_merge_size": 2}')
    assert "reads it" in command(*words.split(), "-o", "config.json", status=2).stderr
    assert Path("config.json").read_text() == text
