import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import fixtures
import lowering
from fixtures import zoo
from lowering.errors import BadInput
from lowering.ir.types import DType
from lowering.passes.cast import formats
from tests.blocks import Tied, Tower
from tests.judge import judge, judge_module, run_stock
from tests.programs import command, export, lower

STORAGES = ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16"]
EXACTLY = {"atol": 0, "rtol": 0}


def cast(source, *passes, **options):
    """The path of the result, and what the last pass said."""
    path = source.with_name("out.pt2")
    return path, lower(source, path, *passes, **options).passes[-1].changes


def narrow_in(path):
    return {name for name, weight in lowering.load(path).weights.items() if str(weight.type.dtype) in STORAGES}


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def rounded_by_channel(weight, axes=(0,)):
    """The definition of scale=channel."""
    peak = weight.abs().amax([at for at in range(weight.ndim) if at not in axes], keepdim=True)
    scale = peak / 448
    scale = torch.where(scale.double() * 448 > peak, scale.nextafter(torch.zeros(())), scale)  # rounded down
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("storage", STORAGES)
def test_numbers_round_as_in_pytorch(storage):
    """Every upper half of a float32, with the lower halves that make and break ties."""
    lower_halves = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    numbers = ((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] | lower_halves).ravel().view(np.float32)
    dtype = getattr(torch, storage)
    numbers = numbers[np.isfinite(numbers)]
    numbers = numbers[np.abs(numbers) <= torch.finfo(dtype).max]
    codes, expected = formats.encode(numbers, DType[storage]), torch.from_numpy(numbers).to(dtype)
    assert codes.tobytes() == expected.view(torch.uint8).numpy().tobytes()
    assert formats.decode(codes, DType[storage]).tobytes() == expected.float().numpy().tobytes()


@pytest.mark.parametrize("storage", STORAGES)
def test_unscaled_it_gives_the_bits_of_diffusers_layerwise_casting(tmp_path, storage):
    hooked, args, _, _ = zoo.REGISTRY["wan"]()
    hooked.enable_layerwise_casting(dtype := getattr(torch, storage), torch.float32)
    path = tmp_path / "out.pt2"
    lower(
        fixtures.path("wan"), path, f"cast:storage={storage},scale=none,skip=condition_embedder"
    )  # as Wan's class does
    assert narrow_in(path) == {name for name, parameter in hooked.named_parameters() if parameter.dtype == dtype}
    judge_module(path, hooked, args, **EXACTLY)


def gpt2_conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(6, 16)


LAYERS = {
    "linear": (lambda: nn.Linear(16, 6), (3, 16), (0,)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (3, 4, 5), (0,)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, groups=2, padding="same"), (3, 4, 5, 5), (0,)),
    "channels_last": (lambda: nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last), (3, 4, 5, 5), (0,)),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2), (3, 4, 3, 3, 3), (0,)),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 6, 3), (3, 4, 5), (1,)),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 6, 3, groups=2), (3, 4, 5, 5), (0, 1)),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 6, 2), (3, 4, 2, 2, 2), (1,)),
    "gpt2_conv1d": (gpt2_conv1d, (3, 16), (1,)),
    "embedding": (lambda: nn.Embedding(6, 16, padding_idx=None), None, (0,)),
}


