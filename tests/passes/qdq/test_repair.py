"""Repairs are judged by stock PyTorch against the eager model, and by XNNPACK, which refuses what the findings name."""

import json

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import fixtures
from lowering.errors import CannotLower
from lowering.ir import storage
from lowering.ir.types import DType
from lowering.passes.qdq.sites import Grid, cover
from tests.judge import judge_module, run_stock
from tests.programs import Function, command, command_json, export, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")
Q = torch.ops.quantized_decomposed
IMPORTS = ("torch.ao.quantization.fx._decomposed",)


def pair(x, scale, zero=0, low=-128, high=127, dtype=torch.int8):
    params = scale, zero, low, high, dtype
    return Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *params), *params)


def run(path, *args):
    return run_stock(path, [(args, {})], IMPORTS)[0][0]


def repair(function, *args, options="", **buffers):
    module = Function(function, **buffers)
    report = lower(export(module, args, "in.pt2"), "out.pt2", f"qdq:mode=repair{options}", verify=True)
    return module, report.passes[0].changes


MOVES = {
    "transpose": lambda x: pair(pair(x, 0.01).transpose(1, 2), 0.02, 5),
    "slice": lambda x: pair(pair(x, 0.02)[:, 1:].reshape(2, -1), 0.011),
    "cat": lambda x: pair(torch.cat([pair(x, 0.01), pair(x.sin(), 0.008).flip(1)], 1), 0.03, -9),
    "pool": lambda x: pair(F.max_pool2d(pair(x, 0.01), 2), 0.015),
}


@pytest.mark.parametrize("name", MOVES)
def test_moved_values_share_parameters_at_the_cost_that_is_reported(name):
    x = torch.rand(2, 4, 6) * 2 - 1
    module, changes = repair(MOVES[name], x)
    assert lower("in.pt2", "found.pt2", "qdq").passes[0].changes.counts["findings"] > 0
    assert changes.counts["findings"] == 0 and changes.fidelity == "lossy"
    scales = {node.arg("scale") for node in storage.load("out.pt2").graph if "quantize" in node.op}
    assert len(scales) == 1
    assert (run("out.pt2", x) - module(x)).abs().max() <= scales.pop() + 0.005 + 1e-6
    assert max(entry["steps"] for entry in changes.data["repairs"]) > 0.5


@pytest.mark.parametrize("name", MOVES)
def test_requantizing_keeps_every_bit(name):
    module, changes = repair(MOVES[name], torch.randn(2, 4, 6), options=",requantize")
    assert changes.counts["findings"] == 0 and changes.fidelity != "lossy"
    judge_module("out.pt2", module, (torch.randn(2, 4, 6),), imports=IMPORTS, atol=0, rtol=0)


@given(st.lists(st.tuples(st.floats(1e-3, 10), st.integers(-200, 200)), min_size=1, max_size=4))
def test_a_shared_grid_clips_nothing_and_is_nearly_the_finest(parts):
    grids = [Grid(scale, zero, -128, 127, DType.int8) for scale, zero in parts]
    shared, ends = cover(grids), [0, *(end for grid in grids for end in grid.span)]
    assert -128 <= shared.zero_point <= 127
    assert shared.span[0] <= min(ends) + 1e-9 and shared.span[1] >= max(ends) - 1e-9
    assert shared.scale <= (max(ends) - min(ends)) / 254 * (1 + 1e-9)


def test_stored_codes_are_rounded_again():
    def join(self, x):
        return pair(
            torch.cat([Q.dequantize_per_tensor(self.codes, 0.01, 0, -128, 127, torch.int8), pair(x, 0.04)]), 0.04
        )

    x = torch.randn(3, 4)
    module, changes = repair(join, x, codes=torch.randint(-128, 128, (1, 4), dtype=torch.int8))
    assert changes.counts["findings"] == 0
    assert (run("out.pt2", x) - module(x)).abs().max() <= 0.04 + 1e-6


def test_a_pair_that_repeats_the_one_before_it_goes():
    module, _ = repair(lambda x: pair(pair(pair(x, 0.1), 0.1), 0.1).sin(), torch.randn(5))
    assert len(ops_of("out.pt2")) == 3
    judge_module("out.pt2", module, (torch.randn(5),), imports=IMPORTS, atol=0, rtol=0)


def test_a_zero_point_out_of_range_is_brought_in():
    x = torch.rand(50) + 1
    module, changes = repair(lambda x: pair(x, 0.01, -200), x)
    assert changes.counts["findings"] == 0
    assert (run("out.pt2", x) - module(x)).abs().max() <= 0.013


def test_a_zero_scale_is_mended_over_stored_codes_and_refused_for_an_activation():
    def multiply(self, x):
        return F.linear(x, Q.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, -128, 127, torch.int8))

    buffers = dict(codes=torch.full((3, 4), 7, dtype=torch.int8), scales=torch.tensor([0.1, 0, 0.2]))
    module, changes = repair(multiply, torch.randn(2, 4), **buffers, zeros=torch.tensor([0, 3, 0]))
    assert changes.counts["findings"] == 0
    judge_module("out.pt2", module, (torch.randn(2, 4),), imports=IMPORTS, atol=0, rtol=0)
    with pytest.raises(CannotLower, match="cannot repair 1 finding"):
        repair(lambda x: pair(x, -0.5), torch.randn(3))


