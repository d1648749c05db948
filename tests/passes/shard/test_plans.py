"""Plan files: patterns, styles and mistakes."""

import json

import pytest
import torch
import transformers

import fixtures
from lowering import BadInput
from lowering.ir import storage
from lowering.passes.shard.plan_file import STYLES
from tests.judge import run_stock
from tests.passes.shard.checks import collectives, shard, simulate, spelt, split_dims
from tests.programs import lower

OUTPUT_PROJECTIONS = {
    "llama": {"o_proj": "rowwise", "down_proj": "rowwise"},
    "q_llama_static": {"o_proj.weight": ["", "tp"], "down_proj.weight": ["", "tp"]},
    "gpt2": {"h.*.*.c_proj": "rowwise"},
}


def block_placements(name, plan, folder):
    """Of every value that is made or read inside a block."""
    lower(fixtures.path(name), folder / "out.pt2", spelt("tp2", plan, folder))
    program = storage.load(folder / "out.pt2")
    inside = [node for node in program.graph.walk() if ".layers." in node.module or ".h." in node.module]
    weights = program.annotations["shard"]["inputs"]
    read = {value.name: weights[value.name] for node in inside for value in node.operands if program.weight_of(value)}
    return read | {node.name: node.annotations.get("shard") for node in inside}


@pytest.mark.parametrize("name", OUTPUT_PROJECTIONS)
def test_the_output_projections_alone_give_the_whole_megatron_plan(name, tmp_path):
    whole = transformers.LlamaConfig.base_model_tp_plan
    if name == "gpt2":
        whole = {"c_attn": "colwise", "c_fc": "colwise", "c_proj": "rowwise"}
    expected = block_placements(name, whole, tmp_path)
    assert sum("dim" in str(value) for value in expected.values()) > 50
    assert block_placements(name, OUTPUT_PROJECTIONS[name], tmp_path) == expected
    assert block_placements(name, "auto", tmp_path) == expected


def test_styles_for_the_vocabulary_and_a_gathered_output():
    plan = {"embed_tokens": "embedding_rowwise", "lm_head": "colwise_gather_output", "1.mlp.up_proj": "colwise_rep"}
    source, args = fixtures.path("llama"), (torch.randint(128, (2, 8)),)
    outputs, changes = simulate(source, args, "tp2", plan)
    assert collectives(changes) == ["all_reduce", "all_gather", "all_gather"]
    assert len(split_dims(changes)) == 3
    torch.testing.assert_close([outputs], run_stock(source, [(args, {})]))


def test_every_style_of_hugging_face_is_known():
    from transformers.distributed import expert_parallel, tensor_parallel

    assert {*tensor_parallel.ALL_PARALLEL_STYLES, *expert_parallel.ALL_PARALLEL_STYLES} - STYLES.keys() == set()


@pytest.mark.parametrize("mesh", ["tp2", "tp3"])
def test_unit_styles_split_by_whole_heads(mesh):
    source, args = fixtures.path("llama"), (torch.randint(128, (2, 8)),)
    outputs, changes = simulate(source, args, mesh, {"q_proj": "unit_colwise", "o_proj": "unit_rowwise"})
    assert collectives(changes) == ["all_reduce"] * 2
    torch.testing.assert_close([outputs], run_stock(source, [(args, {})]))


def test_a_plan_for_a_family_of_models_may_skip_what_this_one_lacks(tmp_path):
    step = spelt("tp2", {"q_b_proj": "colwise", "down_proj": "rowwise"}, tmp_path)
    with pytest.raises(BadInput, match="unmatched=skip"):
        lower(fixtures.path("llama"), tmp_path / "out.pt2", step)
    changes = lower(fixtures.path("llama"), tmp_path / "out.pt2", f"{step},unmatched=skip").passes[0].changes
    assert [problem.reason for problem in changes.left] == ['"q_b_proj" = "colwise" in plan.json names nothing']
    assert len(split_dims(changes)) == 6


def test_a_tied_weight_answers_to_either_name():
    for pattern in ("wte.weight", "lm_head.weight"):
        assert split_dims(shard(fixtures.path("gpt2"), "tp2", {pattern: ["tp", None]})) == {"lm.lm_head.weight": 0}


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("toml", 'mesh = "dp2+tp2"\n"layers.0.mlp.down_proj" = "rowwise"\nids = ["dp", ""]'),
        ("toml", '\ufeffversion = 1\r\n[mesh]\r\ndp = 2\r\ntp = 2\r\n[plan]\r\nlayers.0.mlp.down_proj = "RowWise"\r\n'),
        ("json", json.dumps({"mesh": ["dp2", "tp2"], "model.layers.0.mlp.d*.weight": [None, "tp"]})),
        (
            "json",
            json.dumps({"mesh": "dp2+tp2", "hidden_size": 4, "base_model_tp_plan": {"0.mlp.down_proj": "rowwise"}}),
        ),
    ],
)
def test_ways_to_write_one_plan(suffix, text, tmp_path):
    (path := tmp_path / f"plan.{suffix}").write_text(text)
    changes = shard(fixtures.path("llama"), plan=path)
    mlp = "lm.model.layers.0.mlp"
    assert split_dims(changes) == {
        f"{mlp}.gate_proj.weight": 0,
        f"{mlp}.up_proj.weight": 0,
        f"{mlp}.down_proj.weight": 1,
    }
    assert split_dims(changes, 0) == {"ids": 0}


@pytest.mark.parametrize(
    ("plan", "message", "hint"),
    [
        ({"layers.*.mlp.dwn_proj": "rowwise"}, "no module, weight or input has such a path", "layers.*.mlp.down_proj"),
        ({"proj": "rowwise"}, "no module, weight or input has such a path", "_proj"),
        ({"up_proj": "columnwise"}, "no such style", "colwise"),
        ({"up_proj": ["tp"]}, "2 dims, but the placement has 1", ""),
        ({"up_proj": ["tq", ""]}, "no axis tq", ""),
        ({"up_proj": 1}, "expected a style", "colwise"),
        ({"mlp": "colwise"}, "has no layer or weight to split", "inside it"),
        ({"up_proj": "colwise", "0.mlp.up_proj": "rowwise"}, "contradict each other", ""),
        ({"up_proj": "colwise", "up_proj.weight": ["", "tp"]}, "contradict each other", ""),
        ({"version": 2, "up_proj": "colwise"}, "newer lower-model", "upgrade"),
        ({"version": 1}, "no entry", "colwise"),
    ],
)
def test_a_mistake_in_a_plan_is_named(plan, message, hint):
    with pytest.raises(BadInput, match=message) as caught:
        shard(fixtures.path("llama"), "tp2", plan)
    assert hint in caught.value.hint


@pytest.mark.parametrize("mesh", ["2", "tp", "tp0", "tp2+tp2", "dp2tp2", "tp99999", None])
def test_a_bad_mesh_is_refused(mesh):
    with pytest.raises(BadInput, match="mesh"):
        shard(fixtures.path("llama"), mesh, "auto")


def test_an_axis_on_which_nothing_is_split_is_a_warning():
    (warning,) = shard(fixtures.path("llama"), "dp4", "auto").warnings
    assert "nothing is split on the axis dp" in warning and "dynamic batch" in warning
