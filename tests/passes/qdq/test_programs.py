"""Programs that PT2E and torchao made, and random ones."""

from collections import Counter

import pytest
import torch
from torch import fx

import fixtures
import lowering
from tests.judge import judge, judge_module
from tests.passes.qdq import models
from tests.passes.qdq.truth import EXACT, assert_records_are_true, assert_round_trip, calls, is_qdq, numbers_of, run
from tests.programs import export, lower

QUANTIZED = [name for name in fixtures.names("quantized") if name.startswith("q_")]


def of_weights(program):
    """The names of the Q/DQ nodes that read a weight, or the Q of one."""
    stored = {*program.graph_signature.inputs_to_parameters, *program.graph_signature.inputs_to_buffers}
    names = []
    for node in calls(program):
        if is_qdq(node) and node.args[0].name in (*stored, *names):
            names.append(node.name)
    return names


@pytest.mark.parametrize("name", QUANTIZED)
def test_annotate_and_restore_are_bit_exact_and_fold_keeps_the_records(name, tmp_path):
    annotated, folded = assert_round_trip(fixtures.path(name), tmp_path)
    assert assert_records_are_true(annotated)["chain"] >= 4
    assert [node.name for node in calls(folded) if is_qdq(node)] == of_weights(annotated)
    before = {node.name: node for node in annotated.graph.nodes}
    for node in folded.graph.nodes:
        if node.name in before and not is_qdq(node):
            here, there = lowering.qparams(folded, node), lowering.qparams(annotated, before[node.name])
            assert numbers_of(here) == numbers_of(there)


def test_a_process_without_this_project_runs_the_restored_program_on_new_inputs(tmp_path):
    source, args = fixtures.path("q_cnn_per_channel"), (torch.randn(2, 3, 16, 16),)
    lower(source, tmp_path / "folded.pt2", "qdq:mode=fold")
    lower(tmp_path / "folded.pt2", tmp_path / "restored.pt2", "prune", "qdq:mode=restore")
    expected = torch.export.load(source).module()(*args)
    judge(tmp_path / "restored.pt2", [(args, {})], [expected], imports=[models.DECOMPOSED], **EXACT)


def test_a_frozen_weight_has_its_scales_as_a_tensor():
    program = lowering.lower(torch.export.load(fixtures.path("q_cnn_per_channel")), "qdq:mode=fold", "prune")
    convolution = next(node for node in calls(program) if "conv2d" in node.name)
    inputs = lowering.qparams(program, convolution).inputs
    weight = inputs["weight"].params
    assert (weight.dtype, weight.granularity, weight.axis) == (torch.int8, "channel", 0)
    torch.testing.assert_close(weight.scale, program.state_dict["_scale_0"], **EXACT)
    assert (inputs["input"].params.dtype, inputs["input"].params.zero_point) == (torch.uint8, 120)
    assert "bias" not in inputs
    stored = next(node for node in program.graph.nodes if node.name == "b__frozen_param0")
    torch.testing.assert_close(lowering.qparams(program, stored).output.scale, weight.scale, **EXACT)


def test_scales_computed_at_run_time_are_nodes_that_survive_fold_and_prune():
    program = lowering.lower(torch.export.load(fixtures.path("q_affine_block")), "qdq:mode=fold", "prune")
    linear = next(node for node in calls(program) if node.name == "linear")
    activation, weight = (lowering.qparams(program, linear).inputs[key].params for key in ("input", "weight"))
    assert (activation.granularity, activation.block_size) == ("token", (1, 1, 32))
    assert isinstance(activation.scale, fx.Node)
    assert run(program)[0].made[activation.scale].numel() == 2 * 8
    assert (weight.granularity, weight.block_size, weight.quant_min, weight.quant_max) == ("group", (1, 16), -8, 7)
    assert weight.scale.shape == weight.zero_point.shape == (96, 2)


def test_the_folded_program_is_the_float_one(tmp_path):
    def model(x, pair=models.pair):
        return pair(pair(x.sin(), 0.1).t().cos(), 0.3) + pair(x, 0.2).t()

    source = export(model, [torch.randn(4, 6)], tmp_path / "model.pt2")
    lower(source, tmp_path / "folded.pt2", "qdq:mode=fold")
    judge_module(tmp_path / "folded.pt2", lambda x: model(x, lambda x, scale: x), (torch.randn(4, 6),), **EXACT)


def test_every_record_of_a_random_graph_is_true(tmp_path):
    checked = Counter()
    for seed in range(24):
        torch.manual_seed(seed)
        source = export(models.RandomGraph(seed, steps=40), [torch.randn(4, 6, 8)], tmp_path / "model.pt2")
        args = (torch.randn(4, 6, 8) * 2,)
        if seed < 4:
            annotated, _ = assert_round_trip(source, tmp_path, args, after=["prune"] * (seed % 2))
        else:
            lower(source, tmp_path / "annotated.pt2", "qdq")
            annotated = torch.export.load(tmp_path / "annotated.pt2")
        checked += assert_records_are_true(annotated, args)
    kinds = [
        "chain",
        "requantized",
        *(f"inherited {granularity}" for granularity in ("tensor", "channel", "token", "block")),
    ]
    assert all(checked[kind] >= 5 for kind in kinds), checked
