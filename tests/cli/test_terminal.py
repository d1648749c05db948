"""The habits of a good command, on a real terminal and in real pipes."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowering
from lower_model_cli.views import layout
from tests.programs import command

pytestmark = pytest.mark.usefixtures("folder")
LOWER_MODEL = [sys.executable, "-m", "lower_model_cli"]
ESCAPE = re.compile(r"\x1b\[[\d;]*[mK]")
# Stands in for a slow disk, so that a signal arrives while the draft exists.
SLOW_WRITE = """
import os, time
from lowering.ir import storage

def write(program, file):
    print(os.getpid(), file=open("writers", "a"), flush=True)
    time.sleep(120)

storage.write = write
"""


def start_on_terminal(line, columns=80, **environment):
    near, far = pty.openpty()
    termios.tcsetwinsize(far, (24, columns))
    process = subprocess.Popen(
        [*LOWER_MODEL, *line.split()],
        stdout=far,
        stderr=far,
        env={**os.environ, "TERM": "xterm", **environment},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(far)
    return process, near


def read_to_end(process, terminal):
    data = b""
    with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            data += chunk
    process.wait()
    return data.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("columns", [60, 80, 160])
def test_a_terminal_gets_colour_and_lines_that_fit(columns):
    shown = read_to_end(*start_on_terminal("run llama.pt2 -o out.pt2 -p prune", columns))
    assert "\x1b[1mprune" in shown
    assert max(map(len, ESCAPE.sub("", shown).splitlines())) <= columns
    assert ("(the same in 2 blocks)" in shown) == (columns == 160)
    assert ("weight (* is each of 2" in shown) == (columns < 160)


def test_no_color_and_pipes_get_no_escape():
    assert "\x1b" not in read_to_end(*start_on_terminal("passes", NO_COLOR="1"))
    assert "\x1b" not in command("passes").stdout
    assert "\x1b" in command("passes", env={**os.environ, "FORCE_COLOR": "1"}).stdout


@given(st.text("ab_.,/+[] 語", max_size=80), st.integers(6, 40))
def test_wrapping_loses_no_character_and_fits(text, width):
    lines = layout.wrap(text.strip(), width, "  ")
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(layout.width_of, lines)) <= width


def test_quiet_prints_nothing():
    result = command("run", "llama.pt2", "-o", "out.pt2", "-p", "prune", "--quiet")
    assert result.stdout == result.stderr == "" and Path("out.pt2").exists()


@pytest.mark.parametrize("line", ["passes", "inspect llama.pt2 --json", "run mel.pt2 -o out.pt2 --report r.json"])
def test_a_closed_pipe_ends_quietly_and_is_not_taken_for_a_difference(line):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*LOWER_MODEL, *line.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")
    assert Path("r.json").exists() == line.startswith("run")


@pytest.mark.parametrize(
    ("line", "writers", "progress", "number"),
    [
        ("mel.pt2 -o out/mel.pt2", 1, r"\d:\d\d  mel.pt2: writing", signal.SIGINT),
        (". --out-dir out -j 2", 2, r"\[-+\] 0/2 .*writing", signal.SIGINT),
        (". --out-dir out -j 2", 2, r"0/2", signal.SIGTERM),
    ],
)
def test_long_work_shows_progress_and_a_signal_leaves_no_draft_worker_or_traceback(line, writers, progress, number):
    Path("slow.py").write_text(SLOW_WRITE)
    Path("writers").touch()
    process, terminal = start_on_terminal(f"run {line} --import slow.py")
    shown = ""
    while not (re.search(progress, shown) and len(pids := Path("writers").read_text().split()) == writers):
        shown += os.read(terminal, 4096).decode()
    assert len(os.listdir("out")) == writers
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    shown += read_to_end(process, terminal)
    assert process.returncode == -number
    assert "\n" not in shown and shown.endswith("\r\x1b[K")
    assert os.listdir("out") == []
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_a_bug_shows_its_traceback_only_with_debug():
    Path("bug.py").write_text("from lowering.ir import storage\nstorage.write = None")
    line = ["run", "mel.pt2", "-o", "out.pt2", "--import", "bug.py"]
    assert "Traceback" not in command(*line, status=70).stderr
    assert "Traceback" in command(*line, "--debug", status=70).stderr


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("rn mel.pt2", "did you mean run?"),
        ("mel.pt2 -o out.pt2", "a command comes before the file"),
        ("complex mel.pt2", "run IN.pt2 -o OUT.pt2 -p complex"),
        ("-q run mel.pt2", "options go after the command"),
        ("run mel.pt2 --complex", "-p complex"),
        ("run mel.pt2 --passes prune", "did you mean --pass?"),
    ],
)
def test_a_mistyped_line_gets_a_hint(line, hint):
    assert hint in command(*line.split(), status=2).stderr


def test_the_help_of_every_command_has_examples_and_a_whole_summary():
    listed = re.findall(r"^  (\w+)  +(.*)", command("help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert len(listed) > 5
    for name, summary in listed:
        assert not summary.endswith("...")
        assert re.search(rf"\nExamples:\n  lower-model {name}\b", command("help", name).stdout), name


def test_version_and_help():
    assert command("--version").stdout == f"lower-model {lowering.__version__}\n"
    assert "\nExamples:\n  lower-model run " in command("run", "-h").stdout
    assert "Commands:" in command(status=2).stdout


def test_a_real_bash_completes_commands_passes_options_and_files(on_path):
    typed = {
        "ru\t": "run",
        "run me\t-p pru\t": "run mel.pt2 -p prune",
        "run -p complex:io=k\t": "run -p complex:io=keep",
        "run -p complex:io=keep,unsupported=e\tll\t": "run -p complex:io=keep,unsupported=error llama.pt2",
        "run -p decompose:\tf\t--require real,st\t": "run -p decompose:to=functional --require real,static",
    }
    script = command(env=os.environ | {"_LOWER_MODEL_COMPLETE": "source_bash"}).stdout
    Path("bashrc").write_text(script + '\nlower-model-typed() { echo "$*" >> typed; }')
    near, far = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "HISTFILE": os.devnull}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), far)
    bash = subprocess.Popen(["bash", "--rcfile", "bashrc", "-i"], env=environment, start_new_session=True, **streams)
    os.close(far)
    # Ctrl-A goes to the start of the line, and makes the completed words the arguments of the function.
    os.write(near, "".join(f"lower-model {keys}\x01lower-model-typed \n" for keys in typed).encode() + b"exit\n")
    read_to_end(bash, near)
    assert Path("typed").read_text().splitlines() == [f"lower-model {line}" for line in typed.values()]


def test_zsh_is_offered_whole_words():
    asked = {"_LOWER_MODEL_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "lower-model run -p complex:io=k"}
    assert "io=keep" in command(env=os.environ | asked).stdout


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_an_error_that_cannot_be_printed_keeps_its_status(tmp_path):
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "lower_model_cli", "inspect", tmp_path / "missing.pt2"]
        assert subprocess.run(line, stderr=full).returncode == 2


def test_ctrl_c_is_quiet_while_the_command_is_still_being_imported():
    script = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and signal.raise_signal(signal.SIGINT))
runpy.run_module("lower_model_cli", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")
