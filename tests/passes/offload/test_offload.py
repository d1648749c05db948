import copy
import json
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import fixtures
import lowering
from lowering import runtime
from lowering.errors import BadInput, CannotLower
from lowering.runtime.offload import Staged
from tests.blocks import Tied, Tower
from tests.judge import run_stock
from tests.programs import export, lower


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def stock_runner(folder):
    """The stages in stock PyTorch, joined as docs/offload.md says."""
    manifest = manifest_of(folder)
    modules = [torch.export.load(folder / stage["file"]).module() for stage in manifest["stages"]]

    @torch.no_grad()
    def run(*inputs):
        values = dict(zip(manifest["stages"][0]["inputs"], inputs, strict=True))
        for stage, module in zip(manifest["stages"], modules, strict=True):
            values.update(zip(stage["outputs"], module(*(values[name] for name in stage["inputs"])), strict=True))
        for write in manifest["writes"]:
            values[write["to"]].copy_(values[write["from"]])
        return [values[name] for name in manifest["outputs"]]

    return run


def weights_by_stage(folder):
    return [sorted(lowering.load(folder / name).weights) for name in manifest_of(folder)["files"]]


def assert_runs_like(folder, model, *calls):
    """In the runtime and in stock PyTorch, call after call, with the same effect on the inputs."""
    for runner in (runtime.load(folder), stock_runner(folder)):
        eager = copy.deepcopy(model)
        for call in calls:
            ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
            with torch.no_grad():
                expected = pytree.tree_leaves(eager(*theirs))
            torch.testing.assert_close(pytree.tree_leaves(runner(*ours)), expected)
            torch.testing.assert_close(ours, theirs)


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    model = Tower()
    path = tmp_path_factory.mktemp("tower") / "tower.pt2"
    return model, export(model, (torch.randn(3, 8),), path, dynamic=({0: Dim("rows", max=64)},))


def skip_connections(self, x):
    kept = [x := self.first(x)]
    for block in self.blocks:
        kept.append(x := block(x))
    return self.last(sum(kept)), kept[1], None, 3


def counting(self, x):
    self.total.add_(x.sum(0))
    early = self.total[:4]
    x = self.blocks[0](x + self.total)
    self.total.mul_(0.5)
    x = self.blocks[2](self.blocks[1](x))
    self.latest.copy_(x[0])
    return self.last(x) + early


def overwriting(self, x):
    x.mul_(2)
    view = (y := self.blocks[0](x))[:, :2]
    z = self.blocks[1](y)
    view.add_(1)
    x.add_(z)
    return self.blocks[2](y)


def derived_sizes(self, x):
    rows = x.shape[0]
    y = self.blocks[0](torch.cat([x, x, x[:1]]))
    y = self.blocks[1](y[1 : rows + 1])
    return self.blocks[2](y).reshape(rows, -1) * (rows / 4)


def data_sizes(self, x):
    level, kept = x.mean().item(), x[x[:, 0] > 0]
    y = self.blocks[0](torch.cat([kept, kept]))
    return self.blocks[2](self.blocks[1](y) * (level + 1)).sum(0) + kept.shape[0]


def regions(self, x):
    with torch.no_grad():
        x = self.blocks[0](self.first(x))
        with torch.autocast("cpu", torch.bfloat16):
            y = self.blocks[2](self.blocks[1](x))
            y = self.last(y)
    return y.float() + x.sum()


def branching(self, x):
    y = self.blocks[0](x)
    y = torch.cond(y.sum() > 0, lambda z: self.blocks[1](z), lambda z: z * 2, (y,))
    return self.blocks[2](y)


def printing(self, x):
    for block in self.blocks:
        torch.ops.aten._print("")
        x = block(x)
    return x


