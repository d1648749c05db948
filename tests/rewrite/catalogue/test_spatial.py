"""The rules for resizing, sampling, windows, pooling, convolutions, padding, recurrent layers, norms and attention."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from lowering.errors import CannotLower
from tests.rewrite.catalogue.checks import check_opinfo, check_rule, legalized, ops_in

aten = torch.ops.aten
IMAGE = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}


def ops(*names):
    """A name with {} stands for the ops of one to three axes."""
    every = {name.format(rank) for name in names for rank in (1, 2, 3)}
    return "+".join(f"aten.{name}" for name in sorted(every) if hasattr(aten, name))


RESIZING = ops(
    *("upsample_nearest{}d", "_upsample_nearest_exact{}d", "upsample_linear1d", "upsample_bilinear2d"),
    *("upsample_trilinear3d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    "_upsample_lanczos2d_aa",
)
AVERAGES = ops("avg_pool{}d", "adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
MAXIMA = ops("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
CONVOLUTIONS = ops("conv{}d", "conv_transpose{}d", "convolution", "_convolution_mode")
PADS = ops("pad", "_pad_enum", "constant_pad_nd", "reflection_pad{}d", "replication_pad{}d")
SAMPLING = ops("grid_sampler", "grid_sampler_{}d")
ATTENTION = ops("scaled_dot_product_attention")
STRIDED = ops("as_strided", "as_strided_copy") + "+prims.as_strided"

OPINFOS = {
    **{f"nn.functional.interpolate.{mode}": RESIZING for mode in ("nearest", "nearest-exact", "linear", "bilinear")},
    **{f"nn.functional.interpolate.{mode}": RESIZING for mode in ("bicubic", "trilinear")},
    "nn.functional.interpolate.area": AVERAGES,
    "_upsample_bilinear2d_aa": RESIZING,
    "nn.functional.grid_sample": SAMPLING,
    "unfold": ops("unfold"),
    "nn.functional.unfold": ops("im2col"),
    **{name: ops(name) for name in ("as_strided", "as_strided_copy", "as_strided_scatter")},
    **{f"nn.functional.{name}": ops(name) for name in ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")},
    **{f"nn.functional.{kind}avg_pool{rank}d": AVERAGES for kind in ("", "adaptive_") for rank in (1, 2, 3)},
    **{f"nn.functional.{kind}max_pool{rank}d": MAXIMA for kind in ("", "adaptive_") for rank in (1, 2, 3)},
    "nn.functional.max_unpool2d": ops("max_unpool{}d"),
    **{f"nn.functional.conv{kind}{rank}d": CONVOLUTIONS for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **{f"nn.functional.pad.{mode}": PADS for mode in ("constant", "reflect", "replicate", "circular")},
    "nn.functional.pad.replicate_negative": PADS,
    "nn.functional.layer_norm": ops("layer_norm", "native_layer_norm"),
    "nn.functional.group_norm": ops("group_norm", "native_group_norm"),
    "nn.functional.rms_norm": ops("rms_norm"),
}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def highest_rank(program):
    return max(node.meta["val"].dim() for node in program.graph.nodes if torch.is_tensor(node.meta.get("val")))


@pytest.mark.parametrize("name", OPINFOS)
@pytest.mark.sweep
def test_opinfo(name):
    check_opinfo(name, without=OPINFOS[name], count=3, rtol=1e-4, atol=2e-3 if "conv" in name else 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bicubic"},
        {"mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_resizing_keeps_dynamic_sizes(options):
    def model(x):
        return F.interpolate(x, (5, 9), **options)

    calls = [(randn(1, 2, *size),) for size in ((7, 6), (23, 4), (5, 9))]
    check_rule(model, *calls, without=RESIZING, dynamic=[IMAGE])


def test_resizing_by_a_factor_that_keeps_the_size():
    def model(x):
        modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
        modes += [{"mode": mode, "antialias": True} for mode in ("bilinear", "lanczos")]
        return [F.interpolate(x, scale_factor=(1.1, 0.45), **options) for options in modes]

    check_rule(model, (randn(1, 2, 7, 11),), without=RESIZING)


def test_an_infinity_stays_in_its_windows():
    def model(x):
        resized = F.interpolate(x, (5, 5), mode="bilinear"), F.interpolate(x, (4, 4), mode="bilinear", antialias=True)
        return *resized, F.adaptive_avg_pool2d(x, 5)

    x = randn(1, 1, 12, 12)
    x[0, 0, 5, 6] = math.inf
    check_rule(model, (x,), without=f"{RESIZING}+{AVERAGES}")


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_outside_the_image(padding):
    def model(x, grid):
        modes = [("bilinear", False), ("nearest", True), ("bicubic", True)]
        return [F.grid_sample(x, grid, mode, padding, align) for mode, align in modes]

    program = check_rule(model, (randn(2, 3, 4, 5), 2 * randn(2, 3, 6, 2)), without=SAMPLING)
    assert highest_rank(program) == 4


def test_an_affine_warp_keeps_dynamic_sizes():
    def model(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, [2, 3, 4, 3], False), "bilinear", "reflection", False)

    calls = [(randn(2, 3, *size), randn(2, 2, 3)) for size in ((4, 5), (7, 3))]
    check_rule(model, *calls, without=f"{SAMPLING}+aten.affine_grid_generator", dynamic=[IMAGE, None], atol=1e-4)


def test_affine_grid_of_a_volume():
    def model(theta):
        return [F.affine_grid(theta, [2, 1, 3, 2, 4], align) for align in (True, False)]

    check_rule(model, (randn(2, 3, 4),), without="aten.affine_grid_generator")


def test_unfold_of_a_dynamic_length():
    def model(x):
        return x.unfold(1, 4, 2) + 1, x.unfold(1, 3, 3) + 1

    check_rule(model, (randn(2, 13, 3),), (randn(2, 18, 3),), without="aten.unfold", dynamic=[{1: Dim.DYNAMIC}])


def test_overlapping_patches_are_added():
    def model(x, frames):
        images = F.fold(x, (5, 6), (2, 3), (2, 1), (1, 0), (1, 2)), F.fold(x[0], (4, 15), (2, 3), 1, 0, (2, 3))
        return *images, aten.unfold_backward(frames, [2, 10, 3], 1, 5, 2)

    program = check_rule(model, (randn(2, 12, 10), randn(2, 3, 3, 5)), without=ops("col2im", "unfold_backward"))
    assert highest_rank(program) == 4


def test_as_strided_follows_the_recorded_layout():
    def model(x):
        y = x + 1
        views = y.t().as_strided((3, 2, 6), (6, 6, 1)), y[1:].as_strided((2, 2), (1, 7), 8)
        return [view * 2 for view in (*views, y[:, ::2].as_strided((2, 3), (12, 2)))]

    check_rule(model, (randn(4, 6),), without=STRIDED)


def test_as_strided_of_as_strided_reads_the_first_memory():
    def model(x):
        return (x + 1).as_strided((3, 4), (2, 1)).t().as_strided((2, 2), (3, 1), 1) * 2

    check_rule(model, (randn(12),), without=STRIDED)


def test_as_strided_outside_its_operand_is_refused():
    with pytest.raises(CannotLower, match="cannot be made legal"):
        legalized(lambda x: (x + 1)[2:].as_strided((3,), (1,), 0) * 2, (randn(6),), f"without={STRIDED}")


def test_max_pooling_finds_the_same_ties_and_nans():
    def model(x):
        return F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.adaptive_max_pool2d(x, (4, 3), True)

    x = randn(3, 7, 8).round()
    x[1], x[2, 2:4, 1:3] = -math.inf, math.nan
    check_rule(model, (x,), without=MAXIMA)


def test_pooling_keeps_dynamic_sizes():
    def model(x):
        return F.adaptive_avg_pool2d(x, (3, 2)), F.avg_pool2d(x, 3, 2, 1, True, False), F.max_pool2d(x, 2)

    check_rule(model, (randn(1, 2, 8, 7),), (randn(1, 2, 5, 12),), without=f"{AVERAGES}+{MAXIMA}", dynamic=[IMAGE])


def test_other_ranks_are_pooled_as_images():
    def model(x):
        rows = F.max_pool1d(x[0, 0], 3, 2, 1, ceil_mode=True), F.avg_pool1d(x[0, 0, 0], 2)
        return *rows, F.max_pool3d(x, (2, 3, 2), 2, 1, 2), F.avg_pool3d(x[0], 3, 2, 1, True, False)

    without = ops("max_pool1d", "max_pool3d", "avg_pool1d", "avg_pool3d")
    found = ops_in(check_rule(model, (randn(2, 2, 5, 6, 7),), without=without))
    assert {"aten.max_pool2d", "aten.avg_pool2d"} <= found and "aten.index_select" not in found


@pytest.mark.parametrize(
    ("layer", "shape", "op"),
    [
        (lambda: nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 1), (1, 0, 2), (2, 1, 1), 2), (2, 4, 7, 4, 5), "aten.conv2d"),
        (lambda: nn.Conv3d(3, 4, 2, 2), (2, 3, 5, 4, 4), "aten.conv2d"),
        (lambda: nn.Conv3d(3, 4, (2, 3, 3), (2, 3, 3)), (5, 3, 2, 3, 3), "aten.linear"),
        (lambda: nn.Conv1d(4, 4, 4, padding="same", groups=4), (2, 4, 9), "aten.conv2d"),
        (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2, dilation=2), (2, 4, 5), "aten.conv_transpose2d"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_other_ranks_take_one_op(layer, shape, op):
    calls = (randn(*shape),), (randn(3, *shape[1:]),)
    without = ops("conv1d", "conv3d", "conv_transpose1d", "convolution")
    program = check_rule(layer(), *calls, without=without, dynamic=({0: Dim.DYNAMIC},))
    assert [str(node.target).startswith(f"{op}.") for node in program.graph.nodes].count(True) == 1


def test_convolutions_by_products_keep_a_dynamic_length():
    model = nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), nn.ConvTranspose1d(4, 2, 4, 2, 1, 1))
    check_rule(model, (randn(2, 2, 9),), (randn(2, 2, 14),), without=CONVOLUTIONS, dynamic=({2: Dim.DYNAMIC},))


def test_padding_keeps_dynamic_sizes():
    def model(x):
        return [F.pad(x, (2, -1, 1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")]

    check_rule(model, (randn(1, 2, 5, 6),), (randn(1, 2, 8, 7),), without=PADS, dynamic=[IMAGE])


@pytest.mark.parametrize(
    ("layer", "shape", "op"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, batch_first=True), (2, 2, 3), "lstm"),
        (lambda: nn.LSTM(3, 4, bias=False, proj_size=2), (3, 3), "lstm"),
        (lambda: nn.GRU(3, 4, bidirectional=True), (3, 2, 3), "gru"),
        (lambda: nn.RNN(3, 4, 2, nonlinearity="relu", bias=False), (3, 2, 3), "rnn_relu"),
        (lambda: nn.LSTMCell(3, 4), (2, 3), "lstm_cell"),
        (lambda: nn.GRUCell(3, 4), (2, 3), "gru_cell"),
        (lambda: nn.RNNCell(3, 4), (2, 3), "rnn_tanh_cell"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recurrent_layers(layer, shape, op):
    check_rule(layer(), (randn(*shape),), without=ops(op))


def test_norms_of_channels():
    def model(x, weight, bias, variance):
        return (
            F.batch_norm(x, bias, variance, weight, bias),
            F.batch_norm(x, None, None, weight, None, training=True),
            F.instance_norm(x, None, None, weight, bias),
            F.instance_norm(x, bias, variance, use_input_stats=False),
            F.local_response_norm(x, 2),
            torch._weight_norm(x, weight.reshape(1, 3, 1, 1), 1),
        )

    names = "batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "instance_norm"
    without = ops(*names, "_weight_norm", "_weight_norm_interface", "avg_pool3d", "var_mean", "var")
    check_rule(model, (randn(2, 3, 4, 5), randn(3), randn(3) + 1, randn(3).exp()), without=without)


def test_attention_gives_zeros_for_a_row_that_sees_nothing():
    def model(q, k, v, seen):
        bias = torch.where(seen, q[0, 0, :, :1], -math.inf)
        options = {"attn_mask": seen}, {"attn_mask": bias, "scale": 0.3}, {"is_causal": True}
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **option) for option in options]

    def call(length):
        seen = randn(length, 5) > 0
        seen[1] = False
        return randn(2, 4, length, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 6), seen

    length = Dim("length")
    program = check_rule(model, call(3), call(7), without=ATTENTION, dynamic=[{2: length}, None, None, {0: length}])
    assert highest_rank(program) == 4
