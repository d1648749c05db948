"""Stages as programs of their own: each keeps its state, and a back end can run them one after another."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lowering.errors import CannotLower
from tests.programs import command, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = nn.Linear(8, inner), nn.Linear(inner, 8)
        self.register_buffer("cache", torch.zeros(6, 8))

    def forward(self, x, place):
        self.cache.index_copy_(0, place, x)
        return x + self.down(self.up(self.cache.sum(0, keepdim=True)).tanh())


class Decoder(nn.Module):
    def __init__(self, inners=(8, 8, 8, 8)):
        super().__init__()
        self.layers = nn.ModuleList(map(Block, inners))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        place = self.length + 0
        for layer in self.layers:
            x = layer(x, place)
        self.length.add_(1)
        return x


def stock_runner(path):
    return torch.export.load(path).module()


def pte_runner(path):
    from executorch.runtime import Runtime

    command("run", path, "-o", f"{path}.pte")
    program = Runtime.get().load_program(f"{path}.pte")
    method = program.load_method("forward")
    return lambda *inputs, keep_alive=program: [output.clone() for output in method.execute(inputs)]


@pytest.mark.parametrize("runner", [stock_runner, pte_runner])
@torch.no_grad()
def test_functional_stages_decode_rightly_with_no_runtime_of_ours(runner):
    model = Decoder()
    export(copy.deepcopy(model), [torch.randn(1, 8)], "in.pt2")
    lower("in.pt2", "stages", "decompose:to=functional", "offload:stages=2", verify=True)
    manifest = json.loads(Path("stages/manifest.json").read_text())
    assert manifest["writes"] == []
    stages = [(stage, runner(f"stages/{stage['file']}")) for stage in manifest["stages"]]
    for x in torch.randn(4, 1, 8):
        values = {"x": x}
        for stage, run in stages:
            values.update(zip(stage["outputs"], run(*(values[name] for name in stage["inputs"])), strict=True))
        torch.testing.assert_close(values[manifest["outputs"][0]], model(x))


def test_stages_are_balanced_by_bytes():
    export(Decoder([64, 8, 8, 16, 16, 16]), [torch.randn(1, 8)], "in.pt2")
    lower("in.pt2", "stages", "offload:stages=2", verify=True)
    first, second = json.loads(Path("stages/manifest.json").read_text())["stages"]
    assert [first["modules"][-1], second["modules"][0]] == ["layers.1", "layers.2"]
    with pytest.raises(CannotLower):
        lower("in.pt2", "more", "offload:stages=99")


def test_a_target_applies_to_each_stage():
    export(Decoder(), [torch.randn(1, 8)], "in.pt2")
    told = command("run", "in.pt2", "-o", "stages", "-p", "offload:stages=2", "--target", "executorch", "--verify")
    assert "ExecuTorch" in told.stdout
    for name in ("stage0", "stage1"):
        assert "refuses" not in command("inspect", f"stages/{name}.pt2", "--target", "executorch").stdout
