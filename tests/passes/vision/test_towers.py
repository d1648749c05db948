"""`lowering.export_tower` and then `vision`: on many towers, on real back ends, and whole models."""

from functools import partial

import pytest
import torch
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLModel, vision_utils

import fixtures
import lowering
from fixtures import zoo
from lowering.errors import BadInput, CannotLower
from tests import backends
from tests.judge import Rejected, judge, run_stock
from tests.passes.vision import towers
from tests.passes.vision.checks import inputs, judge_tower, ops
from tests.programs import export, lower

MIXED = [[1, 6, 10], [1, 4, 4], [1, 4, 4]]


def static(tower, grid, folder, **constants):
    """The lowered file, and the sample pixels."""
    program = lowering.export_tower(tower, grid, **constants)
    torch.export.save(program, folder / "in.pt2")
    lower(folder / "in.pt2", folder / "out.pt2", "vision")
    return folder / "out.pt2", program.example_inputs[0][0]


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("glm4v", "Glm4vVisionModel"),  # samples its position table with grid_sample
        ("cosmos3_edge", "Cosmos3EdgeVisionModel"),  # resizes it
        ("exaone4_5", "Exaone4_5_VisionModel"),  # has grouped keys and windows
        ("paddleocr_vl", "PaddleOCRVisionModel"),  # takes a batch of small images
    ],
)
def test_towers_outside_the_zoo_become_static(tmp_path, package, name):
    tower = towers.tower(package, name)
    out, pixels = static(tower, MIXED, tmp_path)
    judge_tower(out, tower, pixels, MIXED)
    assert not [op for op in ops(out) if op.startswith(("conv", "grid_sampler")) or "upsample" in op]


def test_a_tower_can_need_further_arguments(tmp_path):
    tower, merges = towers.tower("video_llama_3", "VideoLlama3VisionModel"), {"merge_sizes": torch.tensor([2, 1, 2])}
    with pytest.raises(BadInput, match="merge_sizes"):
        lowering.export_tower(tower, MIXED)
    out, pixels = static(tower, MIXED, tmp_path, **merges)
    assert "forward" not in vars(tower)
    judge_tower(out, tower, pixels, MIXED, **merges)


def test_a_grid_can_be_of_heights_and_widths_alone(tmp_path):
    class Rows(torch.nn.Module):
        def forward(self, pixel_values, grid_hws, merged_shape=(1, 1)):
            parts = pixel_values.split(grid_hws.prod(1).tolist())
            return torch.cat([part * width for part, width in zip(parts, grid_hws[:, 1], strict=True)])

    x = torch.randn(28, 4)
    source = export(Rows(), (x, torch.tensor([[2, 6], [4, 4]]), (1, 3)), tmp_path / "in.pt2")
    lower(source, tmp_path / "out.pt2", "vision")
    judge_tower(tmp_path / "out.pt2", Rows(), x, [[2, 6], [4, 4]])
    with pytest.raises(CannotLower, match="cannot compute merged_shape_0"):
        lower(source, tmp_path / "out.pt2", "vision:grid=6x2+4x4")
    torch.export.save(lowering.export_tower(Rows(), "6x2+4x4", x), source)
    lower(source, tmp_path / "out.pt2", "vision")
    judge_tower(tmp_path / "out.pt2", Rows(), x, [[6, 2], [4, 4]])


