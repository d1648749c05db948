"""Files that stock PyTorch writes, or that people's tools make of them, work in every command."""

import io
import json
import os
import resource
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export.pt2_archive._package import load_pt2, package_pt2
from torch.testing._internal.two_tensor import TwoTensor

import fixtures
import lowering
from lowering.archive import writer
from lowering.archive.blobs import ComputedBlob
from lowering.archive.reader import read_members
from lowering.archive.source import Source
from tests.archive.archives import (
    MODEL,  # fmt: skip
    RELEASES,  # fmt: skip
    SAMPLES,  # fmt: skip
    SMALL,  # fmt: skip
    WEIGHTS,  # fmt: skip
    call,  # fmt: skip
    every_command,  # fmt: skip
    graph_of,  # fmt: skip
    pack,  # fmt: skip
    replaced,  # fmt: skip
    unpack,  # fmt: skip
)
from tests.archive.releases.make import Model
from tests.judge import judge, judge_module
from tests.programs import Function, command, export


def assert_works(path, *, runs=True):
    """Returns the output of the complex pass, once a plain copy has been found whole."""
    for line in every_command(path, other=path):
        call(*line, status=0 if runs or line[0] != "verify" else 3)
    lowered = path.with_name("lowered.pt2")
    call("run", path, "-o", lowered, "-p", "complex", "-p", "prune", *(["--verify"] if runs else []), status=0)
    assert not any(value.is_complex for value in lowering.load(lowered).graph.values())
    return lowered


def assert_copied_whole(path):
    assert unpack(path.with_name("output.pt2")) == unpack(path)


def judge_small(path):
    calls = [((torch.randn(batch, 4),), {"shift": torch.randn(4)}) for batch in (3, 5)]
    with torch.no_grad():
        judge(path, calls, [Model()(*args, **kwargs) for args, kwargs in calls])


def rotate(x):
    return torch.view_as_real(torch.view_as_complex(x) * 1j)


@pytest.mark.parametrize("release", ["2.9.1", "2.14.1"])
def test_a_file_of_another_release_is_lowered_and_keeps_its_schema(release, tmp_path):
    path = Path(shutil.copy(RELEASES / f"torch-{release}.pt2", tmp_path))
    lowered = assert_works(path)
    assert_copied_whole(path)
    judge_small(lowered)
    assert unpack(lowered)[MODEL]["schema_version"] == unpack(path)[MODEL]["schema_version"]


def test_a_newer_minor_schema_keeps_its_unknown_fields(tmp_path):
    members = unpack()
    model, graph = members[MODEL], graph_of(members)
    model["schema_version"]["minor"] = 99
    linear = next(node for node in graph["nodes"] if "linear" in node["target"])
    weight = members[WEIGHTS]["config"]["layers.0.weight"]
    signature = model["graph_module"]["signature"]
    places = [model, model["graph_module"], graph, linear, linear["inputs"][0], graph["tensor_values"]["x"]]
    places += [weight, weight["tensor_meta"], members[WEIGHTS], signature, signature["input_specs"][0]["parameter"]]
    places += [model["range_constraints"]["s77"], graph["tensor_values"]["x"]["device"]]
    for number, place in enumerate(places):
        place[f"novel_{number}_"] = {"kept": [number]}
    path = pack(members | {"data/novel/part": b"\xff"}, tmp_path / "in.pt2")
    lowered = unpack(assert_works(path))
    assert_copied_whole(path)
    text = json.dumps([lowered[MODEL], lowered[WEIGHTS]])
    assert [number for number in range(len(places)) if f"novel_{number}_" not in text] == []


def test_a_program_for_cuda_is_lowered_without_one_and_stays_for_cuda(tmp_path):
    members = replaced(unpack(), '{"type": "cpu", "index": null}', '{"type": "cuda", "index": 0}')
    samples = unpack(io.BytesIO(members[SAMPLES]))
    samples["data.pkl"] = samples["data.pkl"].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0")
    members[SAMPLES] = pack(samples, tmp_path / "samples").read_bytes()
    lowered = unpack(assert_works(pack(members, tmp_path / "in.pt2")))
    assert '"cpu"' not in json.dumps([member for member in lowered.values() if isinstance(member, dict)])
    back = replaced(lowered, '{"type": "cuda", "index": 0}', '{"type": "cpu", "index": null}')
    judge_small(pack(back | {SAMPLES: unpack()[SAMPLES]}, tmp_path / "back.pt2"))


