"""The grid tensors, against transformers' own."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import vision_utils as theirs

import lowering
from lowering.authoring.grids import definitions
from lowering.authoring.grids.geometry import Geometry, read_grid
from lowering.errors import BadInput
from tests.programs import command, command_json

BLOCKS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=4)


def scaled(blocks, merges):
    return torch.tensor([(t, h * merge, w * merge) for (t, h, w), merge in zip(blocks, merges, strict=False)])


def assert_same(ours, expected):
    for name, tensor in expected.items():
        torch.testing.assert_close(torch.as_tensor(ours[name]), torch.as_tensor(tensor), atol=1e-6, rtol=0, msg=name)


def expected_of(grid, merge, window, patch, side):
    pairs = (
        theirs.get_vision_window_index(grid, merge, window, patch),
        theirs.get_vision_interpolation_indices_and_weights(grid, side, "bilinear", True, merge),
        theirs.get_vision_bilinear_indices_and_weights(grid, side, merge),
    )
    return {
        "cu_seqlens": theirs.get_vision_cu_seqlens(grid),
        "position_ids": theirs.get_vision_position_ids(grid, merge),
        **{
            name: tensor
            for names, pair in zip(definitions.PAIRS, pairs, strict=True)
            for name, tensor in zip(names, pair, strict=True)
        },
    }


@given(BLOCKS, st.integers(1, 4), st.integers(1, 9), st.integers(1, 16), st.integers(0, 3), st.integers(1, 70))
def test_the_tensors_equal_those_of_transformers(blocks, merge, span, patch, slack, side):
    grid, window = scaled(blocks, [merge] * 4), span * merge * patch + slack
    ours = lowering.grid_tensors(grid, merge=merge, window=window, patch=patch, side=side)
    expected = expected_of(grid, merge, window, patch, side)
    assert ours.keys() == expected.keys()
    assert_same(ours, expected)


@settings(max_examples=30)
@given(BLOCKS, st.lists(st.integers(1, 4), min_size=4, max_size=4))
def test_each_image_can_have_its_own_merge_size(blocks, merges):
    grid, merges = scaled(blocks, merges), torch.tensor(merges[: len(blocks)])
    assert_same(
        lowering.grid_tensors(grid, merge=merges), {"position_ids": theirs.get_vision_position_ids(grid, merges)}
    )


@settings(max_examples=60)
@given(BLOCKS, st.integers(1, 3), st.integers(1, 70), st.booleans(), st.booleans(), st.booleans())
def test_the_conventions_of_other_towers_equal_theirs(blocks, merge, side, bicubic, aligned, zeros):
    from transformers.models.kimi_k25 import modeling_kimi_k25 as kimi
    from transformers.models.muse_glimmer import modeling_muse_glimmer as muse

    grid = scaled(blocks, [merge] * 4)
    geometry = Geometry((merge,), None, None, side, bicubic, aligned, zeros, False, True, True, merge)
    families = definitions.standard, definitions.frames, definitions.pooling
    ours = {name: tensor for family in families for name, tensor in family(read_grid(grid), geometry).items()}
    mode, padding = "bicubic" if bicubic else "bilinear", "zeros" if zeros else "border"
    indices, weights = theirs.get_vision_interpolation_indices_and_weights(grid, side, mode, aligned, merge, padding)
    pooled = kimi.get_vision_temporal_merge_index(grid, merge, merge)
    expected = {
        "cu_seqlens": theirs.get_vision_cu_seqlens(grid, merge_temporal=True),
        "position_ids": theirs.get_vision_position_ids(grid, merge, include_temporal=True),
        "interp_indices": indices,
        "interp_weights": weights,
        "frame_index": kimi.get_vision_frame_index(grid),
        "pixel_shuffle_index": muse.get_vision_pixel_shuffle_index(grid, merge),
        **{f"temporal_merge_index.{at}": item for at, item in enumerate(pooled)},
    }
    assert_same(ours, expected)


def test_supplied_tensors_are_used_as_given_but_half_a_pair_is_not():
    sizes, mine = dict(merge=2, window=8, patch=2, side=5), torch.tensor([7])
    computed = lowering.grid_tensors("1x6x10", **sizes)
    supplied = dict(cu_seqlens=mine, window_index=mine, bilinear_indices=mine, bilinear_weights=mine, position_ids=None)
    mixed = lowering.grid_tensors("1x6x10", **sizes, **supplied)
    assert [name for name in mixed if mixed[name] is mine] == ["cu_seqlens", "bilinear_indices", "bilinear_weights"]
    assert torch.equal(mixed["window_index"], computed["window_index"])


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ("1x6x", {}, "not a grid"),
        ("1x0x4", {}, "below 1"),
        ("9x99999x99998", {}, "over 16,777,216 patches"),
        ([[1, 4.0, 4]], {}, "three whole numbers"),
        ("1x4x4+1x5x4", {}, "1x5x4 does not divide by the merge size 2"),
        ("1x4x4", {"merge": [2, 2]}, "2 merge sizes for the 1 images"),
        ("1x4x4", {"merge": 0}, "from 1 up"),
        ("1x4x4", {"window": 8}, "needs the patch size"),
        ("1x4x4", {"window": 8, "patch": 14}, "smaller than one merge block"),
        ("1x4x4", {"cu_seqlen": torch.ones(1)}, "did you mean cu_seqlens"),
    ],
)
def test_bad_grids_and_sizes_are_refused(grid, options, message):
    with pytest.raises(BadInput, match=message):
        lowering.grid_tensors(grid, **options)


def test_a_config_gives_the_sizes_and_the_conventions_of_its_tower(tmp_path):
    import transformers

    grid = torch.tensor([[2, 6, 10]])
    transformers.Kimi_K25Config().save_pretrained(tmp_path)
    indices, weights = theirs.get_vision_interpolation_indices_and_weights(grid, 64, "bicubic", False)
    expected = {"cu_seqlens": torch.tensor([0, 120]).int(), "interp_indices": indices, "interp_weights": weights}
    assert_same(lowering.grid_tensors(grid, config=tmp_path), expected)
    transformers.Qwen3VLConfig().save_pretrained(tmp_path)
    assert_same(lowering.grid_tensors(grid, config=tmp_path, window=64), expected_of(grid, 2, 64, 16, 48))
    for config, message in [
        ({"hidden_size": 8}, "no vision tower"),
        ({"patch_size": "14"}, "config.json:1: patch_size"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(BadInput, match=message):
            lowering.grid_tensors(grid, config=tmp_path)


def test_the_command_writes_the_same_file_from_flags_and_from_a_config(tmp_path):
    config = {"model_type": "qwen2_5_vl", "vision_config": {"spatial_merge_size": 2, "window_size": 8, "patch_size": 2}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    first, second, text = tmp_path / "a.safetensors", tmp_path / "b.safetensors", "1x6x10+2x4x4"
    shown = command("grid", text, "--merge", 2, "--window", 8, "--patch", 2, "--side", 5, "-o", first).stdout
    answer = command_json("grid", text, "--config", tmp_path / "config.json", "--side", 5, "-o", second)
    assert "92 patches" in shown and answer["tensors"]["window_index"] == {"dtype": "int64", "shape": [23]}
    assert first.read_bytes() == second.read_bytes()
    grid = torch.tensor([[1, 6, 10], [2, 4, 4]])
    assert_same(load_file(first), {"grid_thw": grid, **expected_of(grid, 2, 8, 2, 5)})
    assert "does not divide" in command("grid", "1x5x4", "--merge", 2, "-o", first, status=2).stderr
    assert first.read_bytes() == second.read_bytes()
