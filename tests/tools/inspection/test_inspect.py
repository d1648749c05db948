"""`inspect` is held against what stock PyTorch sees in the same file, and its command is run."""

import os
import shlex
import shutil
from collections import Counter
from operator import getitem

import pytest
import torch
from torch import nn
from torch.export import Dim

import fixtures
import lowering
from lowering.tools.inspection import Request, inspect
from tests import forked
from tests.programs import Function, command, command_json, export, lower


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.second.weight = self.first.weight
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, x, *, scale):
        self.count.add_(1)
        return {"y": self.second(self.first(x).relu()) * scale}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    dynamic = {"x": {0: Dim("batch", min=3, max=64)}, "scale": None}
    path = tmp_path_factory.mktemp("inspect") / "small.pt2"
    return export(Small(), (torch.randn(5, 4),), path, kwargs={"scale": torch.ones(4)}, dynamic=dynamic)


def obstacles(path):
    found = inspect(path, Request()).to_json()["obstacles"]
    return {item["what"]: item["fix"] for item in found["items"]}, found["command"]


def test_ops_and_weights_are_those_that_stock_pytorch_finds():
    path = fixtures.path("llama4_text")
    stock, found = torch.export.load(path), command_json("inspect", path)
    graphs = (module.graph for module in stock.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    calls = [node.target for node in nodes if node.op == "call_function" and node.target != getitem]
    assert {op: count for op, count in found["ops"].items() if op.startswith("aten.")} == Counter(
        str(target) for target in calls if str(target).startswith("aten.")
    )
    assert found["nodes"] == len(calls) and found["bytes"] == path.stat().st_size
    assert {item["name"]: (item["shape"], item["bytes"]) for item in found["weights"]["items"]} == {
        name: (list(tensor.shape), tensor.nbytes) for name, tensor in (stock.state_dict | stock.constants).items()
    }


def test_the_signature_has_names_ranges_and_writes_and_tied_weights_count_once(small):
    found = command_json("inspect", small)
    signature = found["signature"]
    (symbol,) = signature["ranges"]
    assert (signature["call"], signature["returns"], signature["writes"]) == ("(x, *, scale)", "{'y': _}", ["count"])
    assert [(item["name"], item["shape"]) for item in signature["inputs"]] == [("x", [symbol, 4]), ("scale", [4])]
    assert signature["ranges"][symbol] == {"min": 3, "max": 64}
    assert found["weights"]["bytes"] == 2 * 64 + 8
    assert [item["shares"] for item in found["weights"]["items"] if item["shares"]] == ["first.weight"]


def test_the_graph_has_shapes_and_modules_and_can_be_limited_to_one(small):
    lines = command("inspect", small, "--graph").stdout.splitlines()
    assert lines[0] == "# forward(x, *, scale)" and lines[-1] == "return mul"
    call = lines[lines.index("# second") + 1]
    assert call.startswith("linear_1: float32[s") and call.endswith(" = aten.linear(relu, @second.weight)")
    assert command("inspect", small, "--graph", "--module", "second").stdout.splitlines() == ["# second", call]
    assert "did you mean second" in command("inspect", small, "--graph", "-m", "secnod", status=2).stderr


@pytest.mark.parametrize(
    ("name", "fix"), [("llama4_text", "complex"), ("qwen2_vl_pre", "vision"), ("q_llama_static", "qdq")]
)
def test_the_printed_command_removes_the_obstacles(name, fix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copy(fixtures.path(name), "-it's here.pt2")
    words = shlex.split(command("inspect", "--", source).stdout.splitlines()[-1])
    assert fix in words and "--verify" in words
    forked.command(*words[1:])
    output = tmp_path / words[words.index("-o") + 1]
    assert obstacles(output) == ({}, None)
    assert f"-p {fix}" in inspect(output, Request()).sections["history"].lines[0]


@pytest.mark.parametrize("decompose", [False, True])
def test_the_printed_command_lowers_around_a_factorisation(decompose, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = export(lambda x: torch.linalg.svdvals(torch.fft.fft(x)), [torch.randn(3, 3)], "a.pt2", decompose=decompose)
    found, line = obstacles(source)
    assert list(found.values()) == ["complex:unsupported=keep", None]
    assert list(found)[1].startswith("1 complex factorisation, the first aten.")
    forked.command(*shlex.split(line)[1:])


def test_markers_and_unused_weights_are_obstacles(tmp_path):
    model = Function(lambda self, x: lowering.shard_tensor(x, {"tp": 2}, [None, "tp"]).sin(), spare=torch.ones(250))
    found, _ = obstacles(export(model, (torch.randn(2, 4),), tmp_path / "marked.pt2"))
    assert found == {"1 shard marker": "shard", "1 unused weight (1 kB)": "prune"}


def test_what_no_pass_removes_is_named_with_its_place(tmp_path):
    twice = torch.library.custom_op("inspected::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    twice.register_fake(torch.empty_like)
    model = nn.Sequential(Function(lambda x: twice(x).nonzero()))
    found, line = obstacles(export(model, (torch.randn(4),), tmp_path / "hard.pt2"))
    custom, sizes = found
    assert custom.startswith("1 call of the custom op inspected.twice (in 0, ")
    assert sizes.startswith("1 data-dependent size, the first from aten.nonzero (in 0, ")
    assert set(found.values()) == {None} and line is None


@pytest.mark.parametrize("width", [80, 160])
@pytest.mark.parametrize("options", [[], ["--graph"], ["--blocks"], ["--qparams"]])
def test_every_line_but_the_command_fits_the_width(width, options):
    path = fixtures.path("q_llama_static")
    shown = command("inspect", path.name, *options, cwd=path.parent, env=os.environ | {"COLUMNS": str(width)}).stdout
    assert 30 < max(len(line) for line in shown.splitlines() if "lower-model run" not in line) <= width


def test_a_folder_has_a_row_for_each_program(tmp_path):
    lower(fixtures.path("llama4_text"), tmp_path / "stages", "offload:blocks=1")
    names = sorted(path.name for path in (tmp_path / "stages").glob("*.pt2"))
    shown = command("inspect", tmp_path / "stages").stdout
    assert [line.split()[0] for line in shown.splitlines() if line.startswith("  stage")] == names
    assert list(command_json("inspect", tmp_path / "stages")["models"]) == names


def test_a_tree_too_wide_for_the_terminal_is_split_and_loses_no_cell():
    path = fixtures.path("q_llama_static")
    narrow, whole = (
        command("inspect", path, "--blocks", env=os.environ | {"COLUMNS": width}).stdout for width in ("80", "300")
    )
    assert set(narrow.split()) == set(whole.split())
    assert (narrow.count(" post_attention_layernorm "), whole.count(" post_attention_layernorm ")) == (2, 1)


def test_a_row_for_all_weights_of_a_kind_is_a_glob_and_one_for_some_has_their_numbers(tmp_path):
    def block(width):
        return torch.nn.Sequential(torch.nn.Linear(4, width, bias=False), torch.nn.Linear(width, 4))

    model = torch.nn.Sequential(block(6), block(6), block(8))
    text = command("inspect", export(model, (torch.ones(4),), tmp_path / "in.pt2")).stdout
    assert "*.1.bias x3" in text and "{0-1}.0.weight" in text and "2.0.weight" in text
