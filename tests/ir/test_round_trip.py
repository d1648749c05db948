import json
import zipfile

import pytest
import torch

import fixtures
from tests.judge import judge_fixture, run_stock
from tests.programs import lower


def contents(path):
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in members.items()}


@pytest.mark.parametrize("name", fixtures.names("zoo") + fixtures.names("quantized"))
def test_a_copy_has_equal_json_and_weights(name, tmp_path):
    lower(fixtures.path(name), tmp_path / "out.pt2")
    assert contents(tmp_path / "out.pt2") == contents(fixtures.path(name))


@pytest.mark.parametrize("name", ["llama4_text_dyn", "lumina_next", "qwenimage", "qwen2_vl_pre"])
def test_a_copy_matches_the_eager_model(name, tmp_path):
    report = lower(fixtures.path(name), tmp_path / "out.pt2", verify=True)
    assert report.verification.max_error == 0
    judge_fixture(tmp_path / "out.pt2", name)


def test_a_quantized_copy_gives_the_same_bits_in_stock_pytorch(tmp_path):
    lower(fixtures.path("q_chains"), tmp_path / "out.pt2")
    calls, imports = [((torch.randn(4, 4),), {})], ["torch.ao.quantization.fx._decomposed"]
    expected = run_stock(fixtures.path("q_chains"), calls, imports)
    torch.testing.assert_close(run_stock(tmp_path / "out.pt2", calls, imports), expected, atol=0, rtol=0)
