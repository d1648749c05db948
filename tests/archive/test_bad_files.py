import io
import json
import os
import pickle
import struct
import tarfile
import tracemalloc
import zipfile

import pytest
import safetensors.torch
import torch

import fixtures
import lowering
from lowering.archive import limits
from lowering.rewrite.soundness import first_fault
from tests.archive.archives import (
    MODEL,
    SMALL,
    WEIGHTS,
    call,
    call_spec_of,
    every_command,
    graph_of,
    pack,
    replaced,
    unpack,
)


def assert_refused(path, cause):
    for line in every_command(path):
        result = call(*line, status=2)
        assert result.out == "" and result.err.count("\n") == 1, result
        assert cause in result.err and path.name in result.err
    assert not path.with_name("output.pt2").exists()


def onnx_model(path):
    import onnx

    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), path, format="protobuf")


def tarball(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(SMALL, "model.pt2")


def flipped(needle):
    def write(path):
        data = bytearray(SMALL.read_bytes())
        data[data.index(needle(unpack()))] ^= 1
        path.write_bytes(data)

    return write


def duplicated(name):
    def write(path):
        with zipfile.ZipFile(pack(unpack(), path), "a") as archive:
            archive.writestr(name, b"0")

    return write


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"
MARKS = {"archive_format": b"pt2", "archive_version": b"0"}
OTHER_FILES = {
    "empty": (lambda path: path.touch(), "is empty"),
    "missing": (lambda path: None, "No such file"),
    "pipe": (os.mkfifo, "not a regular file"),
    "text": (lambda path: path.write_text("hello"), "not a zip archive"),
    "page": (lambda path: path.write_text("\n<!DOCTYPE html><title>Sign in</title>"), "web page"),
    "truncated": (lambda path: path.write_bytes(SMALL.read_bytes()[:-200]), "truncated"),
    "flipped-json": (flipped(lambda members: b"graph_module"), "CRC"),
    "flipped-weight": (flipped(lambda members: members["data/weights/weight_0"]), "weight_0 is damaged"),
    "lfs": (lambda path: path.write_bytes(LFS), "git lfs pull"),
    "checkpoint": (lambda path: torch.save({"w": torch.ones(2)}, path), "torch.save checkpoint"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps({})), "pickle"),
    "torchscript": (lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), path), "TorchScript"),
    "onnx": (onnx_model, "ONNX"),
    "safetensors": (lambda path: safetensors.torch.save_file({"w": torch.ones(2)}, path), "safetensors"),
    "tar": (tarball, "unpack it"),
    "zipped": (lambda path: pack({"model.pt2": SMALL.read_bytes()}, path), "unpack it"),
    "aoti": (lambda path: pack(MARKS | {"data/aotinductor/model/a.so": b""}, path), "AOTInductor"),
    "2.7": (lambda path: pack({"serialized_exported_program.json": {}, "version": b"8.7"}, path, ""), "upgrade it"),
    "exir": (lambda path: pack({"serialized_exported_program.json": {}, "version": b"5.4"}, path, ""), "exir.load"),
    "2.8": (lambda path: pack(MARKS | {MODEL: {}, "data/weights/model.pt": b""}, path), "upgrade it"),
    "bzip2": (lambda path: pack(unpack(), path, compression=zipfile.ZIP_BZIP2), "other than deflate"),
    "duplicate": (duplicated("archive/data/weights/weight_0"), "duplicate member"),
    "duplicate-case": (duplicated("archive/data/weights/WEIGHT_0"), "duplicate member"),
    "two-roots": (duplicated("another/archive_format"), "two archives"),
    "climbing": (duplicated("archive/../../name"), "leads out"),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_file_that_is_no_whole_program_is_named_for_what_it_is(name, tmp_path):
    write, cause = OTHER_FILES[name]
    write(tmp_path / "bad.pt2")
    assert_refused(tmp_path / "bad.pt2", cause)


def nested(depth):
    return [nested(depth - 1)] if depth else []


def with_size(text):
    return lambda members: members.update(replaced(members, "Symbol('s77', positive=True, integer=True)", text))


def with_named_tuples(records):
    return lambda members: members[MODEL]["graph_module"].update(treespec_namedtuple_fields=records)


