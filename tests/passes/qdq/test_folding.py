"""What fold keeps and restore refuses, and both among other passes."""

import zipfile

import pytest
import torch
from torch import nn

import fixtures
import lowering
from fixtures import quantized
from lowering import BadInput, CannotLower
from tests.judge import judge_module
from tests.passes.qdq.models import DECOMPOSED, dequantize, pair, per_channel, quantize
from tests.passes.qdq.truth import (
    EXACT,
    assert_records_are_true,
    assert_round_trip,
    calls,
    is_qdq,
    outline,
    run,
    without,
)
from tests.programs import export, lower


def small(x):
    return pair(pair(x, 0.02).sin(), 0.1).t().neg()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return export(small, [torch.linspace(-2, 2, 24).view(4, 6)], tmp_path_factory.mktemp("small") / "model.pt2")


@pytest.fixture
def folded(source, tmp_path):
    lower(source, tmp_path / "folded.pt2", "qdq:mode=fold")
    return tmp_path / "folded.pt2"


def edited(path, old, new):
    """A copy of the file with some text of its graph replaced."""
    with zipfile.ZipFile(path) as before, zipfile.ZipFile(path.with_name("edited.pt2"), "w") as after:
        for name in before.namelist():
            data = before.read(name)
            if name.endswith("models/model.json"):
                assert old.encode() in data
                data = data.replace(old.encode(), new.encode())
            after.writestr(name, data)
    return path.with_name("edited.pt2")


def test_fold_keeps_what_a_write_or_a_view_could_tell_apart(tmp_path, x):
    def model(x, pair=pair):
        y = x.sin()
        copy = pair(y, 0.1)
        y.add_(1)
        return (
            copy.neg(),
            y.cos(),
            pair(x[:, ::2], 0.1).view(-1),
            pair(x.exp(), 0.1).relu_(),
            pair(x, 0.1).mul_(2),
            x + 1,
        )

    source = export(model, [x], tmp_path / "model.pt2")
    assert not any(map(is_qdq, calls(assert_round_trip(source, tmp_path)[1])))
    judge_module(tmp_path / "folded.pt2", lambda x: model(x, lambda y, scale: y.clone()), (x,), **EXACT)


def test_fold_keeps_the_dtype_that_a_dequantize_gives(lowered, x):
    folded = lowered(lambda x: dequantize(quantize(x, 0.1), 0.1, out_dtype=torch.float16).neg(), x)[1]
    assert run(folded)[1][0].equal(-x.half())


def test_a_quantize_whose_codes_are_used_stays_and_is_reported(tmp_path, x):
    def model(x):
        codes = quantize(x, 0.1)
        return codes.t(), dequantize(codes, 0.1).neg(), pair(x.sin(), 0.2).neg()

    source = export(model, [x], tmp_path / "model.pt2")
    folded = assert_round_trip(source, tmp_path)[1]
    assert [node.name for node in calls(folded) if is_qdq(node)] == ["quantize_per_tensor"]
    (left,) = lower(source, tmp_path / "out.pt2", "qdq:mode=fold").passes[0].changes.left
    assert left.site.node == "quantize_per_tensor"


@pytest.mark.parametrize(("selector", "kept"), [("only=up+down", {"qkv", "out"}), ("skip=down", {"down"})])
def test_fold_leaves_the_modules_that_are_not_selected(selector, kept, tmp_path):
    source = fixtures.path("q_block_static")
    lower(source, tmp_path / "part.pt2", f"qdq:mode=fold,{selector}")
    linears = [node for node in calls(torch.export.load(tmp_path / "part.pt2")) if node.name.startswith("linear")]
    names = dict(zip(linears, ("qkv", "out", "up", "down"), strict=True))
    assert {name for node, name in names.items() if is_qdq(node.args[0])} == kept
    lower(tmp_path / "part.pt2", tmp_path / "back.pt2", "qdq:mode=restore")
    lower(source, tmp_path / "annotated.pt2", "qdq")
    assert outline(torch.export.load(tmp_path / "back.pt2")) == outline(torch.export.load(tmp_path / "annotated.pt2"))


