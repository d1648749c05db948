"""Each route by which stock PyTorch runs a file's code, with a harmless payload: it makes a marker in `tmp_path`."""

import contextlib
import io
import json
import os
import pickle
import sys

import pytest
import torch

import fixtures
import lowering
from lowering.bridge import operators
from lowering.ir import hazards
from lowering.passes import registry
from lowering.rewrite.fx import apply_function
from tests.archive.archives import (
    CONSTANTS,  # fmt: skip
    MODEL,  # fmt: skip
    PASSES,  # fmt: skip
    SAMPLES,  # fmt: skip
    SMALL,  # fmt: skip
    WEIGHTS,  # fmt: skip
    call,  # fmt: skip
    call_spec_of,  # fmt: skip
    every_command,  # fmt: skip
    every_pass,  # fmt: skip
    graph_of,  # fmt: skip
    pack,  # fmt: skip
    replaced,  # fmt: skip
    unpack,  # fmt: skip
)
from tests.programs import export

MODULE = "makes_a_marker_when_imported"
INPUTS = (torch.ones(3, 4),), {"shift": torch.ones(4)}


class Payload:
    def __init__(self, marker):
        self.marker = str(marker)
        self.source = f"__import__('os').makedirs({self.marker!r}, exist_ok=True)"

    def __reduce__(self):
        return os.makedirs, (self.marker, 0o777, True)

    def saved(self):
        buffer = io.BytesIO()
        torch.save(self, buffer)
        return buffer.getvalue()


@pytest.fixture
def payload(tmp_path, monkeypatch):
    payload = Payload(tmp_path / "marker")
    (tmp_path / f"{MODULE}.py").write_text(payload.source)
    monkeypatch.syspath_prepend(tmp_path)
    yield payload
    sys.modules.pop(MODULE, None)


def pickled_weight(members, payload):
    entry = members[WEIGHTS]["config"]["layers.0.bias"]
    entry["use_pickle"], members[f"data/weights/{entry['path_name']}"] = True, payload.saved()


def pickled_object(members, payload):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members[CONSTANTS]["config"]["thing"], members["data/constants/opaque_obj_0"] = entry, pickle.dumps(payload)


def object_posing_as_a_tensor(members, payload):
    members[CONSTANTS]["config"]["turns"]["path_name"] = "opaque_obj_0"
    members["data/constants/opaque_obj_0"] = pickle.dumps(payload).ljust(1024)


def output_context(kind, context):
    def edit(members, payload):
        leaf = {"type": None, "context": None, "children_spec": []}
        call_spec_of(members)["out_spec"] = json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf]}])

    return edit


def text(old, new):
    def edit(members, payload):
        members.update(replaced(members, old, json.dumps(new.format(payload.source))[1:-1]))

    return edit


def added_call(target, *values):
    def edit(members, payload):
        arguments = [("filename", {"as_string": payload.marker}), *values]
        graph = graph_of(members)
        graph["tensor_values"]["extra"] = graph["tensor_values"]["shift"]
        inputs = [{"name": name, "arg": arg, "kind": 1} for name, arg in arguments]
        node = {"target": target, "inputs": inputs, "outputs": [{"as_tensor": {"name": "extra"}}], "metadata": {}}
        graph["nodes"].insert(0, node)
        graph["nodes"][-1]["inputs"][1]["arg"] = {"as_tensor": {"name": "extra"}}

    return edit


def keyword_name(members, payload):
    clamp = next(node for node in graph_of(members)["nodes"] if "clamp" in node["target"])
    clamp["inputs"][-1].update(name=f"max = {payload.source}, min", kind=2)


def keyword_key(members, payload):
    spec = json.loads(call_spec_of(members)["in_spec"])
    spec[1]["children_spec"][1]["context"] = json.dumps([f"shift' if {payload.source} else 'shift"])
    call_spec_of(members)["in_spec"] = json.dumps(spec)


