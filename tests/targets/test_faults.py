"""Calls that a table takes and its back end does not. After `--target` they work in its stock converter."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from lowering.errors import CannotLower
from lowering.targets import reading, spelling
from tests.programs import export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")
JUDGE = """
import sys, torch
from surveys import stock
run, (args, wanted) = stock.prepare(sys.argv[1]), torch.load(sys.argv[3])
print("verdict:", stock.attempt(run, sys.argv[2], args, wanted))
"""


def hide_first_row(x, filler):
    return torch.where(torch.arange(4).unsqueeze(1) > x[0, 0, 0] * 0, x[0, 0], filler)


def attend_with_a_blind_row(x):
    """With a float mask, a bool one, and grouped keys."""
    mask, attend = hide_first_row(x, torch.full((), -math.inf)), functional.scaled_dot_product_attention
    grouped = attend(x.repeat(1, 2, 1, 1), x, x, mask, enable_gqa=True)
    return torch.cat([attend(x, x, x, mask), attend(x, x, x, mask > -9), grouped], 1)


# Each takes a tensor of [2, 3, 4, 4].
CALLS = {
    "onnx": [
        lambda x: x[0, 0, 0, :2] + torch.arange(0.1, -7.9, -4.0),
        lambda x: functional.avg_pool3d(x[None], 2, divisor_override=3),
        lambda x: x.histc(3),
        lambda x: (x.relu() + 1e-10).log() + (x.relu().amin() - 1e-9).neg().log(),
        lambda x: functional.rms_norm(x * 1e-5, [4], eps=1e-8),
        lambda x: (x[0, 0, 0].sign() * 999_000).unsqueeze(1).mul(torch.arange(64.0).div(-7).exp()).sin(),
        lambda x: x[:, :1].squeeze((1, 2)),
        lambda x: functional.pad(x, (5, -4, -4, 3), "replicate"),
        lambda x: functional.conv_transpose2d(x, x[:, :, :2, :2].transpose(0, 1), output_padding=1, dilation=2),
        lambda x: x.sum().prod(0),
    ],
    "executorch": [
        lambda x: (x[0, 0] > 0).float().nonzero(),
        lambda x: (x[0] > 9).float().nonzero(),
        lambda x: x.log_softmax(1, dtype=torch.float64),
        lambda x: x[0, 0].matrix_exp(),
        lambda x: functional.group_norm(y := x.transpose(1, 2).reshape(2, 4, 3, 2, 2), 2) + y,
        lambda x: functional.group_norm(y := x[0].transpose(1, 2), 2) + y.erf(),
        lambda x: x.scatter(0, (x > 0).int()[:1], -x[:1]),
    ],
    "litert": [
        lambda x: hide_first_row(x, torch.tensor(-math.inf)),
        lambda x: hide_first_row(x, torch.tensor(-math.inf)).argmax(1),
        lambda x: torch.ops.aten._safe_softmax(hide_first_row(x, -math.inf), 1),
        lambda x: functional.interpolate(x, scale_factor=0.5),
        lambda x: functional.conv3d(x[None], x[:, None, None, 0, :2, :2], groups=2),
        lambda x: functional.grid_sample(x, x[..., :2], padding_mode="reflection", align_corners=False),
        lambda x: x.float_power(2).softmax(1).float(),
        lambda x: torch.cat([2 - x[0].mT, torch.tensor(2.0) / (x[1].abs() + 1).mT]),
        lambda x: functional.avg_pool2d(functional.pad(x[0], (1, 1, 1, 1), "reflect"), 2),
        lambda x: x[None].pow(2).sum() + x[0].topk(2, 0).values,
        lambda x: x[0, :1].repeat(4, 1, 1).mT + (x[1, :1].expand(4, 4, 4) * 1).mT,
        lambda x: x[0, :, :, :1].expand(3, 4, 4).permute(0, 2, 1) + x[1],
        lambda x: x[0] @ x[1, :, :1].expand_as(x[0]).clone().float().mT,
        lambda x: x[:1, :1, None].expand(2, 5, 3, 4, 4).movedim(1, 2).transpose(0, 3) * 2,
        attend_with_a_blind_row,
    ],
    "openvino": [
        lambda x: x[0, 0, 0, :2] + torch.arange(0.1, -7.9, -4.0),
        lambda x: torch.cdist(x, x + 1, p=1),
        lambda x: (x * 3).long().logsumexp(1) + (x > 0).max(),
        lambda x: hide_first_row(x, -math.inf).amax(1),
        lambda x: hide_first_row(x, torch.tensor(math.inf)).amin(1),
        lambda x: hide_first_row(x, math.nan).T.nanmedian(1).values,
        lambda x: torch.stack([x.var(), x.var(correction=0.5), x.norm(), x.norm(0), x.sum().tile(())]),
        lambda x: functional.group_norm(x.flatten(1), 2),
        lambda x: torch.einsum("bii->bi", x[0]),
        lambda x: functional.scaled_dot_product_attention(x[0, 0], x[0, 1], x[0, 2]),
        lambda x: x[:, :1].squeeze((1, 2)),
        attend_with_a_blind_row,
        lambda x: torch.zeros(2, 3, 2).select_scatter(x[..., 0, 0], 2, 0).select_scatter(x[..., 0, 1], 2, 1),
    ],
    "coreml": [
        lambda x: functional.logsigmoid(x).clamp_min(0),
        lambda x: x[0, 0].tile(2, 1, 2),
        lambda x: functional.pixel_shuffle(functional.avg_pool2d(x[0].transpose(0, 1), 2), 2),
        lambda x: x.scatter(0, (x > 0).long(), 1) + (x > 1).scatter(0, (x > 0).long(), True),
        lambda x: x.long().cos() + x.gather(0, x.long().clamp(torch.full((), 0), torch.full((), 1))),
        lambda x: torch.arange(4, dtype=torch.float32).expand(2, 4).select_scatter(x[0, 0, 0], 0, 1),
        lambda x: x.flatten().t().roll(3),
        lambda x: functional.adaptive_max_pool2d(x, 1),
        lambda x: functional.rms_norm(x, [4], x[0, 0, 0]),
        lambda x: functional.conv2d(x, x[:, :, :2, :2], dilation=2),
        lambda x: x[0, 0].scatter_add(1, (x[0, 0, :2] > 0).long(), x[0, 1, :2]),
        lambda x: functional.max_pool3d(x[None], 2, dilation=2),
    ],
}


def check(backend, function, *shapes):
    """It is exported on one draw of inputs, and judged on another."""
    torch.manual_seed(0)
    sample, other = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    lower(export(function, sample, "in.pt2"), "out.pt2", target=reading.find(backend))
    torch.save((other, function(*other)), "call.pt")
    line = [sys.executable, "-c", JUDGE, backend, Path("out.pt2").resolve(), Path("call.pt").resolve()]
    judged = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "verdict: ok" in judged.stdout, judged.stdout[-600:] + judged.stderr[-600:]


@pytest.mark.parametrize("backend", reading.BUILT_IN)
def test_calls_with_known_faults_work_after_lowering(backend):
    check(backend, lambda x: [call(x) for call in CALLS[backend]], (2, 3, 4, 4))


# Each keeps the shape of a tensor of [4, 4, 4, 4]. With equal sizes, a mistaken axis is no error.
BETWEEN_CONVOLUTIONS = [
    lambda x: 1 - x.sigmoid(),
    lambda x: torch.ones_like(x) - x,
    lambda x: torch.arange(4.0) / (x * x + 1),
    lambda x: (x * x + 1).reciprocal(),
    lambda x: x * x.mean((2, 3), keepdim=True).expand_as(x),
    functional.normalize,
    lambda x: x[:, :1] + torch.zeros(4, 4, 4, 4),
    lambda x: torch.ones(4, 1, 1) * x[:, :1],
    lambda x: torch.zeros(4, 4, 4, 4).copy_(x[:, :1]),
    lambda x: x[:, :1].repeat_interleave(4, 1).transpose(1, 3),
    lambda x: x[:, :1, None].expand(4, 1, 4, 4, 4).flatten(1, 2).transpose(1, 3),
    lambda x: x.chunk(1)[0],
    lambda x: x[:, :, :2].repeat(1, 1, 2, 1),
    lambda x: x.topk(4).values,
    lambda x: x.flip(1, 3),
    lambda x: x[:, torch.arange(4).flip(0).unsqueeze(1), torch.arange(4)],
    lambda x: x.select_scatter(x[:, 0] * 3, 2, 1),
]


def test_litert_is_right_where_it_puts_channels_last():
    def run(x):
        kernel = torch.arange(16.0).sin().view(4, 4, 1, 1)
        inputs = (functional.conv2d(x * scale, kernel) for scale in range(1, 99))
        return [functional.conv2d(call(next(inputs)), kernel) for call in BETWEEN_CONVOLUTIONS]

    check("litert", run, (4, 4, 4, 4))


def test_litert_expands_a_table_that_was_filled_in_place():
    def run(x):
        table = torch.zeros(4, 4)
        table[:, :2] = x[:, :2]
        return table[None].expand(4, 4, 4).transpose(0, 2)

    check("litert", run, (4, 4))


def test_litert_is_given_expansions_by_dynamic_sizes():
    class Spread(torch.nn.Module):
        def forward(self, x, y):
            return x[:, None].expand(-1, y.shape[0], -1), x.repeat(y.shape[0], 2), x.mT.reciprocal()

    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    torch.export.save(
        torch.export.export(Spread(), (torch.randn(3, 4), torch.randn(5)), None, dynamic_shapes=shapes), "in.pt2"
    )
    lower("in.pt2", "out.pt2", target=reading.find("litert"))
    args = torch.randn(6, 4), torch.randn(2)
    torch.testing.assert_close(torch.export.load("out.pt2").module()(*args), Spread()(*args))


def test_arithmetic_that_openvino_fuses_into_a_reduction_is_right():
    def pool(x):
        return x.mean(1) / 3.7, x.amax(1, True) / torch.tensor(0.1), torch.arange(16.0) * x.sum(2)

    check("openvino", pool, (2, 16, 32))


def test_an_attention_that_openvino_fuses_keeps_its_expanded_mask():
    def attend(x, noise):
        query, key, value = ((x * factor).view(2, -1, 4, 8).transpose(1, 2) for factor in (0.5, 2, 3))
        scores = query @ key.transpose(2, 3)
        scores = scores.masked_fill((noise > 0).view(2, 1, 1, -1).expand_as(scores), torch.finfo().min)
        return (scores.softmax(-1) @ value).transpose(1, 2).reshape(2, -1, 32)

    check("openvino", attend, (2, 16, 32), (2, 16))


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.randn(4, 4, 3), persistent=False)

    def forward(self, x):
        return functional.conv1d(x, self.taps)


def test_executorch_convolves_with_weights_from_outside_the_state_dict():
    check("executorch", Filter(), (1, 4, 16))


def test_executorch_convolves_with_a_folded_table_and_clamps_the_result():
    def run(x):
        spectrum = x.stft(16, 4, window=torch.hann_window(16), return_complex=True).abs()
        return spectrum, functional.conv2d(x.view(1, 4, 4, 4), torch.ones(4, 4, 3, 3)).clamp(min=0.2)

    check("executorch", run, (1, 64))


@pytest.mark.parametrize("backend", reading.BUILT_IN)
def test_the_bans_are_spelt_as_a_target_file_must_spell_them(backend):
    bans = reading.find(backend).bans
    assert bans and tuple(spelling.read_ban(str(ban)) for ban in bans) == bans


def test_a_write_to_an_input_is_refused_where_only_buffers_can_be_written():
    export(lambda x: x.add_(1) * 2, [torch.randn(3)], "in.pt2")
    with pytest.raises(CannotLower, match="coreml writes only to buffers, and a call writes to args_0"):
        lower("in.pt2", "out.pt2", target=reading.find("coreml"))


def test_a_target_that_lists_an_op_anew_lifts_its_bans():
    Path("newer.toml").write_text('extends = "openvino"\nops = ["cdist", "squeeze"]')
    lifted = {ban.op for ban in set(reading.find("openvino").bans) - set(reading.find("newer.toml").bans)}
    assert lifted == {"aten.cdist", "aten.squeeze.dim", "aten.squeeze.dims"}
