"""What `partition` reads and writes, and what `verify` and the runtime make of a folder that is wrong."""

import json
import shutil

import pytest
import torch
from torch import nn

import fixtures
import lowering
from lowering import BadInput
from lowering.archive.blobs import MemoryBlob
from lowering.ir import storage
from lowering.passes.partition import slices
from tests import forked
from tests.passes.shard.checks import partition
from tests.passes.shard.ranks import judge_module
from tests.programs import export, lower


@pytest.fixture
def folder(tmp_path):
    partition(fixtures.path("llama"), tmp_path / "ranks", "tp2", "auto")
    return tmp_path / "ranks"


def test_the_manifest_names_the_files_the_mesh_and_the_split_weights(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["kind"], manifest["files"]) == ("partition", ["rank0.pt2", "rank1.pt2"])
    assert manifest["mesh"] == [{"name": "tp", "size": 2}]
    assert manifest["split_weights"]["lm.lm_head.weight"] == {
        "shape": [128, 64],
        "placements": [{"dim": 0, "units": 2}],
    }


def test_two_processes_write_the_same_bytes(folder, tmp_path):
    passes = ("-p", "shard:mesh=tp2,plan=auto", "-p", "partition")
    forked.command("run", fixtures.path("llama"), "-o", tmp_path / "again", *passes)
    for file in folder.iterdir():
        assert file.read_bytes() == (tmp_path / "again" / file.name).read_bytes()


def test_verify_sees_a_wrong_slice_on_the_last_rank(folder):
    assert lowering.verify(fixtures.path("llama"), folder)
    program = storage.load(folder / "rank1.pt2")
    value = next(weight for weight in program.weight_inputs if "down_proj" in weight.name)
    data = program.data_of(value)
    program.set_weight(value, data._replace(blob=MemoryBlob(bytes(data.blob.size))))
    storage.save(program, folder / "rank1.pt2")
    assert not lowering.verify(fixtures.path("llama"), folder)


def test_a_file_of_another_rank_is_refused(folder):
    shutil.copy(folder / "rank0.pt2", folder / "rank1.pt2")
    with pytest.raises(BadInput, match="not the program of rank 1"):
        lowering.verify(fixtures.path("llama"), folder)


def test_the_runtime_says_how_many_ranks_it_needs(folder, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(BadInput, match="is for 2 ranks") as caught:
        lowering.runtime.load(folder)
    assert "torchrun --nproc-per-node 2" in caught.value.hint


def test_partition_needs_placements_and_a_whole_program(folder, tmp_path):
    with pytest.raises(BadInput, match="has no placements"):
        lower(fixtures.path("llama"), tmp_path / "other", "partition")
    with pytest.raises(BadInput, match="is the program of one rank"):
        lower(folder / "rank0.pt2", tmp_path / "other.pt2", "shard:mesh=tp2,plan=auto")


def test_a_later_pass_leaves_every_value_placed(tmp_path):
    lower(fixtures.path("q_block_static"), tmp_path / "out.pt2", "shard:mesh=tp2,plan=auto", "decompose:to=core")
    nodes = [node for node in storage.load(tmp_path / "out.pt2").graph if node.results]
    assert all(len(node.annotations["shard"]["results"]) == len(node.results) for node in nodes)
    assert [node.op for node in nodes if node.annotations["shard"]["results"] == [["P"]]] == ["aten.addmm.default"] * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [({"version": 2}, "newer"), ({"mesh": 3}, "damaged"), ({"inputs": {"ids": ["X"]}}, "damaged")],
)
def test_a_bad_record_is_refused(record, message, tmp_path):
    lower(fixtures.path("llama"), tmp_path / "a.pt2", "shard:mesh=tp2,plan=auto")
    program = storage.load(tmp_path / "a.pt2")
    program.annotate("shard", program.annotations["shard"] | record)
    program.origin = None
    storage.save(program, tmp_path / "b.pt2")
    with pytest.raises(BadInput, match=message):
        lower(tmp_path / "b.pt2", tmp_path / "ranks", "partition")


class Strided(nn.Module):
    """Its weights are views of one storage: one transposed, one at an offset."""

    def __init__(self):
        super().__init__()
        memory = torch.randn(20, 7)
        self.up, self.down = nn.Parameter(memory[:5]), nn.Parameter(memory[5:15:2].t())

    def forward(self, x):
        return (x @ self.up).relu() @ self.down


def test_weights_are_sliced_by_their_strides_a_block_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "_BLOCK_BYTES", 16)
    model, args = Strided(), (torch.randn(3, 5),)
    changes = partition(export(model, args, tmp_path / "a.pt2"), tmp_path / "ranks", "tp2", "auto")
    assert changes.data["weight_bytes_per_rank"] == [160, 120]
    judge_module(tmp_path / "ranks", model, args)
