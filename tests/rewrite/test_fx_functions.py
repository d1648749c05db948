import copy

import pytest
import torch
from torch.export import Dim

import fixtures
from lowering.errors import CannotLower
from lowering.ir import storage
from lowering.ir.validation import validate
from lowering.rewrite.fx import apply_function
from tests.judge import judge_module
from tests.programs import Function, export

aten = torch.ops.aten


def saved(program, path):
    validate(program)
    with path.open("wb") as file:
        storage.write(program, file)
    return path


def calls(module, target):
    return module.graph.find_nodes(op="call_function", target=target)


@pytest.mark.parametrize("function", [lambda module: None, copy.deepcopy])
def test_a_function_that_changes_nothing_leaves_the_same_bytes(function, tmp_path):
    program = storage.load(fixtures.path("llama4_text_dyn"))
    before = saved(program, tmp_path / "a.pt2").read_bytes()
    assert apply_function(program, function) == (0, 0)
    assert saved(program, tmp_path / "b.pt2").read_bytes() == before


def test_edits_reach_subgraphs_and_keep_annotations(tmp_path):
    def model(act):
        return lambda x: torch.cond(x.sum() > 0, lambda y: act(y), lambda y: y * 2, (act(x).max(1)[0],))

    def swap(module):
        for inner in module.modules():
            for node in calls(inner, aten.relu.default):
                node.target = torch.nn.functional.gelu

    x = torch.randn(3, 4)
    program = storage.load(export(model(torch.relu), [x], tmp_path / "a.pt2", dynamic=[{0: Dim.DYNAMIC}]))
    relu = next(node for node in program.graph if node.packet == "aten.relu")
    relu.annotate("note", {"of": relu.result})
    assert apply_function(program, swap) == (2, 2)
    (gelu,) = (node for node in program.graph if node.annotations)
    assert (gelu.packet, gelu.annotations) == ("aten.gelu", {"note": {"of": gelu.result}})
    expected = Function(model(torch.nn.functional.gelu))
    judge_module(saved(program, tmp_path / "b.pt2"), expected, (x.abs(),), (-torch.rand(5, 4),))


def test_new_constants_methods_and_types_flow_downstream(tmp_path):
    def widen(module):
        (node,) = calls(module, aten.sin.default)
        module.register_buffer("gain", torch.arange(4.0, dtype=torch.float64))
        with module.graph.inserting_before(node):
            node.args = (module.graph.call_method("mul", (node.args[0], module.graph.get_attr("gain"))),)

    x = torch.randn(3, 4)
    program = storage.load(export(lambda x: x.sin().view(-1) + 1, [x], tmp_path / "a.pt2"))
    apply_function(program, widen)
    expected = Function(lambda x: (x * torch.arange(4.0).double()).sin().view(-1) + 1)
    judge_module(saved(program, tmp_path / "b.pt2"), expected, (x,))


def test_an_edit_that_cannot_run_is_refused_by_name(tmp_path):
    def spoil(module):
        calls(module, aten.add.Tensor)[0].target = aten.mm.default

    program = storage.load(export(lambda x: x + x, [torch.randn(3, 4)], tmp_path / "a.pt2"))
    with pytest.raises(CannotLower, match=r"(?s)mm\.default.*node add"):
        apply_function(program, spoil)


def test_a_transformer_keeps_what_it_does_not_change(tmp_path):
    class Swap(torch.fx.Transformer):
        def call_function(self, target, args, kwargs):
            return (
                args[0].sigmoid() * args[0]
                if target is aten.relu.default
                else super().call_function(target, args, kwargs)
            )

    def model(act):
        branch = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.max(1)[0],)))
        return torch.nn.Sequential(Function(act), branch)

    x = torch.randn(3, 4)
    program = storage.load(export(model(torch.relu), [x], tmp_path / "a.pt2"))
    relu = next(node for node in program.graph if node.packet == "aten.relu")
    relu.annotate("note", {"of": relu.result})
    assert apply_function(program, lambda module: Swap(Swap(module).transform()).transform()) == (2, 1)
    (product,) = (node for node in program.graph if node.annotations)
    assert (product.packet, product.module, product.operands[0].producer.module) == ("aten.mul", "0", "0")
    judge_module(saved(program, tmp_path / "b.pt2"), model(torch.nn.functional.silu), (x,))
