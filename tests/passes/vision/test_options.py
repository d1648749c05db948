"""Which inputs `vision` binds, and `grid=` with its refusals, on a small tower that reads every grid tensor."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from transformers import vision_utils

import fixtures
from lowering.errors import BadInput, CannotLower
from tests.judge import judge
from tests.passes.vision.checks import assert_static, inputs, judge_tower, ops, zoo_tower
from tests.programs import command, export, lower

WIDE, TALL = [[1, 6, 10]], [[1, 10, 6]]


def tensors_of(rows):
    """By transformers, for merge 2, a window of 8 pixels, patches of 2 and a table of 5 by 5."""
    grid = torch.tensor(rows)
    window_index, cu_window_seqlens = vision_utils.get_vision_window_index(grid, 2, 8, 2)
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(grid, 5, "bilinear", True, 2)
    return dict(
        grid_thw=grid,
        position_ids=vision_utils.get_vision_position_ids(grid, 2),
        window_index=window_index,
        cu_window_seqlens=cu_window_seqlens,
        bilinear_indices=indices.T.contiguous(),
        bilinear_weights=weights.T.contiguous(),
    )


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(25, 8))

    def forward(self, pixel_values, **given):
        x = pixel_values + (self.table[given["bilinear_indices"]] * given["bilinear_weights"][..., None]).sum(0)
        x = x * given["position_ids"].repeat(1, 4).cos()
        x = x.view(-1, 4, 8)[given["window_index"]].view(1, -1, 8)
        parts = x.split(given["cu_window_seqlens"].diff().tolist(), 1)
        x = torch.cat([(part @ part.transpose(1, 2)).softmax(-1) @ part for part in parts], 1)
        return x * given["gain"] if "gain" in given else x


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    model = Tower()
    model.path = export(
        model, (torch.randn(60, 8),), tmp_path_factory.mktemp("tower") / "in.pt2", kwargs=tensors_of(WIDE)
    )
    return model


def judge_grid(path, model, rows, **changed):
    assert_static(path)
    x = torch.randn(int(torch.tensor(rows).prod(1).sum()), 8)
    judge(path, [((x,), {})], [model(x, **tensors_of(rows) | changed).detach()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes", ["", ",merge=2,window=8,patch=2,side=5", ",config={}"])
def test_another_grid_is_computed_with_the_sizes_given_or_those_of_the_samples(tower, tmp_path, sizes):
    config = dict(spatial_merge_size=2, window_size=8, patch_size=2, num_position_embeddings=25)
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": config}))
    lower(tower.path, tmp_path / "out.pt2", "vision:grid=1x10x6" + sizes.format(tmp_path / "config.json"), verify=True)
    judge_grid(tmp_path / "out.pt2", tower, TALL)


@pytest.mark.parametrize("name", ["qwen2_5_vl_pre", "qwen3_vl_pre", "kimi_k25_pre"])
@pytest.mark.sweep
def test_a_real_tower_takes_another_grid(tmp_path, name):
    lower(fixtures.path(name), tmp_path / "out.pt2", "vision:grid=1x10x6+2x4x4")
    judge_tower(tmp_path / "out.pt2", *zoo_tower(name), [[1, 10, 6], [2, 4, 4]])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ("grid=1x8x8", CannotLower, "64 patches, but pixel_values has 60 rows"),
        ("grid=1x2x30", CannotLower, "count of windows is 6, and the grid's 8"),
        ("grid=1x6x6+1x4x6", CannotLower, "count of images is 1, and the grid's 2"),
        ("grid=1x5x12", BadInput, "does not divide by the merge size 2"),
        ("grid=1x10x6,side=4", CannotLower, "cannot compute bilinear_indices, bilinear_weights"),
        ("grid=1x10x6,window=12,patch=2", CannotLower, "cannot compute window_index, cu_window_seqlens"),
        ("grid=ten", BadInput, "is not a grid"),
        ("window=8", BadInput, "needs the patch size"),
        ("keep=windows_index", BadInput, "window_index"),
        ("bind=window_index,keep=window_index", BadInput, "both bind and keep"),
    ],
)
def test_what_the_program_cannot_take_is_refused(tower, tmp_path, options, error, words):
    with pytest.raises(error) as refusal:
        lower(tower.path, tmp_path / "out.pt2", f"vision:{options}")
    assert words in str(refusal.value) and not (tmp_path / "out.pt2").exists()


def test_a_misfit_is_named_before_the_sizes_that_a_small_sample_leaves_open(tmp_path):
    source = export(Tower(), (torch.randn(16, 8),), tmp_path / "in.pt2", kwargs=tensors_of([[1, 4, 4]]))
    with pytest.raises(CannotLower, match="256 patches, but pixel_values has 16 rows"):
        lower(source, tmp_path / "out.pt2", "vision:grid=1x16x16")


def test_a_tower_that_computes_its_own_tensors_takes_another_grid_unless_an_assert_fails(tmp_path):
    source, out = fixtures.path("qwen2_vl_grid_draft"), tmp_path / "out.pt2"
    lower(source, out, "vision:grid=1x10x6+2x2x8")
    judge_tower(out, *zoo_tower("qwen2_vl_grid_draft"), [[1, 10, 6], [2, 2, 8]])
    with pytest.raises(CannotLower, match="(?s)an assert of the program fails.*divide by the merge size"):
        lower(source, out, "vision:grid=1x5x12+2x4x4")


def test_a_static_program_refuses_another_grid(tower, tmp_path):
    lower(tower.path, tmp_path / "once.pt2", "vision")
    result = command("run", tmp_path / "once.pt2", "-o", tmp_path / "twice.pt2", "-p", "vision:grid=1x10x6", status=3)
    assert "already static for the grid 1x6x10" in result.stderr


def test_a_program_that_never_reads_its_grid_refuses_another(tmp_path):
    class Baked(Tower):
        def forward(self, pixel_values, grid_thw):
            return pixel_values * self.positions

    model = Baked()
    model.register_buffer("positions", tensors_of(WIDE)["position_ids"].repeat(1, 4).cos())
    source = export(model, (torch.randn(60, 8), torch.tensor(WIDE)), tmp_path / "in.pt2")
    with pytest.raises(CannotLower, match="reads neither grid_thw"):
        lower(source, tmp_path / "out.pt2", "vision:grid=1x10x6")


def test_supplied_tensors_are_used_as_given_but_half_a_pair_is_not(tower, tmp_path):
    positions, order = torch.randint(9, (60, 2)), torch.randperm(15)
    save_file({"position_ids": positions, "window_index": order}, tmp_path / "given.safetensors")
    report = lower(tower.path, tmp_path / "out.pt2", f"vision:grid=1x10x6,inputs={tmp_path}/given.safetensors")
    assert "window_index is not used" in report.passes[0].changes.warnings[0]
    judge_grid(tmp_path / "out.pt2", tower, TALL, position_ids=positions)


def test_the_file_of_the_grid_command_gives_the_grid(tower, tmp_path):
    command("grid", "1x10x6", "--window", 8, "--patch", 2, "--side", 5, "-o", tmp_path / "grid.safetensors")
    lower(tower.path, tmp_path / "out.pt2", f"vision:inputs={tmp_path}/grid.safetensors")
    judge_grid(tmp_path / "out.pt2", tower, TALL)


def test_bind_adds_to_the_bound_inputs_and_keep_takes_from_them(tmp_path):
    model, x, given = Tower(), torch.randn(60, 8), {**tensors_of(WIDE), "gain": torch.randn(60, 1)}
    source, out = export(model, (x,), tmp_path / "in.pt2", kwargs=given), tmp_path / "out.pt2"
    assert "gain stays an input" in lower(source, out, "vision").passes[0].changes.warnings[0]
    assert inputs(out) == ["pixel_values", "gain"]
    lower(source, out, "vision:bind=gain,keep=position_ids")
    other = {"position_ids": torch.randint(9, (60, 2))}
    judge(out, [((x,), other)], [model(x, **given | other).detach()], atol=1e-4, rtol=1e-4)
    with pytest.raises(CannotLower, match="cannot compute gain for the grid 1x10x6"):
        lower(source, out, "vision:bind=gain,grid=1x10x6")


class Positional(nn.Module):
    """Its inputs' names say nothing."""

    def forward(self, a, b, c, d):
        parts = (a * d.repeat(1, 4).sin()).split(c.diff().tolist())
        return torch.cat([part - part.mean(0) for part in parts])