def deep_call_spec(members):
    tree = '{"type": "builtins.list", "context": "null", "children_spec": ['
    call_spec_of(members)["out_spec"] = "[1, " + tree * 100 + "]}" * 100 + "]"


def branching_leaf(members):
    protocol, leaf = json.loads(call_spec_of(members)["out_spec"])
    call_spec_of(members)["out_spec"] = json.dumps([protocol, leaf | {"children_spec": [leaf]}])


EDITS = {
    "short-weight": (lambda members: members.update({"data/weights/weight_0": b"1234"}), "has 4 bytes"),
    "emptied-weight": (lambda members: members.update({"data/weights/weight_0": b""}), "has 0 bytes"),
    "lost-weight": (lambda members: members.pop("data/weights/weight_0"), "weight_0 is missing"),
    "unlisted-weight": (lambda members: members[WEIGHTS]["config"].pop("calls"), "calls is missing"),
    "other-dtype": (
        lambda members: members[WEIGHTS]["config"]["calls"]["tensor_meta"].update(dtype=4),
        "stored as int32",
    ),
    "newer-schema": (lambda members: members[MODEL]["schema_version"].update(major=9), "newer major version"),
    "newer-layout": (lambda members: members.update(archive_version=b"1"), "upgrade lower-model"),
    "big-endian": (lambda members: members.update(byteorder=b"big"), "little-endian"),
    "undefined": (lambda members: graph_of(members)["nodes"].pop(1), "where it is not defined"),
    "out-of-order": (lambda members: graph_of(members)["nodes"].reverse(), "where it is not defined"),
    "defined-twice": (lambda members: graph_of(members)["nodes"].append(graph_of(members)["nodes"][1]), "twice"),
    "not-json": (lambda members: members.update({MODEL: b"{"}), "malformed"),
    "deep-json": (lambda members: members.update({MODEL: b'{"a":' + b"[" * 10**6}), "nested too deeply"),
    "deep-call-spec": (deep_call_spec, "nested more than 64"),
    "branching-leaf": (branching_leaf, "has children"),
    "deep-argument": (
        lambda members: graph_of(members)["nodes"][0]["inputs"][1].update(arg={"as_new": nested(99)}),
        "64",
    ),
    "long-size": (with_size("Add(" + "s77, " * 30_000 + ")"), "characters long"),
    "deep-size": (with_size("Abs(" * 99 + "s77" + ")" * 99), "nested more than 64"),
    "wide-size": (with_size("Mul(" + "Add(s77, 1), " * 40 + ")"), "multiplies out"),
    "deep-guard": (lambda members: members[MODEL].update(guards_code=["1" + " + 1" * 300]), "nested more than 200"),
    "odd-verifiers": (lambda members: members[MODEL].update(verifiers=2), "expected list, found '2'"),
    "odd-named-tuples": (with_named_tuples(7), "expected dict, found '7'"),
    "odd-field-names": (with_named_tuples({"Pair": {"field_names": [7]}}), "expected str, found '7'"),
    "size-by-zero": (with_size("FloorDiv(s77, Integer(0))"), "divides by zero"),
    "far-stride": (
        lambda members: graph_of(members)["tensor_values"]["c_turns"].update(strides=[{"as_int": 2**62}]),
        "reach",
    ),
    "huge-size": (with_size("Pow(9, Pow(9, Pow(9, 9)))"), "too large"),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_malformed_program_is_refused_with_its_cause(name, tmp_path):
    members, (edit, cause) = unpack(), EDITS[name]
    edit(members)
    assert_refused(pack(members, tmp_path / "bad.pt2"), cause)


@pytest.mark.parametrize("member", [MODEL, "data/weights/weight_0", "data/sample_inputs/model.pt", "extra/notes"])
def test_a_member_that_inflates_past_the_limit_is_refused_unread(member, tmp_path):
    path = pack(unpack() | {member: b" " * (20 << 20)}, tmp_path / "bad.pt2", compression=zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        with pytest.raises(lowering.BadInput, match="inflates to"):
            lowering.load(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_member_that_lies_about_its_size_is_not_inflated_further(tmp_path):
    path = pack(unpack() | {MODEL: b" " * (20 << 20)}, tmp_path / "bad.pt2", compression=zipfile.ZIP_DEFLATED)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 20 << 20), struct.pack("<I", 100)))
    assert_refused(path, "longer than its header says")


