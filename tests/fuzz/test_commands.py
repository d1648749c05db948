"""Whole commands on programs, records, plans, recipes and manifests that are a little wrong. `call` fails on 70."""

import json
import re
import shutil
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.archive.archives import MODEL, SMALL, call, every_command, every_pass, pack, unpack
from tests.fuzz.mutations import examples, mutate, mutated

MEMBERS = unpack()
PLAN = {
    "version": 1,
    "mesh": {"dp": 1, "tp": 2},
    "modules": {"layers.0": "colwise", "layers.1": "rowwise"},
    "weights": {"layers.0.weight": ["tp", ""], "*.0.bias": [["dp", "tp"]]},
    "inputs": {"x": [None, ""]},
}
RECIPE = {"version": 1, "passes": ["prune", {"name": "qdq", "mode": "fold"}], "verify": False, "require": ["static"]}
FOLDERS = {"offload": ["-p", "offload:blocks=1"], "partition": ["-p", "shard:mesh=tp2,plan=auto", "-p", "partition"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    for name, passes in FOLDERS.items():
        call("run", SMALL, "-o", folder / name, *passes, status=0)
    marks = ["-p", "fold:bind=shift", "-p", "cast:storage=float8_e4m3fn", "-p", "shard:mesh=tp2,plan=auto"]
    call("run", SMALL, "-o", folder / "marked.pt2", *marks, status=0)
    return folder


def use(path):
    if call("inspect", path, "--graph").status == 0:
        for line in (*every_command(path), *every_pass(path), ("inspect", path, "--blocks", "--qparams")):
            call(*line)


@examples(0.08)
@given(mutated(MEMBERS[MODEL]))
def test_a_malformed_program_is_no_bug_in_any_command(folder, model):
    use(pack(MEMBERS | {MODEL: model}, folder / "in.pt2"))


@examples(0.04)
@given(st.data())
def test_malformed_records_are_no_bug_in_any_command(folder, data):
    members = unpack(folder / "marked.pt2")
    use(pack(members | {MODEL: data.draw(mutated(members[MODEL], within="custom"))}, folder / "in.pt2"))


def run_with(folder, name, document, *options):
    (folder / name).write_text(json.dumps(document))
    return call("run", SMALL, "--dry-run", *options).status


def with_plan(folder, plan):
    return run_with(folder, "plan.json", plan, "-p", f"shard:plan={folder / 'plan.json'}", "-p", "partition")


def with_recipe(folder, recipe):
    return run_with(folder, "recipe.json", recipe, "--recipe", folder / "recipe.json")


def test_the_documents_are_sound_before_they_are_changed(folder):
    assert (with_plan(folder, PLAN), with_recipe(folder, RECIPE | {"require": []})) == (0, 0)


@examples(0.3)
@given(mutated(PLAN))
def test_a_malformed_plan_is_followed_or_refused(folder, plan):
    assert with_plan(folder, plan) in (0, 2, 3)


@examples(0.2)
@given(mutated(RECIPE))
def test_a_malformed_recipe_is_followed_or_refused(folder, recipe):
    assert with_recipe(folder, recipe) in (0, 2, 3)


@pytest.mark.parametrize("kind", FOLDERS)
@examples(0.1)
@given(st.data())
def test_a_malformed_manifest_is_no_bug(folder, kind, data):
    manifest = shutil.copytree(folder / kind, folder / "copy", dirs_exist_ok=True) / "manifest.json"
    manifest.write_text(json.dumps(data.draw(mutated(json.loads(manifest.read_text())))))
    call("verify", SMALL, manifest.parent)
    call("inspect", manifest.parent)


def test_an_empty_list_is_no_dtype_in_a_manifest(folder):
    manifest = shutil.copytree(folder / "partition", folder / "listed") / "manifest.json"
    document = json.loads(manifest.read_text())
    document["inputs"][0]["dtype"] = []
    manifest.write_text(json.dumps(document))
    call("verify", SMALL, manifest.parent, status=2)


def test_split_weights_must_be_a_table(folder):
    manifest = shutil.copytree(folder / "partition", folder / "numbered") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"split_weights": 7}))
    assert "split_weights is not a table" in call("verify", SMALL, manifest.parent, status=2).err


def test_a_history_without_a_list_of_passes_is_shown_without_them(folder):
    members = unpack(folder / "marked.pt2")
    metadata = members[MODEL]["graph_module"]["metadata"]
    metadata["custom"], count = re.subn(r'("passes": ?)\[[^]]*\]', r"\g<1>7", metadata["custom"])
    path = pack(members, folder / "history.pt2")
    assert count == 1 and "history" in call("diff", folder / "marked.pt2", path).out
    assert "-p cast" not in call("inspect", path, status=0).out


def test_inspect_blames_a_move_without_an_operand_on_the_file(folder):
    use(pack(MEMBERS | {MODEL: mutate(MEMBERS[MODEL], Random(692))}, folder / "in.pt2"))
    assert "malformed" in call("inspect", folder / "in.pt2", status=2).err