FACTORY = {"default_factory_module": MODULE, "default_factory_name": "make", "dict_context": ["a"]}
ENUM = json.dumps([{"__enum__": True, "fqn": f"{MODULE}:Colour", "name": "RED"}])
SYMBOL = "Symbol('s77', positive=True, integer=True)"
# These files are lowered as they are, and `inspect` warns in these words.
PASSED_THROUGH = {
    "samples": (lambda members, payload: members.update({SAMPLES: payload.saved()}), "os.makedirs"),
    "bare-samples": (lambda members, payload: members.update({SAMPLES: pickle.dumps(payload)}), "not plain data"),
    "samples-before-a-zip": (
        lambda members, payload: members.update({SAMPLES: pickle.dumps(payload) + members[SAMPLES]}),
        "plain",
    ),
    "weight": (pickled_weight, "layers.0.bias"),
    "object": (pickled_object, "thing"),
    "posing-object": (object_posing_as_a_tensor, "turns"),
    "enum": (output_context("builtins.dict", ENUM), MODULE),
    "factory": (output_context("collections.defaultdict", FACTORY), MODULE),
    "file-op": (
        added_call("torch.ops.aten.from_file.default", ("shared", {"as_bool": True}), ("size", {"as_int": 4})),
        "files",
    ),
}
REFUSED = {
    "shape": text(SYMBOL, "({} or " + SYMBOL + ")"),
    "guard": lambda members, payload: members[MODEL].update(guards_code=[f"not {payload.source}"]),
    "old-weights": lambda members, payload: members.update({"data/weights/model.pt": payload.saved()}),
}
# Further routes, for which it is not shown that stock PyTorch makes the marker.
ALSO_PASSED_THROUGH = {
    "function": (added_call("torch.os.makedirs"), "torch.os.makedirs"),
    "method-of-ops": (added_call("torch.ops.load_library.__call__"), "not operators"),
    "compiled": (lambda members, payload: members.update({"data/aotinductor/model/model.so": b""}), "AOTInductor"),
    "stray-model": (lambda members, payload: members.update({"models/other.text": b"{}"}), "other.text"),
}
ALSO_REFUSED = {
    "range": lambda members, payload: members[MODEL]["range_constraints"].update({payload.source: {}}),
    "argument-name": lambda members, payload: call_spec_of(members).update(
        forward_arg_names=["x", f"shift={payload.source}"]
    ),
    "keyword-key": keyword_key,
    "weight-name": text("layers.0.bias", 'layers.0.bias" if {} else "bias'),
    "value-name": text("linear_1", "a = {}; b"),
    "keyword-name": keyword_name,
    "device": text("cpu", "cpu') or {} or ('"),
}


def written(edit, payload, tmp_path):
    members = unpack()
    edit(members, payload)
    return pack(members, tmp_path / "in.pt2")


def use_in_every_way(path):
    for line in (*every_command(path), *every_pass(path), ("run", path, "-o", path.with_name("checked"), "--verify")):
        call(*line)
    call("inspect", path, "--graph")
    call("weights", path, "-o", path.with_name("weights.safetensors"))
    with contextlib.suppress(lowering.LoweringError):
        apply_function(lowering.load(path), lambda module: module.recompile() and None)
    for manifest in path.parent.glob("*/manifest.json"):
        call("verify", path, manifest.parent)
        if json.loads(manifest.read_text())["kind"] == "offload":
            with contextlib.suppress(lowering.LoweringError):
                lowering.runtime.load(manifest.parent)(*INPUTS[0], **INPUTS[1])


@pytest.mark.parametrize("name", PASSED_THROUGH | ALSO_PASSED_THROUGH)
def test_what_stock_pytorch_would_execute_is_warned_of_and_never_run(name, payload, tmp_path):
    edit, warning = (PASSED_THROUGH | ALSO_PASSED_THROUGH)[name]
    path = written(edit, payload, tmp_path)
    use_in_every_way(path)
    assert not os.path.exists(payload.marker)
    (hazard,) = hazards.find(lowering.load(path))
    assert warning in hazard
    assert hazard in "".join(call("inspect", path, status=0)[1:])


