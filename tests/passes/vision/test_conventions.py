"""What is known of each kind of tower, against the tensors that the tower's own code makes."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import vision_utils

import lowering
from lowering.authoring.grids import conventions
from lowering.bridge.towers import likely_pixels
from lowering.errors import BadInput
from tests.passes.vision import towers
from tests.programs import command, export, lower

GRID = torch.tensor([[1, 6, 10], [2, 8, 4]])
STILLS = torch.tensor([[1, 6, 10], [1, 8, 4]])
WITHOUT_CLIPS = ("glm4v", "glm4v_moe", "glm_image", "hunyuan_vl")
SIZES = {"dots3_note": {"pyramid_num_routed": [-1, -1], "adapter_in_dim": 32, "adapter_out_dim": 32}}
RESULTS = {
    "get_vision_cu_seqlens": ["cu_seqlens"],
    "get_vision_attention_seqlens": ["cu_seqlens"],
    "get_vision_position_ids": ["position_ids"],
    "get_vision_window_index": ["window_index", "cu_window_seqlens"],
    "get_vision_interpolation_indices_and_weights": ["interp_indices", "interp_weights"],
}
MODELS = Path(transformers.__file__).parent / "models"


def source_of(family):
    return (MODELS / family / f"modeling_{family}.py").read_text()


def small_tower(family):
    pattern = r"^class (\w*Vision(?:Model|Encoder|Transformer\w*))\(\w*PreTrainedModel\)"
    return towers.tower(family, re.findall(pattern, source_of(family), re.MULTILINE)[-1], **SIZES.get(family, {}))


def record_tensors(family, monkeypatch):
    """The grid tensors that the family's code makes from now on, by name."""
    module, made = importlib.import_module(f"transformers.models.{family}.modeling_{family}"), {}

    def spy_on(function):
        def spy(*args, **kwargs):
            result = getattr(vision_utils, function)(*args, **kwargs)
            made.update(zip(RESULTS[function], result if isinstance(result, tuple) else [result], strict=False))
            return result

        return spy

    for function in RESULTS.keys() & vars(module).keys():
        monkeypatch.setattr(module, function, spy_on(function))
    return made


@pytest.mark.parametrize("family", conventions.KNOWN)
def test_a_known_config_gives_the_tensors_that_its_tower_makes(family, tmp_path, monkeypatch):
    tower, made = small_tower(family), record_tensors(family, monkeypatch)
    merges = {"merge_sizes": torch.tensor([2, 2])} if family == "video_llama_3" else {}
    grid, errors = STILLS if family in WITHOUT_CLIPS else GRID, []
    for pixels in likely_pixels(tower, int(grid.prod(1).sum())):
        try:
            with torch.no_grad():
                tower(pixels, grid_thw=grid, **merges)
            break
        except (RuntimeError, ValueError, IndexError) as error:
            errors.append(error)
    else:
        pytest.fail(f"the tower takes none of the pixels: {errors}")
    tower.config.save_pretrained(tmp_path)
    ours = lowering.grid_tensors(grid, config=tmp_path, merge=merges.get("merge_sizes"))
    assert "cu_seqlens" in made
    torch.testing.assert_close({name: ours[name] for name in made}, made, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["Inkling2Config", "MiniCPMV4_6Config", "CLIPVisionConfig", "Step3p7Config"])
def test_the_config_of_another_tower_is_refused_whatever_sizes_are_given(name, tmp_path):
    getattr(transformers, name)().save_pretrained(tmp_path)
    with pytest.raises(BadInput, match="conventions of the tower of .* are not known"):
        lowering.grid_tensors(GRID, config=tmp_path, merge=2, side=32)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "muse_next", "patch_size": 14, "merge_size": 2},
        {"model_type": "qwen2_vl_next", "vision_config": {"spatial_merge_size": 2}},
        {"patch_size": 14, "merge_kernel_size": [2, 2], "pos_emb_height": 64},
    ],
)
def test_a_name_or_keys_like_those_of_a_known_tower_are_not_enough(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = command("grid", "1x4x4", "--config", tmp_path, "-o", tmp_path / "grid.safetensors", status=2)
    assert "are not known" in result.stderr and not (tmp_path / "grid.safetensors").exists()


def test_a_known_tower_is_found_inside_another_model_and_keeps_its_order(tmp_path):
    transformers.Glm46VConfig().save_pretrained(tmp_path)
    expected = vision_utils.get_vision_position_ids(GRID, 2)
    assert torch.equal(lowering.grid_tensors(GRID, config=tmp_path)["position_ids"], expected)
    transformers.PaddleOCRVLConfig().save_pretrained(tmp_path)
    expected = vision_utils.get_vision_position_ids(GRID, 1)
    assert torch.equal(lowering.grid_tensors(GRID, config=tmp_path, merge=2)["position_ids"], expected)


def without_samples(program, path):
    program.example_inputs = None
    torch.export.save(program, path)
    return path


class Positions(torch.nn.Module):
    """A tower's embeddings alone, with their grid tensors as inputs."""

    def __init__(self, embed):
        super().__init__()
        self.embed = embed

    def forward(self, pixel_values, grid_thw, interp_indices, interp_weights):
        return self.embed(pixel_values, grid_thw, interp_indices=interp_indices, interp_weights=interp_weights)


@pytest.mark.parametrize("has_samples", [True, False])
def test_the_pass_reads_a_table_as_muse_does_though_a_square_sample_does_not_show_it(tmp_path, has_samples):
    embed, square = small_tower("muse_glimmer").patch_embedder, torch.tensor([[1, 4, 4]])
    pixels = torch.randn(16, embed.patch_embedding.in_features)
    pair = vision_utils.get_vision_interpolation_indices_and_weights(square, 5, padding="zeros")
    source = export(Positions(embed), (pixels, square, *pair), tmp_path / "in.pt2")
    if not has_samples:
        without_samples(torch.export.load(source), source)
    lower(source, tmp_path / "out.pt2", "vision:grid=1x2x8,side=5,merge=1")
    lowered = torch.export.load(tmp_path / "out.pt2").module()
    torch.testing.assert_close(lowered(pixels), embed(pixels, torch.tensor([[1, 2, 8]])))


def test_with_no_samples_the_pass_refuses_a_tower_that_is_not_known(tmp_path):
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rotary = small_tower("inkling2").rotary_emb

        def forward(self, pixel_values, grid_thw, position_ids):
            return self.rotary(pixel_values, position_ids)

    arguments = (torch.randn(16, 8), torch.tensor([[1, 4, 4]]), torch.zeros(16, 2, dtype=torch.int64))
    source = without_samples(torch.export.export(Rotary(), arguments), tmp_path / "in.pt2")
    with pytest.raises(BadInput, match="the tower of inkling2 are not known"):
        lower(source, tmp_path / "out.pt2", "vision:grid=1x4x4,merge=2")
