"""Integer weights are judged by stock PyTorch against the float model, and beside torchao's own rounding."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

from lowering.errors import BadInput
from tests.judge import run_stock
from tests.programs import convert, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder", "shared_children")
IMPORTS = ("torch.ao.quantization.fx._decomposed",)


def error_of(got, want):
    return float((got - want).norm() / want.norm())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(96, 64), nn.Conv1d(64, 64, 3, padding=1), nn.Linear(64, 96)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.mix(self.words(ids).mT).mT)


@pytest.mark.parametrize(
    ("options", "bits", "granularity"),
    [
        ("storage=int8", 8, PerAxis(0)),
        ("storage=int8,group=32", 8, PerGroup(32)),
        ("storage=int4", 4, PerGroup(32)),
        ("storage=int4,group=64", 4, PerGroup(64)),
        ("storage=int4,scale=channel", 4, PerAxis(0)),
    ],
)
@torch.no_grad()
def test_it_is_no_less_accurate_than_torchao(options, bits, granularity):
    layer, x = nn.Linear(128, 96, bias=False), torch.eye(128)
    layer.weight.normal_()
    lower(export(layer, [x], "in.pt2"), "out.pt2", f"cast:{options}", verify=True)
    theirs = copy.deepcopy(layer)
    quantize_(theirs, IntxWeightOnlyConfig(torch.int8 if bits == 8 else torch.int4, granularity))
    ((ours,),) = run_stock("out.pt2", [((x,), {})], IMPORTS)
    assert 0 < error_of(ours, layer(x)) <= error_of(theirs(x), layer(x))
    assert torch.export.load("out.pt2").state_dict["weight"].nbytes == 128 * 96 * bits // 8


@pytest.mark.parametrize(("storage", "most"), [("int8", 0.02), ("int4", 0.25)])
@torch.no_grad()
def test_tied_weights_stay_tied(storage, most):
    model, ids = Tied(), torch.randint(96, (2, 7))
    lower(export(model, [ids], "in.pt2"), "out.pt2", f"cast:storage={storage}", verify=True)
    weights = torch.export.load("out.pt2").state_dict
    assert weights["head.weight"].data_ptr() == weights["words.weight"].data_ptr()
    assert not weights["mix.weight"].is_floating_point()
    assert error_of(run_stock("out.pt2", [((ids,), {})], IMPORTS)[0][0], model(ids)) < most


def test_rows_that_the_group_does_not_divide_are_named():
    export(nn.Linear(45, 64), [torch.randn(2, 45)], "in.pt2")
    report = lower("in.pt2", "out.pt2", "cast:storage=int4", verify=True)
    assert "does not divide their rows" in report.passes[0].changes.warnings[0]


@torch.no_grad()
def test_a_row_of_zeros_stays_zero_and_a_weight_with_an_infinity_stays_float():
    model, x = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32)), torch.randn(2, 32)
    model[0].weight[3], model[1].weight[0, 0] = 0, torch.inf
    lower(export(model, [x], "in.pt2"), "out.pt2", "cast:storage=int8")
    weights = torch.export.load("out.pt2").state_dict
    assert not weights["0.weight"][3].any() and weights["0.weight_scale"].isfinite().all()
    assert torch.equal(weights["1.weight"], model[1].weight)


@pytest.mark.parametrize("options", ["group=32", "storage=int4,group=1", "storage=int8,scale=none"])
def test_options_that_do_not_go_together_are_refused(options):
    with pytest.raises(BadInput):
        lower("in.pt2", "out.pt2", f"cast:{options}")


@pytest.mark.parametrize("storage", ["int8", "int4"])
@pytest.mark.parametrize("suffix", ["pte", "onnx", "xml"])
@pytest.mark.sweep
def test_a_back_end_runs_it_and_keeps_it_small(empty_folder, suffix, storage):
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    export(model, [torch.randn(3, 256)], "in.pt2")
    assert convert("in.pt2", f"out.{suffix}", f"cast:storage={storage}", verify=True).verification
    size = sum(file.stat().st_size for file in empty_folder.glob("out.*"))
    is_packed = storage == "int4" and suffix != "xml"  # OpenVINO's converter gives each code a byte
    assert size < 2 * 256 * 512 * (0.85 if is_packed else 1.2)