def test_findings_are_obstacles_until_they_are_gone():
    export(MOVES["cat"], [torch.randn(2, 4, 6)], "in.pt2")
    lower("in.pt2", "annotated.pt2", "qdq")
    assert "-p qdq:mode=repair" in command("inspect", "annotated.pt2").stdout
    command("run", "annotated.pt2", "-o", "out.pt2", "--require", "clean-qdq", status=3)
    command("run", "annotated.pt2", "-o", "out.pt2", "--require", "clean-qdq", "-p", "qdq:mode=repair")
    assert command_json("inspect", "out.pt2")["obstacles"]["items"] == []


def test_fake_quantization_has_records_and_becomes_real():
    def layer(self, x):
        weight = torch.fake_quantize_per_channel_affine(self.weight, self.scales, self.zeros, 0, -127, 127)
        return F.linear(torch.fake_quantize_per_tensor_affine(x, 0.03, 120, 0, 255), weight)

    buffers = dict(weight=torch.randn(3, 4), scales=torch.rand(3) / 50 + 0.01, zeros=torch.zeros(3, dtype=torch.int32))
    module, changes = repair(layer, torch.randn(2, 4), **buffers)
    before = lower("in.pt2", "found.pt2", "qdq").passes[0].changes.counts
    assert (before["quantized_ops"], before["findings"], changes.counts["findings"]) == (1, 2, 0)
    assert torch.int8 in {weight.dtype for weight in torch.export.load("out.pt2").state_dict.values()}
    judge_module("out.pt2", module, (torch.randn(2, 4),), imports=IMPORTS)


def test_a_model_that_was_prepared_for_training_is_converted():
    source = fixtures.path("q_block_trained")
    changes = lower(source, "out.pt2", "qdq:mode=repair,requantize").passes[0].changes
    assert changes.counts["findings"] == 0 and not any("fake_quant" in op for op in ops_of("out.pt2"))
    x = torch.randn(2, 8, 32)
    torch.testing.assert_close(run("out.pt2", x), run(source, x))


def test_the_affine_ops_of_pt2e_quant_get_records_and_todays_names():
    import zipfile

    source = fixtures.path("q_affine_block")
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("in.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, data.replace(b"ops.torchao.", b"ops.pt2e_quant.") if name.endswith(".json") else data)
    report = lower("in.pt2", "out.pt2", "qdq", verify=True)
    assert report.passes[0].changes.counts == lower(source, "same.pt2", "qdq").passes[0].changes.counts
    assert ops_of("out.pt2") == ops_of(source)


def test_tensor_subclasses_are_named_with_the_way_to_unwrap_them():
    told = command("inspect", fixtures.path("q_block_subclassed"), "--qparams").stdout
    assert "unwrap_tensor_subclass" in told and "float islands" not in told


def test_projections_that_choose_their_scale_alike_are_no_requantize_points():
    def project(x, y):
        params = *Q.choose_qparams.tensor(y, -128, 127, 1e-5, torch.int8), -128, 127, torch.int8
        return Q.dequantize_per_tensor.tensor(Q.quantize_per_tensor.tensor(x, *params), *params).sin()

    def count(function):
        return lower(export(function, [torch.randn(4)], "in.pt2"), "out.pt2", "qdq").passes[0].changes.counts

    assert count(lambda x: (project(x, x), project(x, x)))["requantize_points"] == 0
    assert count(lambda x: (project(x, x), project(x, x * 2)))["requantize_points"] == 1


def test_xnnpack_takes_the_class_token_after_repair():
    report = command_json("run", fixtures.path("class_token_cat"), "-o", "out.pte", "--verify")
    assert "qdq" in [step["name"] for step in report["passes"]]


def test_the_listing_fits_80_columns_and_names_frozen_weights(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    source = fixtures.path("q_llama_static")
    told = command("inspect", source, "--qparams").stdout
    assert "_frozen_param" not in told
    rows = [line.split() for line in told.splitlines() if line.lstrip().startswith("q_proj.weight ")]
    assert len(rows) == 2 and all(row[1] == "int8," and row[-1] == "0" for row in rows)
    assert "q_proj.weight" in command("weights", source, "-o", "out.safetensors").stdout


def test_diff_sums_up_changed_scales():
    for name, scale in (("a.pt2", 0.1), ("b.pt2", 0.25)):
        export(lambda x, scale=scale: pair(pair(x, scale).sin(), 0.5).cos(), [torch.ones(3)], name)
    found = json.loads(command("diff", "a.pt2", "b.pt2", "--json", status=1).stdout)
    assert [(entry["before"], entry["after"]) for entry in found["scales"]] == [("0.1", "0.25")]
    assert found["hunks"] == []
