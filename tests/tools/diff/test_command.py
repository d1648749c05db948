"""`lower-model diff` in a terminal, in a pipe and as git's driver."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import lowering
from tests.programs import command, command_json, export, lower
from tests.tools.diff.models import Stack, rewritten, same


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("command"), (torch.ones(2, 4),)
    edited = Stack([lambda x: torch.nn.functional.layer_norm(x, [8], eps=0.000123456789)] * 30)
    with torch.no_grad():
        edited.layers[7].up.bias[0] += 1
    return export(Stack([same] * 30), x, folder / "old.pt2"), export(edited, x, folder / "new.pt2")


def diff(*args, status=1, **environment):
    plain = {key: text for key, text in os.environ.items() if not key.endswith("_COLOR")}
    return command("diff", *args, status=status, env=plain | environment).stdout


def test_the_summary_comes_first_and_a_change_in_thirty_blocks_is_one_line(files):
    summary, hunk = diff(*files).split("\n@@ ")
    assert re.search(r"aten.layer_norm.default +0 +30 +\+30", summary)
    assert "~ layers.7.up.bias: values differ (1 of 8, by up to 1)" in summary
    assert hunk.startswith("layers.{0-29} @@ the same in 30 places") and "nodes 120 -> 150 (30 added)" in hunk
    assert re.findall(r"^[-+].*?\(", hunk, re.MULTILINE) == ["+ layer_norm: float32[2, 8] = aten.layer_norm("]
    assert diff(*files, "--stat").startswith(summary) and "@@" not in diff(*files, "--stat")
    assert diff(*files, "--all").count("\n@@ ") == 30


def test_json_takes_module_and_context(files):
    found = command_json("diff", *files, "--module", "layers.7", "--context", "1", status=1)
    (hunk,) = found["hunks"]
    assert (found["version"], found["differs"], hunk["module"]) == (1, True, "layers.7")
    assert [line["sign"] for line in hunk["lines"]] == [" ", "+", " "]
    assert [(change["name"], change["change"]) for change in found["weights"]] == [("layers.7.up.bias", "value")]


def test_the_status_tells_same_from_different_from_bad(files):
    assert diff(files[0], files[0], status=0).endswith("The programs are the same.\n")
    assert diff(*files, "--quiet") == ""
    for wrong in ([files[0]], [files[0], "missing.pt2"], [*files, "-U", "-1"], [*files, "--git"]):
        assert diff(*wrong, status=2) == ""


def test_lines_fit_the_width_and_colour_adds_nothing_but_colour(files):
    whole, narrow = diff(*files), diff(*files, COLUMNS="60")
    assert max(map(len, narrow.splitlines()[2:])) <= 60 < max(map(len, whole.splitlines()[2:]))
    assert "".join(narrow.split()) == "".join(whole.split())
    coloured = diff(*files, "--color", "always")
    assert "\x1b[32m+ layer_norm" in coloured and re.sub(r"\x1b\[[\d;]*m", "", coloured) == whole


def test_two_folders_are_compared_file_by_file(files, tmp_path):
    for source in files:
        lower(source, tmp_path / source.stem, "offload:blocks=15")
    assert "=== stage1.pt2" in diff(tmp_path / "old", tmp_path / "new")
    diff(tmp_path / "old", tmp_path / "old", status=0)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_shows_changed_added_and_renamed_programs(files, tmp_path):
    def git(*args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        alone = {key: text for key, text in os.environ.items() if not key.startswith("GIT_")}
        alone |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *identity, *args], cwd=tmp_path, env=alone, text=True)

    git("init", "-q")
    git("config", "diff.pt2.command", f"{shlex.quote(sys.executable)} -m lower_model_cli diff --git --")
    (tmp_path / ".gitattributes").write_text("*.pt2 diff=pt2\n")
    shutil.copy(files[0], tmp_path / "-a model.pt2")
    git("add", ".")
    assert "-a model.pt2: new file" in git("diff", "--cached")
    git("commit", "-qm", "Add")
    shutil.copy(files[1], tmp_path / "-a model.pt2")
    assert git("diff").startswith("--- a/-a model.pt2\n+++ b/-a model.pt2\n") and "30 places" in git("diff")
    shutil.copy(files[0], tmp_path / "-a model.pt2")
    git("mv", "--", "-a model.pt2", "b.pt2")
    assert git("diff", "--cached", "-M").startswith("--- a/-a model.pt2\n+++ b/b.pt2\n")


def test_a_long_annotation_is_cut_unless_that_could_hide_the_difference(files, tmp_path):
    for name in "ab":
        program = lowering.load(files[0])
        program.graph.first.annotate("mark", "long " * 99 + f"end of {name}")
        lowering.save(program, tmp_path / f"{name}.pt2")
    assert "end of a" not in diff(files[0], tmp_path / "a.pt2")
    assert "end of a" in diff(files[0], tmp_path / "a.pt2", "--all")
    assert "end of b" in diff(tmp_path / "a.pt2", tmp_path / "b.pt2")


def test_names_from_a_file_stay_text(files, tmp_path):
    def renamed(name, data):
        return data.replace(b"layers.0", rb"\u001b[2J[bold].0") if name.endswith(".json") else data

    odd = rewritten(files[1], tmp_path / "\x1b[31m.pt2", renamed)
    shown = [diff(files[0], odd), *(command("inspect", odd, flag).stdout for flag in ("--all", "--graph"))]
    assert all(r"\x1b[2J[bold].0" in text and "\x1b" not in text for text in shown)
