"""What users stored with a release still opens and works, and what their programs call is still there."""

import json
from pathlib import Path
from shutil import copytree

import pytest
import torch
from safetensors.torch import load_file

import lowering
from tests.forked import command
from tests.judge import judge
from tests.passes.shard.ranks import judge_ranks
from tests.release import surface

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())
QDQ_OPS = ["torch.ao.quantization.fx._decomposed"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("surface.json").read_text())


@pytest.fixture
def eager(stored):
    return load_file("eager.safetensors")


def two_calls(eager):
    return [((eager["x"],), {})] * 2, [eager["first"], eager["second"]]


def history(path):
    return json.loads(command("inspect", path, "--json").stdout)["history"]["runs"]


@pytest.mark.parametrize("name", surface.COMMANDS)
def test_json_keeps_its_keys_and_status(stored, name):
    before, now = stored["json"][name], surface.answer(name, ".")
    assert now["status"] == before["status"]
    assert set(before["keys"]) - set(now["keys"]) == set()


def test_flags_and_options_remain(stored):
    for name, flags in stored["flags"].items():
        assert set(flags) - set(surface.flags(name)) == set(), name
    now = surface.pass_options()
    for name, options in stored["passes"].items():
        assert set(options) - set(now[name]) == set(), name


def test_public_functions_take_the_same_calls(stored):
    now = surface.parameters()
    for name, before in stored["python"].items():
        added = [formal for formal in now[name] if formal not in before]
        assert [formal for formal in now[name] if formal in before] == before, name
        assert all(optional for _, _, optional in added), name
        positional = [formal for formal in before if formal[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name


def test_a_history_is_read_and_continued(eager):
    assert [run["passes"] for run in history("lowered.pt2")] == [["complex", "cast:storage=float16", "prune"]]
    command("run", "lowered.pt2", "-o", "again.pt2", "-p", "fold")
    assert history("again.pt2")[:-1] == history("lowered.pt2")
    assert lowering.verify("stack.pt2", "lowered.pt2"), "the stored bound of the cast allows its error"
    assert not lowering.verify("stack.pt2", "lowered.pt2", atol=0, rtol=1e-6)


def test_a_recipe_gives_the_stored_program(eager):
    command("run", "stack.pt2", "-o", "again.pt2", "--recipe", "recipe.toml")
    assert history("again.pt2")[0]["passes"] == history("lowered.pt2")[0]["passes"]
    stock = torch.export.load("lowered.pt2").module()
    judge("again.pt2", [((eager["x"],), {})], [stock(eager["x"]).detach()], atol=0, rtol=0)


@pytest.mark.parametrize("path", ["annotated.pt2", "folded.pt2"])
def test_qdq_records_give_their_parameters(stored, path):
    import torch.ao.quantization.fx._decomposed

    program = torch.export.load(path)
    (linear,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    operands = lowering.qparams(program, linear).inputs
    assert (operands["input"].params.scale, operands["input"].params.zero_point) == (0.25, 3)
    torch.testing.assert_close(operands["weight"].params.scale, torch.tensor([0.01, 0.02, 0.05, 0.2]))


def test_folded_qdq_nodes_are_restored(eager):
    command("run", "folded.pt2", "-o", "restored.pt2", "-p", "qdq:mode=restore")
    judge("restored.pt2", [((eager["x"],), {})], [eager["quantized"]], imports=QDQ_OPS)


@pytest.mark.parametrize("words", ["sharded.pt2", "real.pt2 -p shard:plan=plan.toml"], ids=["record", "plan"])
def test_a_shard_record_and_a_plan_give_the_stored_split(eager, words):
    command("run", *words.split(), "-p", "partition", "-o", "again")
    before, now = (json.loads(Path(folder, "manifest.json").read_text()) for folder in ("ranks", "again"))
    assert now["split_weights"] == before["split_weights"] != {}
    judge_ranks("again", *two_calls(eager))


def test_stored_ranks_run(eager):
    command("verify", "real.pt2", "ranks")
    judge_ranks("ranks", *two_calls(eager), stock=False)


def test_stored_stages_run(eager):
    command("verify", "real.pt2", "stages")
    model = lowering.runtime.load("stages", device="cpu", prefetch=False)
    torch.testing.assert_close([model(eager["x"]).clone() for _ in range(2)], [eager["first"], eager["second"]])


def test_bound_inputs_are_known(stored):
    assert "1x2x4" in command("inspect", "bound.pt2").stdout
    assert lowering.verify("tower.pt2", "bound.pt2")


def test_a_grid_file_binds_a_tower(eager):
    command("run", "tower.pt2", "-o", "again.pt2", "-p", "vision:inputs=grid.safetensors")
    judge("again.pt2", [((eager["pixels"],), {})], [eager["tower"]])
