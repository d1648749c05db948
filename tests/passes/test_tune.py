"""Each quicker form is held against eager PyTorch, and must leave alone what only looks like its case."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fixtures
from tests.judge import judge_module
from tests.programs import Function, command, command_json, export, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")


def tune(model, *args, step="tune"):
    lower(export(model, args, "in.pt2"), "out.pt2", step, verify=True)
    judge_module("out.pt2", model, tuple(torch.randn_like(x) if x.is_floating_point() else x for x in args))
    return [op.split(".")[1] for op in ops_of("out.pt2")]


def normed(layer, norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return nn.Sequential(layer, norm).eval()


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "folds"),
    [
        (nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6), (2, 4, 5, 5), True),
        (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), (2, 4, 5), True),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4), True),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 6, 4), False),  # the norm is over another axis
        (nn.ConvTranspose2d(6, 6, 2), nn.BatchNorm2d(6), (2, 6, 3, 3), False),
    ],
)
def test_a_batch_norm_goes_into_its_layer(layer, norm, shape, folds):
    assert ("batch_norm" not in tune(normed(layer, norm), torch.randn(shape))) == folds


def test_equal_work_is_shared_unless_it_is_written_to_or_random():
    assert tune(lambda x: x.sin() * x.sin() + (x + 1) * (x + 1.5), torch.randn(3)).count("sin") == 1
    assert tune(lambda x: x.sin().add_(1) * x.sin(), torch.randn(3)).count("sin") == 2
    assert tune(lambda x: (torch.rand_like(x) != torch.rand_like(x)).any(), torch.randn(64)).count("rand_like") == 2


def test_transposes_cancel():
    ops = tune(lambda x: x.transpose(0, 2).permute(2, 1, 0).relu(), torch.randn(2, 3, 4))
    assert "transpose" not in ops and "permute" not in ops


@pytest.mark.parametrize(("order", "is_transpose"), [([0, 3, 1, 4, 2, 5], True), ([0, 3, 1, 4, 5, 2], False)])
def test_a_constant_permutation_becomes_a_transpose_where_it_is_one(order, is_transpose):
    model = Function(lambda self, x: x.index_select(1, self.order).relu(), order=torch.tensor(order))
    assert ("index_select" not in tune(model, torch.randn(2, 6))) == is_transpose


@pytest.mark.parametrize("target", ["executorch", "onnx"])
def test_attention_is_spelt_out_and_a_fully_masked_row_stays_zero(target):
    def attend(q, k, mask):
        k = k[:, :, None].expand(1, 2, 2, 5, 8).reshape(1, 4, 5, 8)
        return F.scaled_dot_product_attention(q, k, k, mask)

    mask = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    ops = tune(attend, torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), mask, step=f"tune:target={target}")
    assert "scaled_dot_product_attention" not in ops


MASKS = {
    "all true": (lambda q: (torch.arange(5) >= 0).expand(5, 5), True),
    "zeros": (lambda q: torch.zeros(5, 5), True),
    "causal": (lambda q: torch.ones(5, 5, dtype=torch.bool).tril(), False),
    "a bias": (lambda q: torch.arange(5.0).expand(5, 5), False),
    "computed": (lambda q: q[0, 0, :, :5] > -9, False),
    "written": (lambda q: (mask := torch.zeros(5, 5), mask[0].copy_(q[0, 0, 0, :5]))[0], False),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_mask_that_hides_nothing_is_dropped(name):
    make_mask, is_dropped = MASKS[name]
    ops = tune(lambda q: F.scaled_dot_product_attention(q, q, q, make_mask(q)), torch.randn(1, 2, 5, 8))
    assert (ops == ["scaled_dot_product_attention"]) == is_dropped


def count_left_by_xnnpack(path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(torch.export.load(path), partitioner=[XnnpackPartitioner()])
    names = [getattr(node.target, "__name__", "") for node in edge.exported_program().graph.nodes]
    return sum(name.startswith("aten.") and "expand" not in name for name in names)  # its own form of matmul has those


@pytest.mark.parametrize("name", ["vit", "llama"])
@pytest.mark.sweep
def test_the_count_of_nodes_off_the_delegate_is_that_of_its_partitioner(name):
    report = command_json("run", fixtures.path(name), "-o", "out.pt2", "--target", "executorch")
    fallen = report["target"]["off_delegate"]
    assert sum(entry["nodes"] for entry in fallen) == count_left_by_xnnpack("out.pt2")
    assert command_json("inspect", "out.pt2", "--target", "executorch")["target"]["off_delegate"] == fallen
    assert "off the delegate" in command("inspect", "out.pt2", "--target", "executorch").stdout