def test_each_mode_may_run_twice(source, tmp_path):
    modes = [f"qdq:mode={mode}" for mode in ("annotate", "annotate", "fold", "fold", "annotate", "restore", "restore")]
    report = lower(source, tmp_path / "out.pt2", *modes)
    assert [step.changes.counts.get("restored") for step in report.passes[-2:]] == [4, 0]
    assert outline(torch.export.load(tmp_path / "out.pt2")) == outline(torch.export.load(source))


def replace_an_op(graph):
    graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[0].target = torch.ops.aten.cos.default


def insert_a_node(graph):
    node = graph.find_nodes(op="call_function", target=torch.ops.aten.t.default)[0]
    with graph.inserting_before(node):
        doubled = graph.call_function(torch.ops.aten.mul.Tensor, (node.args[0], 2))
    doubled.meta["val"] = node.args[0].meta["val"]
    node.args = (doubled,)


def bypass_a_node(graph):
    node = graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[0]
    node.replace_all_uses_with(node.args[0])
    graph.erase_node(node)


@pytest.mark.parametrize("edit", [replace_an_op, insert_a_node, bypass_a_node])
def test_restore_and_qparams_refuse_a_graph_that_stock_pytorch_changed(edit, folded, tmp_path):
    program = torch.export.load(folded)
    edit(program.graph)
    with pytest.raises(CannotLower, match="the graph changed"):
        [lowering.qparams(program, node) for node in program.graph.nodes]
    torch.export.save(program, tmp_path / "changed.pt2")
    with pytest.raises(CannotLower, match="the graph changed"):
        lower(tmp_path / "changed.pt2", tmp_path / "out.pt2", "qdq:mode=restore")
    assert not (tmp_path / "out.pt2").exists()


def test_restore_refuses_a_graph_that_stock_pytorch_decomposed(folded):
    with pytest.raises(CannotLower, match="the graph changed"):
        lowering.lower(torch.export.load(folded).run_decompositions(), "qdq:mode=restore")


def test_restore_refuses_edited_records_and_a_program_with_none(source, folded, tmp_path):
    with pytest.raises(CannotLower, match="the graph changed"):
        lower(edited(folded, "0.02", "0.03"), tmp_path / "out.pt2", "qdq:mode=restore")
    with pytest.raises(CannotLower, match="no records"):
        lower(source, tmp_path / "out.pt2", "qdq:mode=restore")


def test_records_of_a_newer_version_are_refused(folded, tmp_path):
    newer = edited(folded, r"\"qdq\": {\"version\": 1", r"\"qdq\": {\"version\": 2")
    with pytest.raises(BadInput, match="newer lower-model"):
        lower(newer, tmp_path / "out.pt2", "qdq")
    program = torch.export.load(newer)
    with pytest.raises(BadInput, match="newer lower-model"):
        lowering.qparams(program, calls(program)[0])


def test_qparams_refuses_a_program_with_no_records_and_a_node_of_another(source, folded):
    plain = torch.export.load(source)
    with pytest.raises(BadInput, match="no quantization records"):
        lowering.qparams(plain, calls(plain)[0])
    with pytest.raises(BadInput, match="not a node of this program"):
        lowering.qparams(torch.export.load(folded), calls(plain)[0])


def test_a_rewrite_after_fold_is_refused_in_one_run_and_drops_the_records_in_two(source, folded, tmp_path):
    with pytest.raises(BadInput, match="decompose would change the graph"):
        lower(source, tmp_path / "out.pt2", "qdq:mode=fold", "decompose:to=core")
    (warning,) = lower(folded, tmp_path / "core.pt2", "decompose:to=core").passes[0].changes.warnings
    assert "restore will refuse" in warning
    with pytest.raises(CannotLower, match="the graph changed"):
        lower(tmp_path / "core.pt2", tmp_path / "out.pt2", "qdq:mode=restore")
    program = torch.export.load(tmp_path / "core.pt2")
    with pytest.raises(CannotLower, match="records were dropped"):
        lowering.qparams(program, calls(program)[0])


@pytest.mark.parametrize(
    "passes", [["shard:mesh=tp2", "partition"], ["offload:level=leaf"]], ids=lambda passes: passes[-1]
)
def test_splitting_a_folded_program_warns_that_its_records_are_dropped(passes, folded, tmp_path):
    report = lower(folded, tmp_path / "parts", *passes, verify=True)
    assert any("restore will refuse" in warning for warning in report.passes[-1].changes.warnings)


