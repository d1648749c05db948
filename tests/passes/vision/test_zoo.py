"""The `vision` pass on the towers of the zoo, as `torch.export` and `draft_export` give them."""

import pytest

import fixtures
from tests.judge import judge
from tests.passes.vision.checks import assert_static, inputs, ops
from tests.programs import command, command_json, lower

NAMES = [name for name in fixtures.names("zoo") if name.endswith(("_pre", "_draft"))]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_a_tower_takes_only_pixels_and_is_static(tmp_path, name):
    source, out = fixtures.path(name), tmp_path / "out.pt2"
    lower(source, out, "vision", verify=True)
    assert ops(source)["item"] and inputs(out) == inputs(source)[:1]
    assert_static(out)
    assert not {"conv2d", "conv3d"} & ops(out).keys()
    references = fixtures.references(name)
    judge(out, [(call["args"][:1], {}) for call in references], [call["outputs"] for call in references])


def test_the_report_lists_what_was_bound_and_inspect_shows_the_grid(tmp_path):
    source, out = fixtures.path("qwen2_5_vl_pre"), tmp_path / "out.pt2"
    assert "an image grid as input" in command("inspect", source).stdout
    (step,) = command_json("run", source, "-o", out, "-p", "vision")["passes"]
    assert step["details"] == {"grids": {"grid_thw": [[1, 6, 10], [2, 4, 4]]}, "bound": inputs(source)[1:]}
    shown = command("inspect", out).stdout
    assert "grid_thw = 1x6x10+2x4x4 (92 patches)" in shown and "an image grid as input" not in shown


def test_a_second_run_changes_nothing(tmp_path):
    lower(fixtures.path("qwen2_5_vl_pre"), tmp_path / "once.pt2", "vision")
    lower(tmp_path / "once.pt2", tmp_path / "twice.pt2", "vision:grid=1x6x10+2x4x4")
    assert ops(tmp_path / "once.pt2") == ops(tmp_path / "twice.pt2")