@pytest.mark.parametrize(
    "body, decompose",
    [
        *((body, False) for body in (skip_connections, derived_sizes, data_sizes, regions, branching)),
        *((body, decompose) for body in (counting, overwriting) for decompose in (False, True)),
        (printing, True),
    ],
)
@pytest.mark.sweep
def test_stages_do_what_the_model_does(tmp_path, body, decompose):
    model = Tower(body, total=torch.zeros(8), latest=torch.zeros(8))
    x, dynamic = torch.randn(4, 8), ({0: Dim.DYNAMIC},)
    source = export(copy.deepcopy(model), (x,), tmp_path / "in.pt2", dynamic=dynamic, decompose=decompose)
    lower(source, tmp_path / "out", "offload", verify=True)
    assert len(manifest_of(tmp_path / "out")["stages"]) >= 3
    assert_runs_like(tmp_path / "out", model, (torch.randn(4, 8),), (torch.randn(7, 8),), (-x,))


def test_an_input_whose_size_is_derived_still_names_its_symbol(tmp_path):
    model = Tower()
    source = export(model, (torch.randn(7, 8),), tmp_path / "in.pt2", dynamic=({0: 2 * Dim("half") + 1},))
    lower(source, tmp_path / "out", "offload:blocks=2")
    assert_runs_like(tmp_path / "out", model, (torch.randn(11, 8),))


def test_each_stage_holds_only_its_own_weights(tower, tmp_path):
    model, source = tower
    lower(source, tmp_path / "out", "offload:blocks=2")
    groups = [("first",), ("blocks.0", "blocks.1"), ("blocks.2",), ("last",)]
    assert weights_by_stage(tmp_path / "out") == [
        sorted(name for name in model.state_dict() if name.startswith(group)) for group in groups
    ]


def test_at_the_leaf_level_each_layer_is_a_stage(tower, tmp_path):
    model, source = tower
    lower(source, tmp_path / "out", "offload:level=leaf")
    layers = ["first", *(f"blocks.{at}.{name}" for at in range(3) for name in ("norm", "up", "down")), "last"]
    assert weights_by_stage(tmp_path / "out") == [[f"{name}.bias", f"{name}.weight"] for name in layers]
    assert_runs_like(tmp_path / "out", model, (torch.randn(5, 8),))


@pytest.mark.parametrize("limit, size, count", [("1MB", 10**6, 1), ("2.5KiB", 2560, 2), ("700", 700, 7)])
def test_no_stage_is_over_max_bytes(tower, tmp_path, limit, size, count):
    lower(tower[1], tmp_path / "out", f"offload:max_bytes={limit}", verify=True)
    stages = [lowering.load(path) for path in (tmp_path / "out").glob("*.pt2")]
    assert len(stages) == count
    assert max(sum(weight.blob.size for weight in stage.weights.values()) for stage in stages) <= size


def test_a_limit_that_one_layer_breaks_is_refused_with_the_least_that_works(tower, tmp_path):
    with pytest.raises(CannotLower, match=r"(?s)in blocks\.0\.up.*max_bytes=576 "):
        lower(tower[1], tmp_path / "out", "offload:max_bytes=500")
    assert not (tmp_path / "out").exists()
    lower(tower[1], tmp_path / "out", "offload:max_bytes=576")


@pytest.mark.parametrize("options", ["blocks=0", "max_bytes=0", "max_bytes=lots", "blocks=2,level=leaf"])
def test_bad_options_are_refused(tower, tmp_path, options):
    with pytest.raises(BadInput):
        lower(tower[1], tmp_path / "out", f"offload:{options}")


