"""Writes in place, through views and into buffers. Resharding copies, and a write to a copy would be lost."""

import random

import pytest
import torch
from torch import nn

from lowering import shard_tensor
from tests.passes.shard.checks import partition, simulate, split_dims
from tests.passes.shard.ranks import judge_module
from tests.programs import Function, export

TP = {"tp": 2}


def through_views(x, w):
    y = x @ shard_tensor(w, TP, [None, "tp"])
    y[:, :3].mul_(2)  # cuts across the split
    y.t()[5].zero_()
    z = x @ shard_tensor(w.sin(), TP, [None, "tp"])
    row = z[1]
    z[:2].add_(1)  # keeps the split
    summed = shard_tensor(x.cos(), TP, [None, "tp"]) @ w
    flat = summed.view(-1)
    flat[::3] = 7  # into a partial sum
    return y, z, row * 1, summed


def test_in_place_ops_on_views_reach_every_alias(tmp_path):
    args = torch.randn(4, 6), torch.randn(6, 8)
    partition(export(through_views, args, tmp_path / "a.pt2"), tmp_path / "ranks", verify=True)
    judge_module(tmp_path / "ranks", through_views, args)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)
        self.register_buffer("cache", torch.zeros(3, 6))

    def forward(self, x, position):
        self.cache.index_copy_(0, position, self.up(x))
        return self.down(self.cache.tanh())


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("stock", [True, False])
def test_a_split_cache_carries_over_between_calls(decompose, stock, tmp_path):
    model, calls = Cached(), [(torch.randn(1, 4), torch.tensor([at])) for at in range(3)]
    source = export(model, calls[0], tmp_path / "a.pt2", decompose=decompose)
    changes = partition(source, tmp_path / "ranks", "tp2", "auto", verify=True)
    assert split_dims(changes)["cache"] == 1
    judge_module(tmp_path / "ranks", model, *calls, stock=stock)


STEPS = [
    lambda x: x.t(),
    lambda x: x[:, 1:],
    lambda x: x[::2],
    lambda x: x.reshape(-1, x.shape[0]),
    lambda x: x.contiguous(),
    lambda x: x.chunk(2, 1)[-1],
    lambda x: x.detach(),
    lambda x: x.sin(),
    lambda x: x @ x.t() / 4,
    lambda x: x.softmax(0),
    lambda x: x.mul_(-1.5),
    lambda x: x.add_(x.sum(0) / 4),
    lambda x: x.cumsum_(1),
    lambda x: x[0].fill_(0.5)[None],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_of_views_and_writes(seed, tmp_path):
    def function(module, x):
        draw, values = random.Random(seed), [x.cos(), module.state]
        for _ in range(12):
            value = draw.choice(values[-3:] if draw.random() < 0.7 else values)
            values.append(draw.choice(STEPS)(value) if value.shape[1] > 1 else value.repeat(1, 4))
        return [value * 1 for value in values]

    x, state = torch.randn(6, 8), torch.randn(4, 6)
    source = export(Function(function, state=state.clone()), (x,), tmp_path / "a.pt2")
    expected = Function(function, state=state.clone())(x)
    for mesh, layout in [("a2", ["a", ""]), ("a3", ["", "a"]), ("a2+b2", ["a", "b"])]:
        torch.testing.assert_close(simulate(source, (x,), mesh, {"args_0": layout, "state": layout})[0], expected)
