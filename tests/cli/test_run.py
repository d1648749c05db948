import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import lowering
from lower_model_cli.views import markdown
from lowering.errors import Problem, Site
from lowering.ir import history
from lowering.support.sections import Section, Table
from tests import forked
from tests.programs import command, command_json

pytestmark = pytest.mark.usefixtures("folder")
DOUBLE = """
import torch

def double(module):
    print("a line from the plug-in")
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = ((module.graph.call_function(torch.mul, (output.args[0][0], 2)),),)
"""


def test_the_report_tells_what_changed_once_for_all_blocks():
    result = command("run", "llama.pt2", "-o", "out.pt2", "-p", "prune")
    assert "lm.model.layers.*.mlp.up_proj.weight (the same in 2 blocks)  " in result.stdout
    assert "layers.1" not in result.stdout
    assert "395 kB -> 116 kB (-71%)" in result.stdout
    assert "not verified" in result.stdout
    assert result.stderr == ""


def test_an_output_named_json_gets_a_warning_that_it_is_an_archive():
    assert "out.JSON will be a .pt2 archive" in command("run", "mel.pt2", "-o", "out.JSON").stderr
    assert zipfile.is_zipfile("out.JSON")


def test_the_json_report_is_the_same_printed_and_written_and_has_every_row():
    report = command_json("run", "llama.pt2", "-o", "out.pt2", "-p", "prune", "--report", "reports/r.json")
    assert report == json.loads(Path("reports/r.json").read_text())
    assert (report["version"], report["status"], report["error"], report["written"]) == (1, 0, None, True)
    assert report["output"]["bytes"] == os.path.getsize("out.pt2")
    assert len(report["changed"]["weights"]) == 15
    removed = {"name": "lm.model.layers.1.mlp.up_proj.weight", "before": "float32[96, 64]", "after": None}
    assert removed in report["changed"]["weights"]
    page = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    assert [key for key in (*report, *report["output"], *report["passes"][0]) if f"`{key}`" not in page] == []


def test_a_mismatch_keeps_the_earlier_output_and_is_reported_everywhere():
    Path("mine.py").write_text(DOUBLE)
    Path("out.pt2").write_text("earlier")
    line = "run mel.pt2 -o out.pt2 --import mine.py -p mine.double --verify --json --report r.md --depfile out.d"
    result = forked.command(*line.split(), status=1)
    report = json.loads(result.stdout)
    assert (report["status"], report["written"], report["verification"]["ok"]) == (1, False, False)
    assert "a line from the plug-in" in result.stderr and "out.pt2 was not written" in result.stderr
    assert "mismatch:" in Path("r.md").read_text()
    assert Path("out.pt2").read_text() == "earlier" and not Path("out.d").exists()


def test_an_unmet_requirement_names_the_nodes_and_writes_nothing():
    error = command_json("run", "mel.pt2", "-o", "out.pt2", "--require", "static,REAL", status=3)["error"]
    assert "aten.stft" in {problem["op"].removesuffix(".center") for problem in error["problems"]}
    assert sorted(os.listdir()) == ["llama.pt2", "mel.pt2"]


def test_an_error_tells_every_reason_but_not_every_place():
    problems = [Problem("common", Site(f"n{number}", "op")) for number in range(30)]
    problems.insert(20, Problem("rare"))
    lines = str(lowering.CannotLower("refused", problems=problems)).split("\n  ")
    assert lines == ["refused", "common (node n0)", "common (node n1)", "... and the same in 28 more places", "rare"]


def test_a_dry_run_writes_only_the_report_and_knows_the_size():
    line = ["run", "llama.pt2", "-o", "new/out.pt2", "-p", "prune"]
    dry = command_json(*line, "--dry-run", "--depfile", "out.d", "--report", "r.md")
    assert sorted(os.listdir()) == ["llama.pt2", "mel.pt2", "r.md"] and not dry["written"]
    assert dry["output"]["bytes"] == pytest.approx(command_json(*line)["output"]["bytes"], rel=0.03)


def test_a_dump_has_the_bytes_of_a_run_that_stops_there():
    command("run", "llama.pt2", "-o", "out.pt2", "-p", "prune", "-p", "prune", "--dump-after", "prune")
    command("run", "llama.pt2", "-o", "short.pt2", "-p", "prune")
    assert Path("out.after-prune.pt2").read_bytes() == Path("short.pt2").read_bytes()
    assert Path("out.after-prune-2.pt2").read_bytes() == Path("out.pt2").read_bytes()