def test_a_model_without_blocks_is_cut_only_by_layer_or_size(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    source = export(model, (torch.randn(1, 4),), tmp_path / "in.pt2")
    with pytest.raises(CannotLower, match="level=leaf"):
        lower(source, tmp_path / "out", "offload")
    assert lower(source, tmp_path / "out", "offload:max_bytes=80", verify=True).passes[0].changes.counts["stages"] == 2


def test_a_tied_weight_goes_to_both_stages_and_a_slice_leaves_its_storage_behind(tmp_path):
    model = Tied()
    model.register_buffer("flat", torch.randn(100_000))
    model.blocks[0].up.weight.data = model.flat[1000:1512].view(32, 16)
    ids = torch.randint(50, (2, 3))
    report = lower(export(model, (ids,), tmp_path / "in.pt2"), tmp_path / "out", "offload")
    assert report.passes[0].changes.counts["repeated_bytes"] == 50 * 16 * 4
    assert max(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 100_000
    assert_runs_like(tmp_path / "out", model, (ids,))


def test_weights_that_are_dequantized_up_front_go_to_the_blocks_that_use_them(tmp_path):
    lower(fixtures.path("q_llama_static"), tmp_path / "out", "offload", verify=True)
    frozen = [sum("frozen" in name for name in names) for names in weights_by_stage(tmp_path / "out")]
    assert frozen == [0, 7, 7, 1]


def test_complex_cast_and_offload_work_together_on_qwenimage(tmp_path):
    lower(fixtures.path("qwenimage"), tmp_path / "out", "complex", "cast", "offload", verify=True)
    manifest, call = manifest_of(tmp_path / "out"), fixtures.references("qwenimage")[1]
    inputs = pytree.tree_leaves((call["args"], call["kwargs"]))
    values = dict(zip(manifest["stages"][0]["inputs"], inputs, strict=True))
    for stage in manifest["stages"]:
        (outputs,) = run_stock(
            tmp_path / "out" / stage["file"], [(tuple(values[name] for name in stage["inputs"]), {})]
        )
        values.update(zip(stage["outputs"], outputs, strict=True))
    (stock,), (expected,) = (values[name] for name in manifest["outputs"]), call["outputs"]
    assert len(manifest["stages"]) == 4 and not any("complex" in kind for kind in manifest["types"].values())
    assert 0 < (stock - expected).norm() / expected.norm() < 0.05
    torch.testing.assert_close(runtime.load(tmp_path / "out")(*call["args"], **call["kwargs"]), (stock,))


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


pytree._register_namedtuple(Pair, serialized_type_name="tests.blocks.Pair")


class Structured(Tower):
    def forward(self, batch, scale=1, *, shift):
        y = self.straight(batch["x"] + batch["more"][0][: batch["x"].shape[0]]) * scale + shift
        return {"pair": Pair(y, y * 2), "rest": [y.sum()]}


def test_the_runtime_takes_and_returns_the_originals_structure_and_keeps_its_guards(tmp_path):
    model, shift = Structured(), torch.randn(4)
    batch = {"x": torch.randn(3, 8), "more": [torch.randn(6, 8)]}
    dynamic = {"batch": {"x": {0: Dim.DYNAMIC}, "more": [{0: Dim.DYNAMIC}]}, "scale": None, "shift": None}
    source = export(model, (batch, 2), tmp_path / "in.pt2", kwargs={"shift": shift}, dynamic=dynamic)
    assert lowering.load(source).guards
    lower(source, tmp_path / "out", "offload:blocks=2")
    run = runtime.load(tmp_path / "out", prefetch=False)
    result = run(dict(reversed(batch.items())), shift=shift, scale=2)
    assert type(result["pair"]) is Pair
    torch.testing.assert_close(result, model(batch, 2, shift=shift))
    with pytest.raises(BadInput, match=r"takes \(batch, scale, shift=\)"):
        run(batch, 2)
    with pytest.raises(BadInput, match="the argument batch"):
        run({"x": batch["x"]}, 2, shift=shift)
    with pytest.raises(CannotLower, match="scale is 2"):
        run(batch, 3, shift=shift)
    too_long = batch | {"x": torch.randn(9, 8)}
    with pytest.raises(CannotLower, match="guard"):
        run(too_long, 2, shift=shift)
    with pytest.raises(AssertionError, match="Guard failed"):
        stock_runner(tmp_path / "out")(too_long["x"], batch["more"][0], 2, shift)


def test_a_model_output_comes_back_with_its_fields_and_imports_nothing(tmp_path):
    lower(fixtures.path("llama4_text_modeloutput"), tmp_path / "out", "offload")
    call = fixtures.references("llama4_text_modeloutput")[1]
    torch.testing.assert_close(runtime.load(tmp_path / "out")(*call["args"]).logits, call["outputs"][0])
    manifest = tmp_path / "out" / "manifest.json"
    manifest.write_text(manifest.read_text().replace("transformers.modeling_outputs", "not_installed"))
    torch.testing.assert_close(runtime.load(tmp_path / "out")(*call["args"]).logits, call["outputs"][0])


def test_weights_and_inputs_move_to_the_device(tower, tmp_path):
    lower(tower[1], tmp_path / "out", "offload")
    result = runtime.load(tmp_path / "out", device="meta")(torch.randn(5, 8))
    assert (result.device.type, result.shape) == ("meta", (5, 4))
    with pytest.raises(BadInput, match="the device abacus cannot be used"):
        runtime.load(tmp_path / "out", device="abacus")


def test_only_the_running_stage_and_the_next_are_in_memory(tower, tmp_path, monkeypatch):
    lower(tower[1], tmp_path / "out", "offload:level=leaf")
    read, held, most = Staged._read, [], []

    def watched(self, at):
        program, values = read(self, at)
        held.append([weakref.ref(tensor) for tensor in values.values()])
        most.append(sum(any(ref() is not None for ref in refs) for refs in held))
        return program, values

    monkeypatch.setattr(Staged, "_read", watched)
    runtime.load(tmp_path / "out")(torch.randn(2, 8))
    assert len(most) == 11 and max(most) <= 2


def promoted(self, x):
    wide = torch.ops.aten._to_copy(self.small, dtype=torch.float32)
    spread = torch.ops.aten._to_copy(self.small, dtype=torch.float32) * x
    return self.straight(wide * 3 + wide + spread)


def test_the_runtime_scales_a_widened_weight_in_place_and_nothing_that_is_read_again(tmp_path):
    x, cast = torch.randn(3, 8), tmp_path / "cast.pt2"
    lower(export(Tower(promoted, small=torch.randn(8).half()), (x,), tmp_path / "in.pt2"), cast, "cast")
    lower(cast, tmp_path / "out", "offload")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = runtime.load(tmp_path / "out")(x)
    assert sum(event.name == "aten::mul_" for event in profile.events()) == 8
    torch.testing.assert_close([[result]], run_stock(cast, [((x,), {})]), atol=0, rtol=0)


def test_a_damaged_manifest_is_refused_field_by_field(tower, tmp_path):
    folder = tmp_path / "out"
    lower(tower[1], folder, "offload")
    good = manifest_of(folder)
    fields = [(key,) for key in sorted(good.keys() - {"types"})]
    fields += [("call", key) for key in ("inputs", "outputs", "named_tuples")]
    fields += [("stages", 1, key) for key in ("file", "inputs", "outputs")]
    edits = [(path, junk) for path in fields for junk in (None, "x", ["nowhere"], [{"to": "a", "from": "b"}])]
    edits += [(("stages",), good["stages"][::-1]), (("files",), ["../in.pt2"]), (("state",), {good["outputs"][0]: "w"})]
    for path, junk in edits:
        entry = manifest = copy.deepcopy(good)
        for key in path[:-1]:
            entry = entry[key]
        entry[path[-1]] = junk
        (folder / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(BadInput):
            runtime.load(folder)
    (folder / "manifest.json").write_text(json.dumps(good))
    (folder / "stage2.pt2").write_bytes((folder / "stage1.pt2").read_bytes())
    with pytest.raises(BadInput, match="stage2.pt2 is not the stage"):
        runtime.load(folder)


def test_pretrained_smollm2_in_stages_gives_the_originals_logits(smollm2, tmp_path):
    report = lower(fixtures.path("smollm2"), tmp_path / "out", "offload:blocks=4")
    counts = report.passes[0].changes.counts
    assert counts["stages"] == 10 and counts["resident_bytes"] < 0.35 * report.input_bytes
    ids, expected = smollm2
    torch.testing.assert_close(runtime.load(tmp_path / "out")(ids), expected, atol=0, rtol=0)
