import pytest
import torch
from torch.export import Dim

import fixtures
from lowering.driver import requirements
from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from tests.judge import judge, judge_module, run_stock
from tests.programs import Function, command, export, lower, ops_of


def test_gpt2_reaches_core_aten_with_the_same_bytes_in_another_process(tmp_path):
    source, output = fixtures.path("gpt2"), tmp_path / "a.pt2"
    lower(source, output, "decompose:to=core")
    requirements.check(storage.load(output), ["core-aten"])
    calls = [torch.export.load(source).example_inputs]
    judge(output, calls, run_stock(source, calls))
    command("run", source, "-o", tmp_path / "b.pt2", "-p", "decompose:to=core")
    assert (tmp_path / "b.pt2").read_bytes() == output.read_bytes()


def test_gpt2_keeps_its_dynamic_length_and_its_guards(tmp_path):
    from transformers import GPT2Config, GPT2Model

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt2 = GPT2Model(GPT2Config(vocab_size=32, n_positions=32, n_embd=16, n_layer=1, n_head=2))

        def forward(self, ids):
            return self.gpt2(ids, use_cache=False).last_hidden_state if ids.shape[1] % 2 == 0 else ids

    model, calls = Hidden().eval(), [(torch.randint(32, (2, length)),) for length in (6, 14, 7)]
    source = export(model, calls[0], tmp_path / "a.pt2", dynamic=[{1: Dim.AUTO}])
    lower(source, tmp_path / "b.pt2", "decompose", require=("core-aten",))
    judge_module(tmp_path / "b.pt2", model, *calls[:2])
    with pytest.raises(AssertionError, match="Guard failed"):
        run_stock(tmp_path / "b.pt2", [(calls[2], {})])


def test_require_ends_with_status_3_names_the_node_and_writes_nothing(tmp_path):
    result = command("run", fixtures.path("fnet_dyn"), "-o", tmp_path / "a.pt2", "--require", "real,static", status=3)
    assert "node fft_fftn" in result.stderr and "has a dynamic shape" in result.stderr
    assert not list(tmp_path.iterdir())


def test_functional_keeps_whole_the_ops_that_stock_keeps(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    source = export(layer, [torch.randn(2, 5, 8)], tmp_path / "a.pt2")
    lower(source, tmp_path / "b.pt2", "decompose:to=functional")
    stock = {str(node.target) for node in torch.export.load(source).run_decompositions({}).graph.nodes}
    assert (
        {"aten.linear.default", "aten.scaled_dot_product_attention.default"} <= set(ops_of(tmp_path / "b.pt2")) <= stock
    )
    judge_module(tmp_path / "b.pt2", layer, (torch.randn(2, 5, 8),))


def test_guards_and_annotations_stay(tmp_path):
    def function(x):
        return torch.nn.functional.silu(x).reshape(-1, 4) if x.shape[0] % 4 == 0 else x

    program = storage.load(export(function, [torch.randn(8)], tmp_path / "raw.pt2", dynamic=[{0: Dim.AUTO}]))
    silu = next(node for node in program.graph if node.packet == "aten.silu")
    silu.annotate("note", {"of": silu.result})
    with (tmp_path / "a.pt2").open("wb") as file:
        storage.write(program, file)
    lower(tmp_path / "a.pt2", tmp_path / "b.pt2", "decompose")
    (heir,) = (node for node in storage.load(tmp_path / "b.pt2").graph if node.annotations)
    assert (heir.op, heir.annotations) == ("aten.mul.Tensor", {"note": {"of": heir.result}})
    judge_module(tmp_path / "b.pt2", Function(function), (torch.randn(20),))
    with pytest.raises(AssertionError, match="Guard failed"):
        torch.export.load(tmp_path / "b.pt2").module()(torch.randn(10))


def test_regions_are_inlined_and_branches_are_decomposed(tmp_path):
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.nn.functional.linear(x, w)
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                z = x @ w
        picked = z[z > 0].sum() + z.max().item()
        return y, torch.cond(picked > 9, lambda a: a.clone().mul_(2).t(), lambda a: a.softmax(0).t(), (z,))

    x, w = torch.randn(3, 4), torch.randn(4, 4)
    lower(export(function, [x, w], tmp_path / "a.pt2"), tmp_path / "b.pt2", "decompose")
    requirements.check(storage.load(tmp_path / "b.pt2"), ["core-aten"])
    judge_module(tmp_path / "b.pt2", Function(function), (x / 9, w), (x.abs() * 9, w.abs()))


def test_an_op_with_no_core_form_is_left_and_named(tmp_path):
    source = export(lambda x: x.cummax(0)[0].t(), [torch.randn(3, 4)], tmp_path / "a.pt2")
    (left,) = lower(source, tmp_path / "b.pt2", "decompose").passes[0].changes.left
    assert left.site.node == "cummax"
    assert ops_of(tmp_path / "b.pt2") == ["aten.cummax.default", "aten.permute.default"]


def test_requirements_name_the_nodes_that_break_them_in_subgraphs_too(tmp_path):
    def function(x):
        hidden = torch.cond(x.sum() > 0, lambda a: torch.fft.irfft(a, 4), lambda a: a + 1, (x,))
        return hidden.nonzero().t()

    program = storage.load(export(function, [torch.randn(3, 4)], tmp_path / "a.pt2"))
    found = {name: [problem.site.op for problem in requirements.unmet(program, name)] for name in requirements.NAMES}
    assert found["real"] == ["aten.fft_irfft"]
    assert found["static"] == ["aten.nonzero"]
    assert {"aten.fft_irfft", "aten.t"} <= set(found["core-aten"]) and "aten.nonzero" not in found["core-aten"]
    with pytest.raises(CannotLower, match=r"(?s)not real \(1 place\) and not static.*node nonzero"):
        requirements.check(program, ["real", "static"])
    with pytest.raises(BadInput, match="did you mean core-aten"):
        requirements.parse(["real,core-atn"])


def test_the_core_program_that_pytorch_writes_meets_the_requirement(tmp_path):
    def write_parts(x):
        y = x * 2
        y[:, 1:3] = 0
        y[1] = x[0]
        return y

    source = export(write_parts, [torch.randn(3, 4)], tmp_path / "a.pt2", decompose=True)
    assert "aten.slice_scatter.default" in {node.op for node in storage.load(source).graph}
    requirements.check(storage.load(source), ["core-aten"])
