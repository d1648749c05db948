import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lowering.support.sections import size_text
from tests import forked
from tests.programs import command, command_json

pytestmark = pytest.mark.usefixtures("folder")


def statuses(report):
    return {Path(result["input"]["path"]).name: result["status"] for result in report["results"]}


def test_a_batch_gives_the_bytes_of_single_runs_and_a_table():
    Path("._mel.pt2").write_text("a hidden file, as macOS leaves them")
    result = command("run", ".", "--out-dir", "out", "-p", "prune", "-j", "2", "--report", "r.md")
    assert sorted(os.listdir("out")) == ["llama.pt2", "mel.pt2"]
    # A file's size depends on where it was exported, since it holds the paths of its source lines.
    sizes = " -> ".join(size_text(os.path.getsize(path)) for path in ("llama.pt2", "out/llama.pt2"))
    assert "2 done" in result.stdout and sizes in result.stdout and result.stderr == ""
    table, *details = Path("r.md").read_text().split("<details><summary><code>")
    assert "| `llama.pt2` | done |" in table and "prune" not in table
    assert [text.partition("<")[0].split()[0].rstrip(":") for text in details] == ["llama.pt2", "mel.pt2"]
    assert all("prune" in text and "</details>" in text for text in details)
    command("run", "llama.pt2", "-o", "single.pt2", "-p", "prune")
    assert Path("single.pt2").read_bytes() == Path("out/llama.pt2").read_bytes()


def test_a_batch_stops_at_a_failure_unless_it_is_to_keep_going():
    Path("bad.pt2").write_text("not a zip")
    line = ["run", "bad.pt2", "mel.pt2", "absent.pt2", "llama.pt2", "--out-dir", "out", "--require", "real"]
    assert list(statuses(command_json(*line, status=2)).values()) == [2, None, None, None]
    result = command(*line, "--keep-going", "--json", status=3)
    assert statuses(json.loads(result.stdout)) == {"bad.pt2": 2, "mel.pt2": 3, "absent.pt2": 2, "llama.pt2": 0}
    assert "error: mel.pt2: " in result.stderr and "bad.pt2: bad.pt2" not in result.stderr
    assert os.listdir("out") == ["llama.pt2"]


def test_a_crashed_worker_costs_only_its_file_and_the_next_one_is_reused():
    Path("mine.py").write_text(
        "import os\n"
        "def crash_on_llama(module):\n"
        "    print(os.getpid(), file=open('workers', 'a'), flush=True)\n"
        "    if len(module.graph.nodes) > 100:\n"
        "        os.kill(os.getpid(), 9)\n"
    )
    shutil.copy("mel.pt2", "other.pt2")
    line = "run . --out-dir out --import mine.py -p mine.crash_on_llama -k --json"
    result = forked.command(*line.split(), status=70)
    assert statuses(json.loads(result.stdout)) == {"llama.pt2": 70, "mel.pt2": 0, "other.pt2": 0}
    assert "llama.pt2: the worker was ended by a signal" in result.stderr
    crashed, second, third = Path("workers").read_text().split()
    assert crashed != second == third


def test_two_inputs_with_one_output_name_are_refused_before_any_work():
    os.mkdir("more")
    shutil.copy("llama.pt2", "more/mel.pt2")
    result = command("run", ".", "more", "--out-dir", "out", "-k", status=2)
    assert "mel.pt2 and more/mel.pt2 would both be written to out/mel.pt2" in result.stderr
    assert not os.path.exists("out")


def test_an_output_may_not_replace_another_input():
    os.mkdir("out")
    os.symlink("../llama.pt2", "out/mel.pt2")
    os.symlink("llama.pt2", "alias.pt2")
    assert "this run reads it" in command("run", "mel.pt2", "alias.pt2", "--out-dir", "out", status=2).stderr


ON_MACOS = """
import importlib, sys
if __name__ == "__main__":
    from lowering.driver import batch
    from lower_model_cli.main import main
    platform, sys.platform = sys.platform, "darwin"
    importlib.reload(batch)
    sys.platform = platform
    main()
"""
PLUG_IN = """
import os
import lowering
print("imported")
imported_in = os.getpid()
if os.path.exists("once") and os.path.exists("seen"):
    raise RuntimeError("not twice")
open("seen", "w").close()

@lowering.graph_pass(name="note")
def write_note(module, word: str = ""):
    print(word, imported_in == os.getpid(), file=open("notes", "a"), flush=True)
"""


def test_on_macos_a_worker_is_a_new_process_that_imports_the_plug_ins_itself():
    Path("macos.py").write_text(ON_MACOS)
    Path("mine.py").write_text(PLUG_IN)
    line = "run . --out-dir out --import mine.py -p note:word=hello -p prune --json".split()
    result = subprocess.run([sys.executable, "macos.py", *line], capture_output=True, text=True)
    assert statuses(json.loads(result.stdout)) == {"llama.pt2": 0, "mel.pt2": 0}, result.stderr
    assert Path("notes").read_text() == "hello True\n" * 2
    forked.command(*line[:3], "forked", *line[4:])
    assert Path("forked/llama.pt2").read_bytes() == Path("out/llama.pt2").read_bytes()

    Path("seen").rename("once")
    result = subprocess.run([sys.executable, "macos.py", *line], capture_output=True, text=True)
    assert result.returncode == 2 and "cannot import mine.py: RuntimeError: not twice" in result.stderr