def test_json_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "JSON_BYTES", 1000)
    with pytest.raises(lowering.BadInput, match="over the limit of 1000 bytes"):
        lowering.load(SMALL)


def test_members_that_share_their_bytes_are_refused(tmp_path):
    buffer = pack(unpack() | {"extra/0": bytes(50_000)}, io.BytesIO())
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("archive/extra/1", b"")
        first, second = archive.getinfo("archive/extra/0"), archive.getinfo("archive/extra/1")
        for field in ("header_offset", "file_size", "compress_size", "CRC"):
            setattr(second, field, getattr(first, field))
    (tmp_path / "bad.pt2").write_bytes(buffer.getvalue())
    assert_refused(tmp_path / "bad.pt2", "overlap")


def test_a_recorded_type_that_a_pass_trips_over_is_blamed_on_the_file(tmp_path):
    members = unpack()
    graph_of(members)["tensor_values"]["unflatten"]["sizes"][2] = {"as_int": 3}
    path = pack(members, tmp_path / "bad.pt2")
    error = call("run", path, "-n", "-p", "decompose:to=core", status=2).err
    assert "gives float32[s77, 2, 2], but the file says float32[s77, 2, 3] (node unflatten" in error
    for program in (path, lowering.load(path)):
        with pytest.raises(lowering.BadInput, match=r"bad\.pt2: the graph is malformed: .*node unflatten"):
            lowering.lower(program, "decompose:to=core")


def test_a_misnamed_argument_that_a_pass_trips_over_is_blamed_on_the_file(tmp_path):
    members = unpack()
    next(node for node in graph_of(members)["nodes"] if "view_as_complex" in node["target"])["inputs"][0]["name"] = "z"
    error = call("run", pack(members, tmp_path / "bad.pt2"), "-n", "-p", "complex", status=2).err
    assert "is not given its argument self" in error


@pytest.mark.parametrize(
    ("op", "argument", "step", "cause"),
    [
        ("cond", {"as_tensor": {"name": "shift"}}, "fold:bind=shift", "branches on float32[4], which is not one value"),
        ("linear", {"as_none": True}, "decompose:to=core", "is not given its argument input"),
        ("view_as_real", {"name": "mul"}, "decompose:to=core", "is not given its argument self"),
    ],
)
def test_a_wrong_operand_that_a_pass_trips_over_is_blamed_on_the_file(op, argument, step, cause, tmp_path):
    members = unpack()
    [node for node in graph_of(members)["nodes"] if op in node["target"]][-1]["inputs"][0]["arg"] = argument
    assert cause in call("run", pack(members, tmp_path / "bad.pt2"), "-n", "-p", step, status=2).err


def test_a_size_that_comes_to_a_division_by_zero_is_named(tmp_path):
    members, size = unpack(), "FloorDiv(Symbol('s77', positive=True, integer=True), Add(Integer(1), Integer(-1)))"
    graph_of(members)["tensor_values"]["clamp"]["storage_offset"] = {"as_expr": {"expr_str": size, "hint": None}}
    report = call("run", pack(members, tmp_path / "bad.pt2"), "-n", "-p", "decompose:to=core").out
    assert "left: aten.linear: the shape expression s77//(1 - 1) cannot be computed" in report


def test_a_weight_that_two_inputs_read_is_not_split(tmp_path):
    members = unpack()
    members[MODEL]["graph_module"]["signature"]["input_specs"][1]["parameter"]["parameter_name"] = "layers.1.bias"
    passes = ["-p", "shard:mesh=tp2,plan=auto", "-p", "partition"]
    error = call("run", pack(members, tmp_path / "bad.pt2"), "-o", tmp_path / "ranks", *passes, status=3).err
    assert "several inputs read the weight layers.1.bias" in error and not (tmp_path / "ranks").exists()


@pytest.mark.parametrize("name", ["llama4_text_dyn", "lumina_next", "qwen2_5_vl_grid_draft", "q_affine_block"])
@pytest.mark.sweep
def test_a_sound_file_is_never_blamed_for_a_bug(name):
    assert first_fault(lowering.load(fixtures.path(name))) is None
