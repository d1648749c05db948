"""`run --target`, through the command."""

import json
import os
from pathlib import Path

import pytest
import torch

from lowering.driver import job
from lowering.errors import CannotLower
from lowering.ir import history, storage
from lowering.passes import registry
from lowering.targets import reading
from tests import forked
from tests.programs import command, export, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")
NPU = 'extends = "onnx"\nwithout = ["aten.silu"]\n'


def run(line, status=0):
    result = forked.run(["lower-model", "run", *line.split()])
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture(autouse=True)
def files(empty_folder):
    os.mkdir("conf")
    Path("conf/npu.toml").write_text(NPU)
    export(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()), [torch.randn(2, 4)], "in.pt2")


def test_a_recipes_target_is_chosen_for_reported_recorded_and_depended_on():
    Path("conf/recipe.toml").write_text('target = "npu.toml"\n')
    line = "in.pt2 -o out.pt2 --recipe conf/recipe.toml -p prune --dump-after legalize --depfile d --report r.md --json"
    report = json.loads(run(line).stdout)
    assert [(entry["name"], bool(entry["chosen"])) for entry in report["passes"]] == [
        ("prune", False),
        ("legalize", True),
    ]
    assert (report["target"]["name"], report["target"]["backend"]) == ("npu", "onnx")
    assert "aten.silu" in report["target"]["chosen"][0]["reason"]
    assert "aten.silu.default" not in ops_of("out.pt2") + ops_of("out.after-legalize.pt2")
    assert history.entries(storage.load("out.pt2"))[0]["passes"] == ["prune", "legalize:target=npu.toml"]
    assert Path("d").read_text().startswith("out.pt2: in.pt2 conf/recipe.toml conf/npu.toml\n")
    assert "chose" in Path("r.md").read_text()
    x = torch.randn(2, 4)
    torch.testing.assert_close(*(torch.export.load(name).module()(x) for name in ("in.pt2", "out.pt2")))
    page = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    assert [key for key in report["target"] if f"`{key}`" not in page] == []


@pytest.mark.parametrize("late", ["qdq:mode=fold", "shard:mesh=tp2", "offload:level=leaf"])
def test_chosen_passes_go_before_those_that_must_come_late(late):
    passes = (registry.parse("prune"), registry.parse(late))
    report = job.run(job.Job(Path("in.pt2"), Path("out"), passes=passes, target=reading.find("conf/npu.toml")))
    assert [entry.name for entry in report.passes] == ["prune", "legalize", late.partition(":")[0]]


def test_a_folder_with_ops_that_the_target_lacks_is_refused():
    Path("plan.toml").write_text('"0" = "rowwise"\n')
    passes = (registry.parse("shard:mesh=tp2,plan=plan.toml"), registry.parse("partition"))
    with pytest.raises(CannotLower, match="of the folder"):
        job.run(job.Job(Path("in.pt2"), Path("out"), passes=passes, target=reading.find("onnx")))
    assert not os.path.exists("out")


def test_each_model_of_an_archive_gets_only_what_it_needs():
    from torch.export.pt2_archive._package import package_pt2

    models = {"plain": torch.nn.ReLU(), "smooth": torch.nn.SiLU()}
    programs = {name: torch.export.export(model, (torch.randn(3),)) for name, model in models.items()}
    package_pt2("two.pt2", exported_programs=programs)
    report = job.run(job.Job(Path("two.pt2"), Path("out.pt2"), target=reading.find("conf/npu.toml")))
    assert [(entry.model, entry.name) for entry in report.passes] == [("smooth", "legalize")]
    assert "several models" in run("two.pt2 -o out.onnx", status=2).stderr


def test_a_quiet_run_still_tells_of_a_changed_signature():
    export(lambda z: z * z, [torch.randn(3, dtype=torch.complex64)], "z.pt2")
    assert "the input args_0 is now float32[3, 2]" in run("z.pt2 -n -q --target executorch").stderr


def test_a_batch_writes_the_back_ends_files():
    result = run("in.pt2 --out-dir build --format xml --depfile d")
    assert sorted(os.listdir("build")) == ["in.bin", "in.xml"] and "chosen" in result.stdout
    assert Path("d").read_text() == "build/in.xml: in.pt2\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-o out.pt2 --target onx", "did you mean onnx"),
        ("-o out.pte --target conf/npu.toml", "a .pte file is for executorch, and the target is npu"),
        ("-o out.onnx -p offload", "writes a folder of programs"),
        ("-o out.onnx --format pte", "does not fit the name"),
        ("--out-dir out --format litert", "did you mean tflite"),
        ("-o out.xml --depfile out.bin", "would be written twice"),
        ("-o mine.mlpackage", "holds something other than a Core ML package"),
        ("-o out.mlpackage --report out.mlpackage/r.json", "lies inside an output"),
    ],
)
def test_a_mistake_is_refused_before_any_work(line, cause):
    os.makedirs("mine.mlpackage/notes")
    assert cause in command("run", "in.pt2", *line.split(), status=2).stderr
    assert sorted(os.listdir()) == ["conf", "in.pt2", "mine.mlpackage"]
