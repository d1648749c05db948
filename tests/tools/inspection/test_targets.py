"""`inspect --target` and `targets`. What they forecast is held against what `run` then does."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowering.errors import CannotLower
from lowering.targets import reading
from lowering.targets.backends import formats
from lowering.tools import targets
from lowering.tools.inspection import Request, inspect
from tests import forked
from tests.programs import Function, command, command_json, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")
X = torch.linspace(-1, 1, 16).reshape(4, 4)
twice = torch.library.custom_op("forecast::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
twice.register_fake(torch.empty_like)


def judge(path, text):
    Path("npu.toml").write_text(text)
    return inspect(Path(path), Request(target=reading.find("npu.toml"))).to_json()


def obstacles(path):
    return {item["what"]: item["fix"] for item in inspect(path, Request()).to_json()["obstacles"]["items"]}


def add_under_mask(x):
    y = x.clone()
    y[x > 0] += 1
    return y


@pytest.mark.parametrize(
    ("function", "text", "is_mendable"),
    [
        (F.silu, 'ops = ["sigmoid", "mul"]', True),
        (F.silu, 'ops = ["relu", "mul"]', False),
        (lambda x: x.unfold(0, 2, 1), 'without = ["unfold"]', True),
        (lambda x: x.sin().add_(1), 'ops = ["sin", "add"]', True),
        (lambda x: x.sin().cos_(), 'ops = ["sin"]', False),
        (lambda x: x.to(torch.float16), 'without = ["_assert_tensor_metadata"]', True),
        (lambda x: torch.linalg.eig(x)[0].real, 'without = ["linalg_eig"]', False),
        (torch.linalg.svdvals, 'without = ["linalg_svdvals", "_linalg_svd"]', False),
        (torch.linalg.svdvals, 'without = ["linalg_svdvals"]', True),
        (twice, 'ops = ["mul"]', False),
        (torch.nonzero, "data_dependent = false", False),
        (lambda x: x[x > 0], "data_dependent = false", False),
        (add_under_mask, "data_dependent = false", True),
        (torch.sin, '[ops]\nsin = { refuses = ["self:computed"] }', False),
        (lambda x: x[x > 0].exp().sum(), "data_dependent = false", True),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), 'without = ["higher_order.cond"]', True),
        (lambda x: x.double().sin().float(), 'without = ["float64"]', True),
        (lambda x: x.half(), 'ops = ["sin"]', False),
        (lambda x: x.view(2, 2, 2, 2, 1), "max_rank = 4", False),
        (lambda x: x * x.long(), 'refuses = ["mixed"]', True),
        (lambda x: x.view(2, 2, 2, 2, 1).sin().view(16), "max_rank = 4", True),
    ],
)
def test_what_is_called_mendable_is_what_the_passes_mend(function, text, is_mendable):
    found = judge(export(lambda x: function(x), [X], "in.pt2"), text)
    assert found["target"]["refused"] and found["target"]["mendable"] == is_mendable
    assert all(item["fix"] for item in found["obstacles"]["items"]) == is_mendable
    if is_mendable:
        lower("in.pt2", "out.pt2", *found["target"]["passes"])
        assert judge("out.pt2", text)["obstacles"] == {"items": [], "command": None}
    else:
        with pytest.raises(CannotLower):
            lower("in.pt2", "out.pt2", *found["target"]["passes"])


class Block(nn.Module):
    def forward(self, x):
        return F.silu(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        return torch.linalg.qr(self.layers(x)).Q


def test_refusals_are_listed_by_reason_module_and_line():
    found = judge(export(Model(), [X], "in.pt2"), 'without = ["silu", "linalg_qr"]')
    assert [(list(item), item["fix"]) for item in found["obstacles"]["items"]] == [
        (["what", "fix"], "legalize:target=npu.toml"),
        (["what", "fix"], None),
    ]
    line = f"test_targets.py:{Block.forward.__code__.co_firstlineno + 1}"
    silu, _ = found["target"]["reasons"]
    assert [(place["module"], place["line"]) for place in silu["places"]] == [(f"layers.{n}", line) for n in range(3)]
    shown = command("inspect", "in.pt2", "--target", "npu.toml", env=os.environ | {"COLUMNS": "80"}).stdout
    assert f"aten.silu (3 nodes)\n      in layers.{{0-2}} at {line}" in shown
    assert shown.index("aten.silu") < shown.index("No pass mends") < shown.index("aten.linalg_qr")
    assert max(map(len, shown.splitlines()[:-1])) <= 80


def test_the_printed_command_makes_the_program_legal():
    Path("-my npu.toml").write_text('without = ["silu"]\ndescription = "\\u001b[2J"')
    export(Block(), [X], "in.pt2")
    words = shlex.split(command("inspect", "in.pt2", "--target=-my npu.toml").stdout.splitlines()[-1])
    forked.command(*words[1:])
    assert "takes the program as it is" in command("inspect", "in.lowered.pt2", "--target=-my npu.toml").stdout
    assert "\\x1b[2J" in command("targets", "./-my npu.toml").stdout


def test_what_is_wrong_with_the_export_itself_is_an_obstacle():
    path = export(Function(lambda self, x: x + self.total.add_(1), total=torch.zeros(1)), [X], "in.pt2")
    (item,) = judge(path, "state = false")["obstacles"]["items"]
    assert "writes to total" in item["what"] and item["fix"] == "stateless"
    found = judge(export(lambda x: x.add_(1) * 2, [X.clone()], "in.pt2"), "state = false")
    (item,) = found["obstacles"]["items"]
    assert "writes to args_0" in item["what"] and item["fix"] is None and found["obstacles"]["command"] is None


def test_plain_inspect_has_a_line_for_each_target_and_does_not_say_none_found():
    export(lambda x: x.geqrf()[0], [X], "in.pt2")
    shown, found = command("inspect", "in.pt2").stdout, command_json("inspect", "in.pt2")
    assert list(found["targets"]) == list(reading.BUILT_IN) and not all(t["legal"] for t in found["targets"].values())
    assert all(f"\n  {name} " in shown for name in reading.BUILT_IN) and "none found" not in shown


def test_plain_inspect_names_state_and_training_mode():
    found = obstacles(export(nn.Sequential(nn.BatchNorm1d(4)).train(), [X], "in.pt2"))
    assert list(found.values()) == ["decompose:to=functional", None] and "model.eval()" in list(found)[1]
    lower("in.pt2", "out.pt2", "decompose:to=functional")
    assert "decompose:to=functional" not in obstacles(Path("out.pt2")).values()
    assert obstacles(export(lambda x: x.sin().add_(1), [X], "local.pt2")) == {}


def test_plain_inspect_names_a_tower_that_takes_its_grid_tensors():
    class Tower(nn.Module):
        def forward(self, hidden_states, window_index, grid_thw=None):
            return hidden_states[window_index]

    order = torch.arange(4)
    assert list(obstacles(export(Tower(), [X, order, torch.tensor([[1, 2, 2]])], "a.pt2")).values()) == ["vision"]
    assert list(obstacles(export(Tower(), [X, order], "b.pt2")).values()) == ["vision:grid=TxHxW"]


@pytest.mark.parametrize("line", ["inspect in.pt2", "inspect in.pt2 --target executorch", "targets", "targets onnx"])
def test_neither_torch_nor_a_back_end_is_imported(line):
    export(Model(), [X], "in.pt2")
    code = f"import sys, lower_model_cli.main as cli; assert not cli.execute({line.split()}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    packages = {package.replace("-", "_") for backend in formats.BACKENDS.values() for package in backend.packages}
    assert not {"torch", "numpy", *packages} & set(loaded)


def test_targets_lists_the_five_with_what_is_installed(monkeypatch):
    listed = {entry["name"]: entry for entry in command_json("targets")["targets"]}
    assert [entry["extension"] for entry in listed.values()] == [".onnx", ".pte", ".tflite", ".xml", ".mlpackage"]
    assert listed["executorch"]["versions"] == {"executorch": version("executorch")}
    assert all(entry["installed"] and entry["probed"] for entry in listed.values())
    monkeypatch.setitem(formats.BACKENDS, "litert", formats.BACKENDS["litert"]._replace(packages=("not-installed",)))
    assert targets.overview().tables[0].rows[2][-1] == "no: pip install '.[litert]'"


def test_targets_shows_the_limits_and_ops_of_one():
    Path("npu.toml").write_text('max_rank = 4\n[ops]\nsum = { dtypes = ["float32"], refuses = ["keepdim=false"] }')
    (entry,) = command_json("targets", "npu.toml")["targets"]
    assert entry["max_rank"] == 4 and entry["installed"] is None
    assert entry["ops"]["aten.sum"] == {"dtypes": ["float32"], "max_rank": None, "refuses": ["keepdim=false"]}
    assert "only float32; not keepdim=false" in command("targets", "npu.toml").stdout
    assert "did you mean onnx?" in command("targets", "onxx", status=2).stderr