def test_an_unknown_custom_op_passes_through(tmp_path):
    path = pack(replaced(unpack(), "aten.clamp.default", "acme.clip.default"), tmp_path / "in.pt2")
    lowered = assert_works(path, runs=False)
    assert_copied_whole(path)
    judge_small(pack(replaced(unpack(lowered), "acme.clip.default", "aten.clamp.default"), tmp_path / "back.pt2"))


def test_an_unregistered_output_type_passes_through(tmp_path):
    path = Path(shutil.copy(fixtures.path("llama4_text_modeloutput"), tmp_path))
    assert "CausalLMOutputWithPast" in json.dumps(unpack(assert_works(path))[MODEL])


class Cache:
    """Like transformers' DynamicCache: an object that only its own library can flatten."""

    def __init__(self, keys):
        self.layers = [keys]


def test_an_unregistered_input_type_passes_through_with_its_samples(tmp_path):
    torch.utils._pytree.register_pytree_node(
        Cache,
        lambda cache: (cache.layers, ["key_cache"]),
        lambda leaves, _: Cache(*leaves),
        serialized_type_name="acme.Cache",
        flatten_with_keys_fn=lambda cache: (
            [(torch.utils._pytree.MappingKey("key_cache"), *cache.layers)],
            ["key_cache"],
        ),
    )
    args = (torch.ones(3, 2), Cache(torch.ones(3, 2)))
    path = export(lambda x, cache: rotate(x) + cache.layers[0], args, tmp_path / "in.pt2")
    assert unpack(assert_works(path))[SAMPLES] == unpack(path)[SAMPLES]


def test_a_tensor_subclass_weight_passes_through_unopened(tmp_path):
    model = Function(lambda self, x: rotate(x) + self.pair, pair=TwoTensor(torch.ones(2), torch.ones(2)))
    path = export(model, (torch.ones(3, 2),), tmp_path / "in.pt2")
    assert unpack(path)[WEIGHTS]["config"]["pair"]["use_pickle"]
    lowered = assert_works(path, runs=False)
    assert unpack(lowered)["data/weights/weight_0"] == unpack(path)["data/weights/weight_0"]


def test_weights_on_the_meta_device_need_no_data(tmp_path):
    with torch.device("meta"):
        model = Function(lambda self, x: (x * self.turns).real, turns=torch.ones(2, dtype=torch.complex64))
        path = export(model, (torch.ones(3, 2),), tmp_path / "in.pt2")
    loaded = torch.export.load(assert_works(path, runs=False))
    assert (loaded.state_dict["turns"].shape, loaded.state_dict["turns"].is_meta) == ((2, 2), True)


def test_tied_and_strided_weights_stay_in_one_storage(tmp_path):
    base = torch.randn(4, 4, dtype=torch.complex64)
    buffers = dict(whole=base, again=base, turned=base.T, corner=base[1:, 2:], spread=base[0].expand(4, 4))
    model = Function(
        lambda self, x: ((self.whole * x + self.again @ self.turned + self.spread).real, self.corner.imag), **buffers
    )
    lowered = assert_works(export(model, (torch.ones(4, 4),), tmp_path / "in.pt2"))
    judge_module(lowered, model, (torch.randn(4, 4),))
    assert len({entry["path_name"] for entry in unpack(lowered)[WEIGHTS]["config"].values()}) == 1


def test_a_program_needs_no_sample_inputs(tmp_path):
    judge_small(assert_works(pack(unpack() | {SAMPLES: b""}, tmp_path / "in.pt2")))


def test_extra_files_keep_their_bytes(tmp_path):
    extra = {"extra/blob": bytes(range(256)), "extra/né là/vide": b"", "extra/A": b"1", "extra/a": b"2"}
    lowered = unpack(assert_works(pack(unpack() | extra, tmp_path / "in.pt2")))
    assert {name: lowered[name] for name in extra} == extra


def test_every_model_of_an_archive_is_lowered(tmp_path):
    models = {
        name: Function(lambda self, x: rotate(x) * self.gain, gain=torch.randn(2)) for name in ("prefill", "decode")
    }
    x = torch.randn(3, 2)
    package_pt2(
        str(tmp_path / "in.pt2"), exported_programs={k: torch.export.export(model, (x,)) for k, model in models.items()}
    )
    loaded = load_pt2(str(assert_works(tmp_path / "in.pt2"))).exported_programs
    assert_copied_whole(tmp_path / "in.pt2")
    for name, model in models.items():
        assert "complex" not in loaded[name].graph_module.code
        torch.testing.assert_close(loaded[name].module()(x), model(x))


