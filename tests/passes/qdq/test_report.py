"""The report of the pass, and `inspect --qparams`."""

import math

import pytest
import torch

import fixtures
from tests.passes.qdq.models import dequantize, ops, pair, per_channel, quantize
from tests.programs import Function, command, command_json, export, lower


def changes_of(source, tmp_path, spelling="qdq"):
    return lower(source, tmp_path / "out.pt2", spelling).passes[0].changes


def test_each_finding_names_its_node_and_cause(tmp_path, x):
    def model(self, x):
        y, narrow = pair(x, 0.02), (0.1, 9, -8, 7, torch.int8)
        return (
            pair(y[:2], 0.3),
            pair(y.t(), 0.02, 5),
            pair(torch.cat([y, y]), 0.02, 0, torch.int16),
            torch.stack([y, pair(x.sin(), 0.3)]),
            pair(torch.cat([y, y], 1)[1:].view(-1), 0.02),  # in order
            dequantize(quantize(x.cos(), 0.02), 0.03),
            per_channel(x.exp(), self.scales, self.zeros, 0),
            ops.dequantize_per_tensor(ops.quantize_per_tensor(x.tan(), *narrow), *narrow),
            pair(x.abs(), math.inf),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
        )

    module = Function(model, scales=torch.tensor([0.1, 0, math.nan, 0.1]), zeros=torch.zeros(4, dtype=torch.int64))
    found = changes_of(export(module, [x], tmp_path / "model.pt2"), tmp_path).data["findings"]
    assert [(finding["kind"], finding["text"]) for finding in found] == [
        ("params_change", "the input and output of slice differ in scale"),
        ("params_change", "the input and output of t differ in zero point"),
        ("params_change", "the input and output of cat differ in dtype and range"),
        ("inputs_differ", "the inputs of stack differ in scale"),
        ("dq_mismatch", "the DQ disagrees with its Q in scale"),
        ("bad_scale", "scale 1 of 4 (and 1 more) is 0"),
        ("zero_point_out_of_range", "the zero point is 9, outside -8 to 7"),
        ("bad_scale", "the scale is inf"),
        ("not_converted", "it only simulates quantization"),
    ]
    assert [finding["node"] for finding in found[:4]] == ["slice_1", "t", "cat", "stack"]
    assert command_json("inspect", tmp_path / "out.pt2", "--qparams")["qdq"]["findings"] == found


def test_the_share_of_quantized_ops_and_the_float_islands(tmp_path, x):
    def model(x):
        y = pair(pair(x, 0.02) @ pair(x, 0.02).t(), 0.1)
        island = y.sin().t().exp().cos()
        return (pair(island, 0.1) + y).tanh()

    changes = changes_of(export(model, [x], tmp_path / "model.pt2"), tmp_path)
    assert "3 of 6 compute ops quantized (50%), and 1 of the 1 matrix products" in changes.summary
    assert [island["nodes"] for island in changes.data["float_islands"]] == [["exp", "cos"], ["tanh"]]


def test_each_requantize_point_has_its_whole_chain(tmp_path):
    points = changes_of(fixtures.path("q_chains"), tmp_path).data["requantize"]
    found = [
        (point["node"], point["source"], point["from"]["scale"], [step["scale"] for step in point["chain"]])
        for point in points
    ]
    assert found == [
        ("neg_4", "tanh", 0.01, [0.01, 0.3]),
        ("neg_7", "cos", 0.01, [0.3]),
        ("neg_10", "add", 0.02, [0.02, 0.5, 0.02]),
    ]


def test_unused_float_weights_are_those_that_prune_removes(tmp_path):
    report = lower(fixtures.path("q_llama_static"), tmp_path / "out.pt2", "qdq", "prune", "qdq")
    first, prune, second = (step.changes for step in report.passes)
    assert "71% of its tensor bytes; -p prune removes them" in first.summary
    assert first.counts["unused_float_bytes"] == prune.counts["bytes"]
    assert "unused" not in second.summary


def test_a_float_program_is_left_as_it_is(tmp_path):
    assert changes_of(fixtures.path("llama"), tmp_path, "qdq:mode=fold").summary == "found no quantize or dequantize op"


@pytest.mark.parametrize("name", ["q_cnn_per_channel", "q_affine_block"])
def test_inspect_lists_the_same_parameters_before_and_after_fold(name, tmp_path):
    lower(fixtures.path(name), tmp_path / "folded.pt2", "qdq:mode=fold")
    before, after = (
        command_json("inspect", path, "--qparams")["qdq"] for path in (fixtures.path(name), tmp_path / "folded.pt2")
    )
    assert (before.pop("records"), after.pop("records")) == ("none", "folded")
    assert before["tensors"]
    assert before == after


def test_inspect_gives_a_frozen_weight_its_module_and_scales():
    source = fixtures.path("q_cnn_per_channel")
    tensors = command_json("inspect", source, "--qparams")["qdq"]["tensors"]
    weights = {tensor["module"]: tensor for tensor in tensors if tensor["weight"]}
    assert list(weights) == ["stem", "first", "second", "left", "right", "head"]
    assert weights["head"]["params"]["scale"]["values"] == torch.export.load(source).state_dict["_scale_5"].tolist()
    rows = [line.split() for line in command("inspect", source, "--qparams").stdout.splitlines()]
    assert ["head.weight", "int8,", "axis", "0"] in [row[:4] for row in rows]


def test_a_listing_spells_each_record_in_one_line(tmp_path):
    lower(fixtures.path("q_chains"), tmp_path / "folded.pt2", "qdq:mode=fold")
    for words in (["inspect", "--graph"], ["diff", fixtures.path("q_chains")]):
        text = command(*words, tmp_path / "folded.pt2", status=int("diff" in words)).stdout
        assert "# qdq: self reads tanh requantized to int8(scale=0.01), then int8(scale=0.3)\n" in text
        assert "quant_min" not in text