@pytest.mark.parametrize("decompose", [False, True], ids=["default", "decomposed"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_output_channel_of_each_layer_gets_its_own_scale(tmp_path, layer, decompose):
    make, shape, axes = LAYERS[layer]
    model = nn.Sequential(make())
    weight = model[0].weight.data
    weight.movedim(axes[-1], -1).mul_(torch.logspace(-4, 4, weight.shape[axes[-1]]))
    x = torch.randn(shape) if shape else torch.tensor([[0, 5], [2, 1], [3, 3]])
    source = export(model, (x,), tmp_path / "in.pt2", dynamic=({0: Dim.DYNAMIC},), decompose=decompose)
    path, _ = cast(source, "cast")
    assert narrow_in(path) == {"0.weight"}
    weight.copy_(rounded_by_channel(weight, axes))
    judge_module(path, model, (x,), (x[:2],), **EXACTLY)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(2, 8, 12)), nn.Parameter(torch.randn(2, 8, 12))

    def forward(self, x):
        return sum(
            nn.functional.linear(hidden, self.down[at])
            for at, hidden in enumerate(torch.bmm(x.expand(2, -1, -1), self.up))
        )


class Indirect(nn.Module):
    """Weights that are sliced, stacked, or applied without a call of their layer."""

    def __init__(self):
        super().__init__()
        self.attention, self.experts, self.step = nn.MultiheadAttention(8, 2), Experts(), nn.Linear(8, 6)
        self.conv, self.table = nn.Conv1d(6, 6, 3, groups=6), nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        memory = x @ self.table
        y = self.step.weight @ self.experts(self.attention(x, memory, memory)[0]).T
        return nn.functional.conv1d(y, self.conv.weight.squeeze(1).unsqueeze(1), groups=6)


def test_sliced_and_stacked_weights_are_scaled_along_their_own_output_channels(tmp_path):
    model, x = Indirect(), torch.randn(5, 8)
    path, _ = cast(export(model, (x,), tmp_path / "in.pt2"), "cast")
    axes = dict.fromkeys(["attention.in_proj_weight", "attention.out_proj.weight", "step.weight", "conv.weight"], (0,))
    axes |= {"experts.up": (0, 2), "experts.down": (0, 1)}
    assert narrow_in(path) == set(axes)
    for name, channels in axes.items():
        model.get_parameter(name).data = rounded_by_channel(model.get_parameter(name).data, channels)
    judge_module(path, model, (x,), **EXACTLY)


def test_a_tensor_of_many_slabs_is_scaled_like_a_small_one(tmp_path):
    model = nn.Sequential(nn.Linear(301, 700), nn.Unflatten(1, (700, 1)), nn.ConvTranspose1d(700, 67, 3))
    x = torch.randn(2, 301)
    path, changes = cast(export(model, (x,), tmp_path / "in.pt2"), "cast")
    errors = {entry["weights"][0]: entry["error"] for entry in changes.data["cast"]}
    for at, axis in ((0, 0), (2, 1)):
        rounded = rounded_by_channel(weight := model[at].weight.data, (axis,))
        assert errors[f"{at}.weight"] == pytest.approx(relative_error(rounded, weight), rel=1e-3)
        weight.copy_(rounded)
    judge_module(path, model, (x,), **EXACTLY)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("storage", STORAGES[:2])
def test_the_program_computes_in_the_dtype_that_it_did(tmp_path, dtype, storage):
    model, x = Tower().to(dtype), torch.randn(9, 8, dtype=dtype)
    path, changes = cast(export(model, (x,), tmp_path / "in.pt2"), f"cast:storage={storage}")
    stored = torch.export.load(path).state_dict
    assert changes.counts["weights"] == 8
    for name in narrow_in(path):
        if stored[name].itemsize == 1:
            weight, restored = model.get_parameter(name), stored[name].data.to(dtype) * stored[f"{name}_scale"]
            assert relative_error(restored, weight.data) < torch.finfo(stored[name].dtype).eps / 2
            weight.data = restored
    judge_module(path, model, (x,), **EXACTLY)


def test_tied_weights_stay_tied_and_an_embedding_casts_only_its_rows(tmp_path):
    model, ids = Tied(), torch.randint(50, (2, 3))
    path, changes = cast(export(model, (ids,), tmp_path / "in.pt2"), "cast:skip=blocks")
    stock = torch.export.load(path)
    for name in ("weight", "weight_scale"):
        assert stock.state_dict[f"table.{name}"].data_ptr() == stock.state_dict[f"head.{name}"].data_ptr()
    casts = [node.meta["val"].shape for node in stock.graph.nodes if node.target == torch.ops.aten._to_copy.default]
    assert casts == [(2, 3, 16), (50, 16)]
    assert changes.counts["bytes_saved"] == 50 * 16 * 3 - 50 * 4
    model.table.weight.data = rounded_by_channel(model.table.weight.data)
    judge_module(path, model, (ids,), **EXACTLY)


def test_a_weight_tied_to_one_that_is_not_selected_stays_and_is_named(tmp_path):
    source = export(Tied(), (torch.randint(50, (2, 3)),), tmp_path / "in.pt2")
    path, changes = cast(source, "cast:only=head+blocks.0")
    assert narrow_in(path) == {"blocks.0.up.weight", "blocks.0.down.weight"}
    assert "tied to table.weight" in str(changes.left[0])


class Delicate(nn.Module):
    NAMES = ("proj_in", "patch_embed", "pos_embed", "norm_out", "middle", "proj_out")

    def __init__(self):
        super().__init__()
        for name in self.NAMES:
            self.add_module(name, nn.Linear(8, 8))
        self.blocks = nn.ModuleList([nn.ModuleDict({"proj_out": nn.Linear(8, 8)})])

    def forward(self, x):
        for name in self.NAMES:
            x = getattr(self, name)(x)
        return self.blocks[0].proj_out(x)


@pytest.mark.parametrize(
    "options, layers",
    [
        ("", ["middle", "blocks.0.proj_out"]),
        (":only=proj_in", ["proj_in"]),
        (":skip=blocks.*", ["middle"]),
        (":default_skip=false,skip=middle.weight", [*set(Delicate.NAMES) - {"middle"}, "blocks.0.proj_out"]),
    ],
)
def test_delicate_layers_are_skipped_unless_asked_for(tmp_path, options, layers):
    path, _ = cast(export(Delicate(), (torch.randn(1, 8),), tmp_path / "in.pt2"), f"cast{options}")
    assert narrow_in(path) == {f"{name}.weight" for name in layers}


@pytest.mark.parametrize(
    "number, options, why",
    [
        (500.0, "scale=none", "it holds 500, and float8_e4m3fn ends at 448"),
        (-1e5, "storage=float16", "it holds 100000, and float16 ends at 65504"),
        (float("inf"), "scale=channel", "infinity"),
        (float("nan"), "scale=none", "NaN"),
    ],
)
def test_a_weight_that_does_not_fit_stays_and_is_named(tmp_path, number, options, why):
    model = Tower()
    model.last.weight.data[1, 2] = number
    path, changes = cast(export(model, (torch.randn(1, 8),), tmp_path / "in.pt2"), f"cast:{options}")
    assert "first.weight" in narrow_in(path) and not {"last.weight", "last.bias"} & narrow_in(path)
    (problem,) = changes.left
    assert "last.weight stays float32" in str(problem) and why in str(problem)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("storage", STORAGES[:2])
def test_scales_keep_zero_tiny_and_huge_rows_finite(tmp_path, dtype, storage):
    model, limits = nn.Sequential(nn.Embedding(4, 32, dtype=dtype)), torch.finfo(dtype)
    peaks = torch.tensor([0, limits.tiny, 1, limits.max], dtype=torch.float64)
    model[0].weight.data = (peaks[:, None] * torch.linspace(-1, 1, 32).double()).to(dtype)
    path, changes = cast(export(model, (torch.arange(4),), tmp_path / "in.pt2"), f"cast:storage={storage}")
    ((rows,),) = run_stock(path, [((torch.arange(4),), {})])
    assert changes.counts["weights"] == 1 and rows.isfinite().all()
    assert ((rows.double() - model[0].weight.double()).abs().amax(1) <= peaks / 8).all()


def test_weights_that_vanish_are_announced_and_fail_verification(tmp_path):
    model = nn.Sequential(nn.Linear(16, 16, bias=False))
    model[0].weight.data *= 1e-4
    source = export(model, (torch.randn(4, 16) * 1e4,), tmp_path / "in.pt2")
    result = command("run", source, "-o", tmp_path / "out.pt2", "-p", "cast:scale=none", "--verify", status=1)
    assert "too small for float8_e4m3fn" in " ".join((result.stdout + result.stderr).split())
    assert not cast(source, "cast", verify=True)[1].warnings


def writing(self, x):
    with torch.no_grad():
        self.first.weight.mul_(1.001)
    return self.straight(x)


def in_regions(self, x):
    with torch.no_grad():
        x = self.blocks[0](self.first(x))
        with torch.autocast("cpu", torch.bfloat16):
            x = self.blocks[1](x).float()
    return self.last(torch.cond(x.sum() > 0, lambda y: self.blocks[2](y), lambda y: y * 2, (x,)))


def reading_weights(self, x):
    x = self.straight(x.to(self.first.weight.dtype).type_as(self.last.weight))
    return x @ self.last.weight.to(x.dtype), self.first.weight, self.blocks[0].up.weight[1:].view(-1).sum()


@pytest.mark.parametrize("body", [writing, in_regions, reading_weights])
def test_a_weight_may_be_written_read_directly_or_used_in_a_region(tmp_path, body):
    model, x = Tower(body), torch.randn(3, 8)
    source = export(copy.deepcopy(model), (x,), tmp_path / "in.pt2")
    path, _ = cast(source, "cast")
    layers = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    assert narrow_in(path) == layers - ({"first.weight"} if body is writing else set())
    model.load_state_dict(torch.export.load(source).state_dict)
    for name in narrow_in(path):
        model.get_parameter(name).data = rounded_by_channel(model.get_parameter(name).data)
    judge_module(path, model, (x,), (x + 9,), (x - 9,), **EXACTLY)


def test_casting_twice_changes_nothing_more(tmp_path):
    x = torch.randn(3, 8)
    once, _ = cast(export(Tower(), (x,), tmp_path / "in.pt2"), "cast")
    report = lower(once, tmp_path / "twice.pt2", "cast")
    assert report.passes[0].changes.warnings == ["no weight was cast"]
    judge(tmp_path / "twice.pt2", [((x,), {})], run_stock(once, [((x,), {})]), **EXACTLY)


def test_quantized_weights_are_left_alone_and_cast_goes_before_shard(tmp_path):
    lower(fixtures.path("q_llama_static"), tmp_path / "out.pt2", "cast")
    assert narrow_in(tmp_path / "out.pt2") == {"lm.model.embed_tokens.weight"}
    with pytest.raises(BadInput, match="put -p cast before -p shard"):
        lower(fixtures.path("gpt2"), tmp_path / "out.pt2", "shard:mesh=tp2,plan=auto", "cast")


def test_the_report_says_what_was_saved_and_what_it_cost(tmp_path):
    output = command("run", fixtures.path("gpt2"), "-o", tmp_path / "out.pt2", "-p", "cast", "--verify").stdout
    for words in ("lossy", "saved", "Worst layers", "skipped by default", "bound"):
        assert words in output


def test_pretrained_smollm2_in_float8_is_small_and_close(smollm2, tmp_path):
    source, path, (ids, expected) = fixtures.path("smollm2"), tmp_path / "out.pt2", smollm2
    changes = lower(source, path, "cast").passes[0].changes
    assert path.stat().st_size < 0.45 * source.stat().st_size
    ((logits,),) = run_stock(path, [((ids,), {})])
    assert 0 < relative_error(logits, expected) < min(0.1, changes.error_bound)