def test_dynamic_sizes_take_any_grid_and_inputs_are_known_by_their_values(tmp_path):
    def arguments(rows):
        grid = torch.tensor(rows)
        made = vision_utils.get_vision_cu_seqlens(grid), vision_utils.get_vision_position_ids(grid, 2)
        return torch.randn(int(grid.prod(1).sum()), 8), grid, *made

    dynamic = ({0: Dim.DYNAMIC}, None, None, {0: Dim.DYNAMIC})
    source = export(Positional(), arguments([[1, 6, 10], [1, 4, 4]]), tmp_path / "in.pt2", dynamic=dynamic)
    lower(source, tmp_path / "out.pt2", "vision:grid=1x12x8+1x2x6", verify=True)
    assert_static(tmp_path / "out.pt2")
    other = arguments([[1, 12, 8], [1, 2, 6]])
    judge(tmp_path / "out.pt2", [(other[:1], {})], [Positional()(*other)])


def test_a_block_mask_that_is_filled_in_a_loop_becomes_static_but_is_not_stored(tmp_path):
    class Masked(nn.Module):
        def forward(self, pixel_values, grid_thw):
            bounds = F.pad(grid_thw.prod(1).cumsum(0), (1, 0)).tolist()
            mask = torch.full((1, len(pixel_values), len(pixel_values)), -1e9)
            for start, end in zip(bounds, bounds[1:], strict=False):
                mask[..., start:end, start:end] = 0
            return F.scaled_dot_product_attention(*[pixel_values[None]] * 3, mask)

    x, grid = torch.randn(512, 8), [[1, 16, 24], [1, 8, 16]]
    source = export(Masked(), (x, torch.tensor(grid)), tmp_path / "in.pt2")
    lower(source, tmp_path / "out.pt2", "vision")
    judge_tower(tmp_path / "out.pt2", Masked(), x, grid)
    assert ops(tmp_path / "out.pt2")["full"] and (tmp_path / "out.pt2").stat().st_size < 512 * 512