@pytest.mark.parametrize("name", REFUSED | ALSO_REFUSED)
def test_code_in_place_of_a_size_guard_or_name_is_refused(name, payload, tmp_path):
    path = written((REFUSED | ALSO_REFUSED)[name], payload, tmp_path)
    for line in every_command(path):
        call(*line, status=2)
    assert not os.path.exists(payload.marker)


@pytest.mark.parametrize("name", PASSED_THROUGH | REFUSED)
def test_stock_pytorch_does_make_the_marker(name, payload, tmp_path):
    """Without this, the tests above could pass on payloads that do nothing."""
    path = written(REFUSED.get(name) or PASSED_THROUGH[name][0], payload, tmp_path)
    with contextlib.suppress(Exception):
        torch.export.load(path).module()(*INPUTS[0], **INPUTS[1])
    assert os.path.exists(payload.marker)


def test_a_fixed_string_input_that_stock_pytorch_would_run_is_warned_of(payload, tmp_path):
    path = export(lambda x, mode: x + 1, (torch.ones(2), "MODE"), tmp_path / "in.pt2")
    members = unpack(path)
    text("MODE", "a' or {} or 'b")(members, payload)
    use_in_every_way(pack(members, path))
    assert not os.path.exists(payload.marker)
    assert "paste" in hazards.find(lowering.load(path))[0]
    with contextlib.suppress(Exception):
        torch.export.load(path).module()(torch.ones(2), "other")
    assert os.path.exists(payload.marker)


def test_every_pass_is_among_those_tried():
    assert {passes[-1].partition(":")[0] for passes in PASSES} == set(registry.names())


def test_ordinary_files_raise_no_warning():
    paths = [SMALL, *map(fixtures.path, ["llama4_text_dyn", "lumina_next", "qwen2_vl_grid_draft", "q_affine_block"])]
    assert [hazard for path in paths for hazard in hazards.find(lowering.load(path))] == []


@pytest.mark.parametrize(
    "op",
    ["aten.from_file.default", "aten.from_file.out", "debugprims.load_tensor.default", "c10d.send.default"]
    + ["load_library.__call__.default", "aten.add.__class__", "aten.__class__.default", "os.system", "torch.load"],
)
def test_only_registered_operators_that_stay_inside_the_program_resolve(op):
    with pytest.raises(operators.Unavailable):
        operators.resolve(op)


def test_no_operator_that_takes_a_file_name_resolves():
    words, found = ("file", "path", "url", "address"), []
    for schema in torch._C._jit_get_all_schemas():
        if any(
            str(argument.type) == "str" and any(word in argument.name for word in words)
            for argument in schema.arguments
        ):
            with contextlib.suppress(operators.Unavailable):
                found.append(operators.resolve(f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"))
    assert found == []


@pytest.mark.parametrize("passes", PASSES[-2:], ids=lambda passes: passes[-1])
@pytest.mark.parametrize("route", ["relative", "absolute", "link", "kind"])
def test_a_manifest_cannot_point_outside_its_folder(passes, route, payload, tmp_path):
    folder = tmp_path / "parts"
    call("run", SMALL, "-o", folder, *(flag for step in passes for flag in ("-p", step)), status=0)
    manifest = (folder / "manifest.json").read_text()
    name, kind = json.loads(manifest)["files"][0], json.loads(manifest)["kind"]
    outside = tmp_path / name
    outside.write_bytes((folder / name).read_bytes())
    if route == "link":
        (folder / name).unlink()
        (folder / name).symlink_to(outside)
    else:
        old, new = {"relative": (name, f"../{name}"), "absolute": (name, outside), "kind": (kind, MODULE)}[route]
        (folder / "manifest.json").write_text(manifest.replace(f'"{old}"', f'"{new}"'))
    cause = "newer lower-model" if route == "kind" else "outside its folder"
    assert cause in call("verify", SMALL, folder, status=2).err
    assert cause in call("run", SMALL, "-o", folder, "-p", "offload", status=2).err
    with pytest.raises(lowering.BadInput, match=cause):
        lowering.runtime.load(folder)
    assert outside.exists() and not os.path.exists(payload.marker)
