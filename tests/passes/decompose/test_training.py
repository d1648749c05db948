"""Randomness and training behaviour survive. Under one seed, stock PyTorch draws the same from both files."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.programs import export, lower


def draw_twice(path, x):
    module = torch.export.load(path).module()
    torch.manual_seed(1)
    with torch.no_grad():
        return [module(x.clone()) for _ in range(2)], module.state_dict()


def assert_same_draws(model, x, folder, level="core", **options):
    source = export(model, [x.clone()], folder / "a.pt2")
    lower(source, folder / "b.pt2", f"decompose:to={level}", **options)
    torch.testing.assert_close(draw_twice(folder / "b.pt2", x), draw_twice(source, x))


@pytest.mark.parametrize(
    "layer, options",
    [
        (nn.LSTM, {"bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")
def test_a_recurrent_stack_in_training_drops_out_between_its_layers(layer, options, tmp_path):
    model = layer(4, 4, num_layers=3, dropout=0.5, **options)
    assert_same_draws(model, torch.randn(2, 3, 4), tmp_path, require=("core-aten",))


DRAWS = {
    "bernoulli_ at its default": lambda x: x.bernoulli_(0.5),
    "bernoulli_ of a mask": lambda x: (x > 0).bernoulli_(),
    "bernoulli_ by a tensor": lambda x: x.long().bernoulli_(x[0]),
    "normal_ through a view": lambda x: x[::2].t().normal_(),
    "uniform_": lambda x: x.uniform_(2, 3),
    "random_": lambda x: x.random_(5),
    "geometric_ of whole numbers": lambda x: x.long().geometric_(0.3),
    "rand into": lambda x: torch.rand(6, 6, out=x),
    "randn into": lambda x: torch.randn(6, 6, out=x),
    "randperm into a row": lambda x: torch.randperm(6, out=x[0]),
    "dropout in place": lambda x: F.dropout(x, 0.5, inplace=True),
    "channel dropout": lambda x: F.dropout1d(x, 0.5),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.5, training=True),
    "rrelu in place": lambda x: F.rrelu(x.sub_(1), training=True, inplace=True),
    "attention dropout": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5),
}


def test_random_ops_draw_what_they_drew(tmp_path):
    def function(x):
        operands = {name: x.clone() for name in DRAWS}
        return {name: (DRAWS[name](operand) + 0, operand) for name, operand in operands.items()}

    assert_same_draws(function, torch.rand(6, 6), tmp_path)


def test_ops_whose_pure_form_has_another_signature_are_made_functional(tmp_path):
    def function(x):
        x[0].polygamma_(1)
        torch.arange(0, 3, 0.5, out=x[1])
        torch.full((6,), 2, out=x[2])
        torch.eye(3, 6, out=x[3:])
        return x

    assert_same_draws(function, torch.rand(6, 6), tmp_path, "functional")


def test_instance_norm_in_training_updates_its_statistics(tmp_path):
    assert_same_draws(nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(2, 3, 4), tmp_path)


@pytest.mark.parametrize("spec", ["decompose", "prune"])
def test_uniform_at_its_defaults_loads_in_stock_pytorch_though_the_original_does_not(spec, tmp_path):
    def draw(x):
        return torch.empty_like(x).uniform_()

    x = torch.rand(6)
    lower(export(draw, [x], tmp_path / "a.pt2"), tmp_path / "b.pt2", spec)
    lowered = torch.export.load(tmp_path / "b.pt2").module()
    torch.manual_seed(0)
    expected = draw(x)
    torch.manual_seed(0)
    torch.testing.assert_close(lowered(x), expected)