class Mixed(nn.Module):
    """Something for every pass to rewrite, each between Q/DQ pairs."""

    def __init__(self):
        super().__init__()
        self.inner, self.plain = nn.Linear(6, 6), nn.Linear(6, 6)
        self.register_buffer("scales", torch.rand(6) / 99 + 0.001)
        self.register_buffer("zeros", torch.zeros(6, dtype=torch.int64))

    def forward(self, x):
        weight = per_channel(self.inner.weight, self.scales * 2, self.zeros, 0)
        y = pair(nn.functional.linear(pair(x, 0.02), weight), 0.03).unflatten(1, (3, 2))
        turned = torch.view_as_real(torch.view_as_complex(y) * torch.polar(torch.ones(3), torch.arange(3.0)))
        return self.plain(pair(turned, 0.04).flatten(1) + pair(torch.arange(6.0) / 9, 0.01))


@pytest.mark.parametrize("later", ["complex", "fold", "cast", "decompose:to=core"])
def test_another_pass_renews_the_records_of_what_it_replaces(later, tmp_path, x):
    source = export(Mixed(), [x], tmp_path / "model.pt2")
    lower(source, tmp_path / "late.pt2", later, "qdq")
    lower(source, tmp_path / "annotated.pt2", "qdq")
    report = lower(tmp_path / "annotated.pt2", tmp_path / "early.pt2", later)
    assert report.before.ops != report.after.ops
    early, late = (torch.export.load(tmp_path / f"{name}.pt2") for name in ("early", "late"))
    checked = assert_records_are_true(early)
    assert checked["chain"] >= 3
    assert checked == assert_records_are_true(late)
    assert outline(early) == outline(late)


def test_each_program_of_a_folder_has_records_of_its_own(tmp_path):
    lower(fixtures.path("q_llama_static"), tmp_path / "stages", "qdq", "offload:blocks=1")
    stage = torch.export.load(tmp_path / "stages" / "stage1.pt2")
    linears = [lowering.qparams(stage, node).inputs for node in calls(stage) if node.name.startswith("linear")]
    assert [(inputs["input"].params.dtype, inputs["weight"].params.axis) for inputs in linears] == [
        (torch.uint8, 0)
    ] * 7


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.register_buffer("turns", torch.polar(torch.ones(8, 8), torch.randn(8, 8)))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = (torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (8, 2))) * self.turns) for heads in (q, k))
        return self.out((q.flatten(2) @ k.flatten(2).mT).softmax(-1) @ v)


def test_a_quantized_model_with_complex_rotary_embeddings_goes_through_three_passes(tmp_path):
    x = torch.randn(2, 8, 16)
    original = quantized.pt2e(quantized.export(Rotary(), x))
    torch.export.save(original, tmp_path / "model.pt2")
    report = lower(tmp_path / "model.pt2", tmp_path / "out.pt2", "complex", "qdq", "prune", verify=True)
    assert report.verification
    assert report.passes[2].changes.counts["weights"] == 2
    judge_module(tmp_path / "out.pt2", original.module(), (x,), (x.flip(0),), imports=[DECOMPOSED])
    program = torch.export.load(tmp_path / "out.pt2")
    assert assert_records_are_true(program)["chain"] >= 2
    assert not any(value.is_complex() for value in run(program)[0].made.values() if isinstance(value, torch.Tensor))


def test_verify_compares_a_folded_program_with_its_nodes_put_back(source, folded, tmp_path):
    result = lowering.verify(source, folded)
    assert result
    assert result.max_error == 0
    assert "put back" in result.notes[-1]
    assert not lowering.verify(source, folded, atol=1e-6, rtol=0)
    other = export(lambda x: pair(pair(x, 0.02).sin(), 0.3).t().neg(), [torch.randn(4, 6)], tmp_path / "other.pt2")
    assert not lowering.verify(other, folded)


@pytest.mark.parametrize("name", ["q_cnn_per_tensor", "q_cnn_per_channel"])
def test_no_mode_needs_torch(name, tmp_path):
    passes = ["-pqdq", "-pqdq:mode=fold", "-pprune", "-pqdq:mode=restore"]
    report = without(["torch", "numpy"], "run", fixtures.path(name), "-o", tmp_path / "out.pt2", *passes)
    assert report["passes"][1]["counts"]["removed"] == report["passes"][3]["counts"]["restored"] > 0