def test_the_history_names_the_input_by_its_contents():
    def digest(path):
        return history.entries(lowering.lower(path, "prune"))[0]["input"]

    with zipfile.ZipFile("llama.pt2") as source:
        members = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    for path, change in (("again.pt2", {}), ("other.pt2", {"data/weights/weight_1": None})):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
            for name, data in reversed(members.items()):
                copy.writestr(f"renamed/{name}", bytes([data[0] ^ 1]) + data[1:] if name in change else data)
    assert digest("llama.pt2") == digest("again.pt2") != digest("other.pt2")
    command("run", Path("llama.pt2").resolve(), "-o", "one.pt2", "-p", "prune")
    command("run", "one.pt2", "-o", "two.pt2", "-p", "prune")
    first, second = history.entries(lowering.load("two.pt2"))
    assert first == {"tool": lowering.__version__, "input": digest("llama.pt2"), "passes": ["prune"]}
    assert second["input"] not in (first["input"], f"sha256:{hashlib.sha256().hexdigest()}")
    lowering.save(lowering.lower(lowering.lower("llama.pt2", "prune"), "prune"), "api.pt2")
    assert Path("api.pt2").read_bytes() == Path("two.pt2").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mel.pt2", "give -o OUT.pt2"),
        ("mel.pt2 -o o.pt2 --verfy", "--verify"),
        ("mel.pt2 -o o.pt2 -p prnue", "did you mean prune?"),
        ("mel.pt2 -o o.pt2 -p prune,prune", "-p prune -p prune"),
        ("mel.pt2 -o o.pt2 -p prune all=true", "options follow a colon"),
        ("mel.pt2 -o o.pt2 -p complex:trucate_double=true", "did you mean truncate_double?"),
        ("mel.pt2 -o o.pt2 -p complex:io=kep", "did you mean keep?"),
        ("absent.pt2 -o o -p offload -p prune", "put offload last"),
        ("absent.pt2 -o o -p partition -p offload", "only one pass that writes a folder"),
        ("absent.pt2 -o o.pt2 -p shard -p complex", "put -p complex before -p shard"),
        ("absent.pt2 -o o.pt2 -p shard -p prune -p vision", "put -p vision before -p shard"),
        ("absent.pt2 -o o.pt2 -p qdq:mode=fold -p cast", "put -p cast before -p qdq:mode=fold"),
        ("absent.pt2 -o o.pt2 -p vision:config=nowhere.json", "nowhere.json: No such file"),
        ("mel.pt2 -o o.pt2 --require rael", "did you mean real?"),
        ("mel.pt2 -o o.pt2 -p prune --dump-after fold", "this run has prune"),
        ("mel.pt2 -o o.pt2 -j two", "invalid value for '-j'"),
        ("mel.pt2 -o o.pt2 --atol 1", "without --verify"),
        ("mel.pt2 -o o.pt2 --verify --rtol nan", "--rtol takes a number"),
        ("mel.pt2 -o o.pt2 --report r.txt", ".json or .md"),
        ("mel.pt2 -o o.pt2 --report mel.pt2/r.md", "is not a folder"),
        ("mel.pt2 -o o.pt2 --depfile mel.pt2", "this run reads it"),
        ("mel.pt2 -o o.json --report o.json", "written twice"),
        ("mel.pt2 -o lib(member) --depfile o.d", "no way to spell"),
        ("mel.pt2 llama.pt2 -o o.pt2", "--out-dir"),
        ("mel.pt2 o.pt2", "did you mean -o o.pt2?"),
        ("mel.pt2 -o new/", "--out-dir takes a folder"),
        ("mel.pt2 -o o.safetensors", "another format"),
        ("mel.pt2 -o o.pt2 -p edge.toml", "--recipe"),
        ("mel.pt2 -o .", "it is a folder"),
        ("mel.pt2 -o o.pt2 --import nowhere.py", "cannot import nowhere.py"),
    ],
)
def test_bad_usage_is_explained_before_any_work(line, message):
    result = command("run", *line.split(), status=2)
    assert message in result.stderr and result.stderr.startswith("error: ")
    assert result.stdout == "" and sorted(os.listdir()) == ["llama.pt2", "mel.pt2"]


def test_an_error_under_json_is_one_document():
    document = command_json("run", "mel.pt2", "-o", "o.pt2", "-p", "prnue", status=2)
    assert (document["status"], document["error"]["hint"]) == (2, "did you mean prune?")


def test_a_path_stays_text_on_the_terminal():
    name = "[bold]\x1b[31m\udcff.pt2"
    shutil.copy("mel.pt2", name)
    result = command("run", name, "-o", "out.pt2", "--report", "r.md")
    assert r"[bold]\x1b[31m\udcff.pt2 -> out.pt2" in result.stdout
    assert "\x1b" not in result.stdout + Path("r.md").read_text()


@pytest.mark.parametrize(
    "name",
    ["a|b", "*a* _b_", "[x](y)", "![x](y)", "<img src=x>", "`a` ``b", "# a", "1. a", "- a", "&amp;", "~~a~~", "a\\"],
)
def test_a_name_stays_text_in_markdown(name):
    page = markdown.document(name, [Section(name, [name], [Table(name, [name, "n"], [(name, 1)])])])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(page)
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} <= {"text", "code_inline"}
    assert ["".join(token.content for token in children) for children in inlines] == [*[name] * 5, "n", name, "1"]


def test_each_pass_gets_its_own_diff():
    line = ["run", "llama.pt2", "-n", "-p", "prune", "-p", "mine.double", "--import", "mine.py", "--diff"]
    Path("mine.py").write_text(DOUBLE)
    shown = forked.command(*line, "--report", "r.json", "--report", "r.md").stdout
    first, second = (entry["diff"] for entry in json.loads(Path("r.json").read_text())["passes"])
    assert (len(first["weights"]), first["nodes"]["added"]) == (15, 0)
    assert (len(second["weights"]), second["nodes"]["added"]) == (0, 1)
    assert shown.index("+++ llama.pt2, after prune") < shown.index("+++ llama.pt2, after mine.double")
    assert "```diff\n@@ " in Path("r.md").read_text()