def assert_backends_match(path, x, expected):
    for runner in (backends.onnx_runner, backends.executorch_runner):
        torch.testing.assert_close(runner(path)(x), list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("grid", [[[1, 6, 10]], [[1, 8, 12], [1, 4, 6]]], ids=["6x10", "two images"])
@pytest.mark.parametrize("make", [towers.qwen2_5, partial(towers.qwen3, depth=1)], ids=["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.sweep
def test_onnx_runtime_and_executorch_match(tmp_path, make, grid):
    tower = make()
    out, pixels = static(tower, grid, tmp_path)
    x = torch.randn_like(pixels)
    with torch.no_grad():
        assert_backends_match(out, x, zoo.tensors_in(tower(x, torch.tensor(grid))))


def test_they_match_on_an_export_with_eager_attention_and_grid_tensors_too(tmp_path):
    lower(fixtures.path("qwen2_5_vl_pre"), tmp_path / "out.pt2", "vision")
    call = fixtures.references("qwen2_5_vl_pre")[1]
    assert_backends_match(tmp_path / "out.pt2", call["args"][0], call["outputs"])


def test_an_export_is_for_its_grid_alone_and_leaves_the_tower_as_it_was(tmp_path):
    tower = towers.qwen3(depth=1).train()
    _, pixels = static(tower, "1x6x10", tmp_path)
    assert tower.training and not tower._forward_hooks and not tower._forward_pre_hooks
    with pytest.raises(Rejected, match="exported for the grid 1x6x10 alone"):
        run_stock(tmp_path / "in.pt2", [((pixels, torch.tensor([[1, 10, 6]])), {})])
    with pytest.raises(CannotLower, match="exported for the grid 1x6x10 alone"):
        lower(tmp_path / "in.pt2", tmp_path / "tall.pt2", "vision:grid=1x10x6")


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(BadInput, match="takes no grid_thw"):
        lowering.export_tower(torch.nn.Linear(2, 2), "1x4x4")
    with pytest.raises(CannotLower, match="does not export for the grid 1x3x3"):
        lowering.export_tower(towers.qwen2_5(depth=1), "1x3x3")


def whole_model():
    sections = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = dict(vocab_size=20, hidden_size=32, intermediate_size=48, num_hidden_layers=1, rope_parameters=sections)
    config = Qwen2_5_VLConfig(
        text_config=dict(text, num_attention_heads=2, num_key_value_heads=1, bos_token_id=0, eos_token_id=1),
        vision_config=dict(zoo.TOWERS["qwen2_5_vl"][2]),
        image_token_id=18,
        video_token_id=19,
        attn_implementation="eager",
    )
    with torch.no_grad():
        return zoo.plain(zoo.randomise(Qwen2_5_VLModel(config))).eval()


def test_a_whole_model_keeps_its_text_and_its_own_positions(tmp_path):
    def data():
        words = torch.randint(18, (5,)).tolist()
        return dict(
            input_ids=torch.tensor([words[:2] + [18] * 6 + words[2:] + [19] * 2]),
            position_ids=torch.randint(30, (3, 1, 13)),
            pixel_values=torch.randn(24, 24),
            pixel_values_videos=torch.randn(8, 24),
            use_cache=False,
        )

    grids = {}
    for kind, grid in (("image", torch.tensor([[1, 4, 6]])), ("video", torch.tensor([[2, 2, 2]]))):
        grids[f"{kind}_grid_thw"] = grid
        grids[f"{kind}_cu_seqlens"] = vision_utils.get_vision_cu_seqlens(grid)
        grids[f"{kind}_position_ids"] = vision_utils.get_vision_position_ids(grid, 2)
        windows = vision_utils.get_vision_window_index(grid, 2, 8, 2)
        grids[f"{kind}_window_index"], grids[f"{kind}_cu_window_seqlens"] = windows
    model, out, call = whole_model(), tmp_path / "out.pt2", data()
    source = export(model, (), tmp_path / "in.pt2", kwargs=data() | grids)
    for spelling, image in (("vision", [[1, 4, 6]]), ("vision:grid=1x6x4", [[1, 6, 4]])):
        (step,) = lower(source, out, spelling).passes
        assert inputs(out) == list(call)
        assert ops(out)["item"] == len(step.changes.left) == 2  # the model counts the image and video tokens
        with torch.no_grad():
            expected = model(**call, image_grid_thw=torch.tensor(image), video_grid_thw=grids["video_grid_thw"])
        judge(out, [((), call)], [expected], atol=1e-4, rtol=1e-4)