@pytest.mark.parametrize("root", ["", "./", "mon modèle/", "Downloads/model/", "backslashes"])
def test_a_rezipped_archive_gives_the_same_output(root, tmp_path):
    members = unpack() | {"data/": b"", "data/weights/": b"", "models/.DS_Store": b"\0"}
    if root == "backslashes":
        root, members = "model\\", {name.replace("/", "\\"): data for name, data in members.items()}
    path = pack(members, tmp_path / "é  t.pt2", root, zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/models/._model.json", b"\0")
    call("run", SMALL, "-o", tmp_path / "plain.pt2", status=0)
    assert_works(path)
    assert (tmp_path / "output.pt2").read_bytes() == (tmp_path / "plain.pt2").read_bytes()


def test_an_archive_zipped_without_its_hidden_folder_is_made_loadable_again(tmp_path):
    members = {name: data for name, data in unpack().items() if not name.startswith(".")}
    judge_small(assert_works(pack(members, tmp_path / "in.pt2", "")))


def test_zeros_may_deflate_past_the_inflation_limit(tmp_path):
    model = Function(lambda self, x: x + self.zeros, zeros=torch.zeros(5 << 20))
    members = unpack(export(model, (torch.zeros(5 << 20),), tmp_path / "in.pt2"))
    path = pack(members, tmp_path / "in.pt2", compression=zipfile.ZIP_DEFLATED)
    call("run", path, "-o", tmp_path / "output.pt2", status=0)
    assert_copied_whole(path)


def test_the_output_may_replace_the_input_and_keeps_its_mode(tmp_path):
    path = Path(shutil.copy(SMALL, tmp_path / "only copy.pt2"))
    path.chmod(0o640)
    (tmp_path / "link.pt2").symlink_to(path)
    call("run", path, "-o", tmp_path / "link.pt2", "-p", "complex", "--verify", status=0)
    judge_small(path)
    assert (path.stat().st_mode & 0o777, (tmp_path / "link.pt2").is_symlink()) == (0o640, True)
    assert "complex" not in str(graph_of(unpack(path))["nodes"]).replace("view_as_complex", "")


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
def test_the_output_may_be_on_another_file_system():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        call("run", SMALL, "-o", Path(folder, "new", "out.pt2"), status=0)
        assert unpack(Path(folder, "new", "out.pt2")) == unpack()


def test_a_model_may_have_more_large_weights_than_the_process_has_descriptors(tmp_path):
    buffers = {f"w{number}": torch.full((1 << 18,), float(number)) for number in range(40)}
    path = export(Function(lambda self: torch.cat(list(self.buffers())), **buffers), (), tmp_path / "in.pt2")
    command("verify", path, path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)))


def test_stock_pytorch_reads_the_zip64_form(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ZIP64_FROM", 0)
    call("run", SMALL, "-o", tmp_path / "in.pt2", status=0)
    judge_small(tmp_path / "in.pt2")
    assert unpack(tmp_path / "in.pt2") == unpack()
    assert_works(tmp_path / "in.pt2")


def test_members_may_be_larger_than_and_lie_past_4_gb(tmp_path):
    zeros = bytes(1 << 20)

    class Sparse(io.FileIO):
        def write(self, data):
            return self.seek(len(data), os.SEEK_CUR) if data is zeros else super().write(data)

    members = {"large": ComputedBlob(4100 << 20, lambda: [zeros] * 4100), "after": ComputedBlob(3, lambda: [b"end"])}
    with Sparse(tmp_path / "large.zip", "w") as file:
        writer.write_zip(file, members)
    ours = read_members(Source.open(tmp_path / "large.zip"))
    with zipfile.ZipFile(tmp_path / "large.zip") as archive:
        assert archive.read("archive/after") == ours["archive/after"].read() == b"end"
        assert archive.getinfo("archive/large").file_size == ours["archive/large"].size == 4100 << 20


def test_a_live_program_keeps_the_values_of_a_conjugated_weight(tmp_path):
    model = Function(lambda self, x: (x * self.turns).imag, turns=torch.randn(2, dtype=torch.complex64).conj())
    lowering.save(torch.export.export(model, (torch.ones(2),)), tmp_path / "out.pt2")
    judge_module(tmp_path / "out.pt2", model, (torch.randn(2),))
