"""Batched attention and the linear patch embedding, on small functions that spell them in different ways."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.judge import judge_module
from tests.passes.vision.checks import ops
from tests.programs import Function, export, lower

LENGTHS = [4, 2, 4, 3, 2, 4]  # three lengths, out of order
SDPA = "scaled_dot_product_attention"


@pytest.fixture
def lowered(tmp_path):
    """The ops after the pass, once the result is judged on another input."""

    def run(model, shape, *other_shapes, **options):
        module = model if isinstance(model, nn.Module) else Function(model)
        source = export(module, (torch.randn(shape),), tmp_path / "in.pt2", **options)
        lower(source, tmp_path / "out.pt2", "vision")
        judge_module(tmp_path / "out.pt2", module, *((torch.randn(size),) for size in (shape, *other_shapes)))
        return ops(tmp_path / "out.pt2")

    return run


def eager(q, k, v):
    return (q @ k.transpose(-1, -2) * 0.5).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def segmented(attend):
    def function(x):
        q, k, v = (part.split(LENGTHS, -2) for part in x.unbind(0))
        return torch.cat([attend(*parts) for parts in zip(q, k, v, strict=True)], -2)

    return function


def attention_calls(found):
    return found[SDPA] + found["softmax"] + found["_softmax"]


ATTENTIONS = {
    "fused": F.scaled_dot_product_attention,
    "eager": eager,
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "grouped": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
    "capped": lambda q, k, v: (q @ k.mT).tanh().mul(3).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v),
    "masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.ones(q.shape[2], q.shape[2]).triu()),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_segments_take_one_call_for_each_length(lowered, name):
    assert attention_calls(lowered(segmented(ATTENTIONS[name]), (3, 1, 2, 19, 8))) == 3


@pytest.mark.parametrize("shape", [(3, 2, 19, 8), (3, 2, 3, 19, 8)], ids=["heads", "batch and heads"])
def test_segments_are_batched_in_any_layout(lowered, shape):
    assert attention_calls(lowered(segmented(eager), shape)) == 3


def test_segments_with_no_axis_before_the_sequence_stay_apart(lowered):
    assert attention_calls(lowered(segmented(eager), (3, 19, 8))) == len(LENGTHS)


def test_a_decomposed_program_stays_core_aten(lowered, tmp_path):
    found = lowered(segmented(F.scaled_dot_product_attention), (3, 1, 2, 19, 8), decompose=True)
    assert attention_calls(found) == 3
    nodes = torch.export.load(tmp_path / "out.pt2").graph.nodes
    assert all(torch.Tag.core in node.target.tags for node in nodes if isinstance(node.target, torch._ops.OpOverload))


def test_segments_that_are_sliced_with_the_sequence_first_are_batched(lowered):
    def function(x):
        starts = [0, 4, 6, 10, 13, 15, 19]
        parts = [x[:, a:b].transpose(1, 2) for a, b in zip(starts, starts[1:], strict=False)]
        return torch.cat([F.scaled_dot_product_attention(*part).transpose(0, 1) for part in parts]).view(19, -1)

    assert attention_calls(lowered(function, (3, 19, 2, 8))) == 3


def test_segments_that_differ_in_more_than_their_data_stay_apart(lowered):
    def function(x):
        parts = zip(*(part.chunk(4, 2) for part in x), (1.0, 1.0, 2.0, 3.0), strict=True)
        return torch.cat([F.scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v, scale in parts], 2)

    assert attention_calls(lowered(function, (3, 1, 2, 12, 8))) == 3


def test_a_softmax_over_the_first_axis_does_not_mix_segments(lowered):
    lowered(segmented(lambda q, k, v: (q @ k.transpose(-1, -2)).softmax(0) @ v), (3, 2, 19, 8))


def test_segments_whose_memory_is_written_between_them_stay_apart(lowered):
    def function(x):
        x, results = x.clone(), []
        for part in x.split(4, 2):
            results.append(F.scaled_dot_product_attention(part, part, part))
            x.mul_(2)
        return torch.cat(results, 2)

    assert attention_calls(lowered(function, (1, 2, 12, 8))) == 3


def test_attention_weights_that_are_returned_stay_right(lowered):
    def function(x):
        q, k, v = (part.split(LENGTHS, 2) for part in x)
        weights = [(a @ b.transpose(-1, -2)).softmax(-1) for a, b in zip(q, k, strict=True)]
        return torch.cat([a @ b for a, b in zip(weights, v, strict=True)], 2), weights

    lowered(function, (3, 1, 2, 19, 8))


class Embedding(nn.Module):
    def __init__(self, convolution, *patch):
        super().__init__()
        self.convolution, self.patch = convolution, patch

    def forward(self, x):
        return self.convolution(x.view(-1, *self.patch)).flatten(1)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_a_kernel_that_covers_its_input_becomes_a_linear_layer(lowered, bias, decompose):
    model = Embedding(nn.Conv3d(3, 5, 2, 2, bias=bias), 3, 2, 2, 2)
    found = lowered(model, (6, 24), (9, 24), decompose=decompose, dynamic=({0: Dim.DYNAMIC},))
    assert not found["conv3d"] + found["convolution"]


@pytest.mark.parametrize(
    "options", [dict(kernel_size=2), dict(kernel_size=4, padding=1), dict(kernel_size=4, groups=2)], ids=str
)
def test_other_convolutions_stay(lowered, options):
    assert lowered(Embedding(nn.Conv2d(2, 4, **options), 2, 4, 4), (3, 32))["conv2d"] == 1
