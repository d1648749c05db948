import pytest
import torch

from lowering.bridge import decompositions
from lowering.errors import CannotLower
from lowering.ir import storage
from lowering.rewrite.editor import Editor
from lowering.rewrite.functional.decomposer import make_functional
from tests.judge import judge_module
from tests.programs import Function, export, ops_of


@torch.library.custom_op("functional_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> torch.Tensor:
    x.add_(1)
    return x * 2


bump.register_fake(torch.empty_like)


def edited(tmp_path, module, x, edit):
    """Edit the module's program and judge the file. Return what the edit returned, and the file's packets."""
    program, path = storage.load(export(module, (x.clone(),), tmp_path / "in.pt2")), tmp_path / "out.pt2"
    with Editor(program) as editor:
        result = edit(editor)
    storage.save(program, path)
    judge_module(path, module, (x,), (x + 1,))
    return result, [op.split(".")[1] for op in ops_of(path)]


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.learning = torch.nn.BatchNorm1d(4).eval(), torch.nn.BatchNorm1d(4)

    def forward(self, x):
        y = self.frozen(x).relu_()
        y.reshape(-1).to(torch.float32)[2:5].mul_(3)
        with torch.no_grad():
            z = self.learning(y) + self.learning.running_mean
        with torch.autocast("cpu", torch.bfloat16):
            square = x @ x.T
        return (z + 1).reshape(2, 6).to(torch.float64), square


def test_only_what_touches_written_memory_is_decomposed(tmp_path):
    counts, names = edited(tmp_path, Mixed(), torch.randn(3, 4), make_functional)
    assert counts == (4, 2)
    assert names.count("batch_norm") == 1 and {"reshape", "to", "matmul"} <= set(names)
    for node in torch.export.load(tmp_path / "out.pt2").graph.nodes:
        assert not isinstance(node.target, torch._ops.HigherOrderOperator)
        assert not (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable)


def test_a_program_without_writes_stays_as_it_is(tmp_path):
    counts, _ = edited(tmp_path, Function(lambda x: x.reshape(-1).double()), torch.randn(3, 4), make_functional)
    assert counts == (0, 0)
    assert ops_of(tmp_path / "out.pt2") == ops_of(tmp_path / "in.pt2")


@pytest.mark.parametrize("view", [torch.flatten, lambda y: torch.dropout(y, 0.5, False), torch.atleast_2d])
def test_a_custom_op_writes_through_a_composite_view(tmp_path, view):
    def function(x):
        y = x * 2
        return bump(view(y)), y + 1

    x = torch.randn(3, 4)
    program = storage.load(export(function, (x,), tmp_path / "in.pt2"))
    with Editor(program) as editor:
        assert make_functional(editor) == (1, 0)
    storage.save(program, tmp_path / "out.pt2")
    assert "functional_test.bump.default" not in ops_of(tmp_path / "out.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "out.pt2").module()(x), function(x))


def step_last_node(editor):
    node = editor.program.graph.sink.previous
    assert decompositions.has_step(node.op)
    editor.expand(node, decompositions.one_step, node.op, node.args, node.kwargs)


@pytest.mark.parametrize(
    ("function", "inner"),
    [
        (lambda x: torch.nn.functional.layer_norm(x, (4,)), "native_layer_norm"),  # composite
        (torch.nn.functional.silu, "sigmoid"),  # in the table for Core ATen
        (lambda x: torch.nn.functional.silu(x.half()), "to"),  # which casts by a prim
        (lambda x: torch._softmax(x, 1, False), "exp"),  # itself Core ATen
        (lambda x: torch.as_strided_copy(x.T, (2, 2), (1, 2)), "as_strided"),
    ],
)
def test_one_step_leaves_the_ops_in_between_whole(tmp_path, function, inner):
    _, names = edited(tmp_path, Function(function), torch.randn(3, 4), step_last_node)
    assert inner in names
    assert all(op.startswith("aten.") for op in ops_of(tmp_path / "out.pt2"))


def test_an_op_without_a_definition_has_no_step():
    assert not any(map(decompositions.has_step, ["aten.sym_size.int", "aten.convolution.default", "no.such.op"]))
    with pytest.raises(CannotLower, match="does not decompose"):
        decompositions.one_step("aten.sort.default", (torch.ones(2),), {})
