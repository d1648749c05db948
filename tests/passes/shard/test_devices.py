"""Machines with accelerators, as far as one without can tell, and exports with no data."""

import io
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode

import lowering
from lowering.ir import samples, storage
from lowering.runtime import devices
from lowering.runtime.collectives import backend_for
from tests.archive.archives import SAMPLES, pack, replaced, unpack
from tests.passes.shard.checks import partition, shard, split_dims
from tests.passes.shard.ranks import run_ranks
from tests.programs import Function, export, lower


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.ReLU())))
        self.register_buffer("calls", torch.zeros(8))

    def forward(self, x):
        self.calls.add_(1)
        return self.layers(x) + torch.arange(8, device=x.device)


@pytest.fixture
def source(tmp_path):
    return export(Mlp(), (torch.randn(2, 8),), tmp_path / "a.pt2")


def test_no_rank_names_the_accelerator_of_the_export(source, tmp_path):
    members = replaced(unpack(source), '{"type": "cpu", "index": null}', '{"type": "cuda", "index": 0}')
    saved = unpack(io.BytesIO(members[SAMPLES]))
    saved["data.pkl"] = saved["data.pkl"].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0")
    members[SAMPLES] = pack(saved, tmp_path / "samples").read_bytes()
    partition(pack(members, tmp_path / "cuda.pt2"), tmp_path / "ranks", "tp2", "auto")
    for file in (tmp_path / "ranks" / "rank0.pt2", tmp_path / "ranks" / "rank1.pt2"):
        text = json.dumps([member for member in unpack(file).values() if isinstance(member, dict)])
        assert text.count('"cuda"') == text.count('{"type": "cuda", "index": null}') > 20
        assert [str(leaf.type.device) for leaf in samples.read(storage.load(file)).values()] == ["cuda"]
    assert lowering.verify(source, tmp_path / "ranks")


@pytest.mark.parametrize("mesh", ["tp2", "dp2+tp2"])
def test_the_runtime_runs_where_the_default_group_does_not_serve_the_cpu(mesh, source, tmp_path):
    partition(source, tmp_path / "ranks", mesh, "auto")
    x = torch.randn(2, 8)
    expected = torch.export.load(source).module()(x)
    for outputs in run_ranks(tmp_path / "ranks", [((x,), {})], stock=False, backend="cuda:gloo"):
        torch.testing.assert_close(outputs, [[expected]])


def test_the_runtime_names_the_back_ends_of_the_group_that_it_starts(source, tmp_path, monkeypatch):
    class Started(Exception):
        pass

    def start(backend):
        raise Started(backend)

    partition(source, tmp_path / "ranks", "tp2", "auto")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "init_process_group", start)
    with pytest.raises(Started, match=r"^cpu:gloo$"):
        lowering.runtime.load(tmp_path / "ranks")
    assert backend_for(torch.device("cuda", 1)) == "cpu:gloo,cuda:nccl"


@pytest.mark.parametrize(
    ("given", "current", "local_rank", "expected"),
    [
        ("cuda", 0, "2", "cuda:2"),
        ("cuda", 0, None, "cuda:1"),
        ("cuda", 3, "2", "cuda:3"),
        ("cuda:0", 3, "2", "cuda:0"),
        ("cpu", 0, "2", "cpu"),
    ],
)
def test_each_rank_takes_its_own_of_four_mock_accelerators(given, current, local_rank, expected, monkeypatch):
    chosen = []
    monkeypatch.setattr(devices, "usable", torch.device)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert devices.claim_device(given, 5) == torch.device(expected)
    assert [f"cuda:{index}" for index in chosen] == ([] if given == "cpu" else [expected])


@pytest.mark.parametrize("passes", [[], ["decompose:to=functional"]], ids=["in_place", "functional"])
def test_the_caller_sees_a_write_to_an_input_that_was_moved(passes, tmp_path):
    class Elsewhere(torch.Tensor):
        def to(self, device):
            return self.as_subclass(torch.Tensor).clone()

    source = export(Function(lambda x, y: x.add_(y) * 2), (torch.zeros(4), torch.ones(4)), tmp_path / "a.pt2")
    lower(source, tmp_path / "ranks", *passes, "shard:mesh=tp1", "partition")
    x, y = torch.zeros(4), torch.ones(1).expand(4)  # a copy back into y would fail
    output = lowering.runtime.load(tmp_path / "ranks", device="cpu")(x.as_subclass(Elsewhere), y.as_subclass(Elsewhere))
    assert (x.tolist(), output.tolist()) == ([1] * 4, [2] * 4)


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_weights_with_no_data_are_placed_and_counted_as_real_ones(mode, source, tmp_path):
    with mode():
        model, args = Mlp(), (torch.randn(2, 8),)
    program, empty = torch.export.export(model, args), tmp_path / "empty.pt2"
    program.example_inputs = None  # PyTorch's warning about fake ones is malformed, and fails under pytest
    torch.export.save(program, empty)
    one_weight = {"layers.0.weight": ["tp", ""]}
    assert "layers.4.weight" not in split_dims(shard(empty, "tp2", one_weight))
    for plan in (one_weight, "auto"):
        assert shard(empty, "tp2", plan).data == shard(source, "tp2", plan).data
    changes = partition(empty, tmp_path / "ranks", "tp2", "auto")
    assert changes.data["weight_bytes"] == sum(tensor.nbytes for tensor in model.state_dict().values())
    weights = torch.export.load(tmp_path / "ranks" / "rank1.pt2").state_dict
    assert sum(tensor.nbytes for tensor in weights.values()) == changes.data["weight_bytes_per_rank"][1]
    assert [weights[f"layers.{at}.weight"].shape for at in (0, 2)] == [(4, 8), (8, 4)]
