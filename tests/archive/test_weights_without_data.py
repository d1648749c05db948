"""Meta and fake weights count as the real ones would, and an emptied weight is not taken for one."""

import json
import logging
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from tests.archive.archives import WEIGHTS, call, pack, unpack
from tests.programs import export, lower

MODES = {"real": nullcontext, "meta": lambda: torch.device("meta"), "fake": FakeTensorMode}


class Model(nn.Module):
    """Its first weight is not its largest, its head is tied, and one layer is unused."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(3)))
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight
        self.spare = nn.Linear(8, 32)
        self.register_buffer("turns", torch.ones(10, dtype=torch.complex64))

    def forward(self, tokens):
        return (self.head(self.blocks(self.embed(tokens))) * self.turns).real


def bytes_of(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def json_of(*line):
    return json.loads(call(*line, "--json", status=0)[1])


@pytest.fixture(autouse=True)
def quiet_stock_load():
    """With fake samples it logs a malformed warning, which pytest's handler would raise."""
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {}
    for name, mode in MODES.items():
        with mode():
            model, tokens = Model(), torch.zeros(3, dtype=torch.long)
        paths[name] = export(model, (tokens,), tmp_path_factory.mktemp(name) / "in.pt2")
    return paths


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_every_count_is_that_of_the_real_model(kind, files, tmp_path):
    def count(path):
        folder = tmp_path / path.parent.name
        shown = json_of("inspect", path, "--blocks")
        staged = json_of("run", path, "-o", folder, "-p", "offload:max_bytes=2500")
        pruned = json_of("run", path, "-o", tmp_path / "pruned.pt2", "-p", "prune")
        return Counter(sizes_in([shown, staged, pruned, json_of("diff", path, path)]))

    def sizes_in(data):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            if isinstance(item, dict | list):
                yield from sizes_in(item)
            elif str(key).endswith("_bytes") or key in ("shares", "stages"):
                yield key, item

    counts = count(files[kind])
    assert counts == count(files["real"])
    assert {("weight_bytes", bytes_of(Model())), ("unused_bytes", bytes_of(Model().spare)), ("stages", 5)} <= {*counts}
    assert json_of("inspect", files[kind])["weights"]["bytes"] == bytes_of(Model())
    pruned = lower(files[kind], tmp_path / "out.pt2", "prune").passes[0].changes
    assert pruned.counts["bytes"] == bytes_of(Model().spare)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_a_plain_copy_keeps_every_member(kind, files, tmp_path):
    call("run", files[kind], "-o", tmp_path / "copy.pt2", status=0)
    assert unpack(tmp_path / "copy.pt2") == unpack(files[kind])


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_the_lowered_file_opens_again_and_in_stock_pytorch(kind, files, tmp_path):
    lower(files[kind], tmp_path / "once.pt2", "complex", "decompose:to=core", "fold")
    lower(tmp_path / "once.pt2", tmp_path / "twice.pt2", "prune")
    stored = torch.export.load(tmp_path / "twice.pt2").state_dict
    assert (stored["turns"].shape, stored["blocks.2.2.weight"].shape) == ((10, 2), (8, 32))
    assert not any(data for name, data in unpack(tmp_path / "twice.pt2").items() if "/weight_" in name)


@pytest.mark.parametrize("passes", [["offload"], ["shard:mesh=tp2,plan=auto", "partition"]])
def test_the_parts_of_a_fake_export_open(passes, files, tmp_path):
    lower(files["fake"], tmp_path / "parts", "complex", *passes)
    parts = sorted((tmp_path / "parts").glob("*.pt2"))
    assert len(parts) > 1
    for part in parts[:2]:
        assert "fake weight" in call("inspect", part, status=0)[1]
        assert torch.export.load(part).state_dict


@pytest.mark.parametrize(("kind", "cause"), [("meta", "on the meta device"), ("fake", "as a fake tensor")])
def test_what_needs_the_data_says_so(kind, cause, files, tmp_path):
    path, output = files[kind], tmp_path / "out"
    assert cause in call("run", path, "-o", output, "-p", "cast:storage=float16", status=3)[2]
    assert cause in call("weights", path, "-o", output, status=3)[2]
    assert "has no data" in call("verify", path, path, status=3)[2]
    assert not output.exists()


def test_diff_tells_a_weight_that_lost_its_data(files):
    shown = call("diff", files["real"], files["fake"], status=1)[1]
    assert "no longer has data" in shown and "tied" not in shown


@pytest.mark.parametrize("has_fake_input", [True, False])
def test_fake_weights_are_known_by_their_grouping_or_by_the_samples(has_fake_input, tmp_path):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, x = nn.Linear(4, 4, bias=not has_fake_input), torch.ones(2, 4)
    path = export(model, (x if has_fake_input else torch.ones(2, 4),), tmp_path / "in.pt2")
    assert json_of("inspect", path)["weights"]["bytes"] == bytes_of(model)


@pytest.mark.parametrize("emptied", [["head.weight"], ["spare.bias"], list(Model().state_dict())])
def test_emptied_weights_are_refused(emptied, files, tmp_path):
    members = unpack(files["real"])
    members |= {f"data/weights/{members[WEIGHTS]['config'][name]['path_name']}": b"" for name in emptied}
    assert "has 0 bytes" in call("inspect", pack(members, tmp_path / "in.pt2"), status=2)[2]


def test_an_emptied_only_weight_is_refused(tmp_path):
    members = unpack(export(nn.Linear(4, 4, bias=False), (torch.ones(2, 4),), tmp_path / "in.pt2"))
    path = pack(members | {"data/weights/weight_0": b""}, tmp_path / "in.pt2")
    assert "has 0 bytes" in call("inspect", path, status=2)[2]


@pytest.mark.parametrize("kind", MODES)
def test_fold_says_when_weights_have_no_data(files, tmp_path, kind):
    (entry,) = lower(files[kind], tmp_path / "out.pt2", "fold").passes
    assert ["no data" in warning for warning in entry.changes.warnings] == ([] if kind == "real" else [True])


@pytest.mark.parametrize("kind", ["meta", "fake"])
@pytest.mark.parametrize(
    ("spec", "dtype"), [("complex", torch.float64), ("complex:truncate_double=true", torch.float32)]
)
def test_a_complex_sample_without_data_becomes_pairs(kind, spec, dtype, tmp_path):
    with MODES[kind]():
        sample = torch.ones(3, 4, dtype=torch.complex128).t()
    lower(export(lambda z: z * z, (sample,), tmp_path / "in.pt2"), tmp_path / "out.pt2", spec)
    (pairs,), _ = torch.export.load(tmp_path / "out.pt2").example_inputs
    assert (pairs.dtype, pairs.shape, pairs.stride()) == (dtype, (4, 3, 2), (2, 8, 1))
    assert pairs.device == sample.device
