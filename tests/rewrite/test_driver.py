"""The driver and the editor, on rules made for the purpose. Stock PyTorch judges what they leave."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from lowering.ir import storage
from lowering.ir.validation import validate
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.patterns import relabelled
from lowering.rewrite.rules import Rules, require
from tests.judge import judge_module
from tests.programs import Function, export

aten = torch.ops.aten


@pytest.fixture
def rewrite(tmp_path):
    def run(function, args, rules, banned, *, dynamic=None, prepare=lambda program: None):
        program = storage.load(export(function, map(torch.clone, args), tmp_path / "a.pt2", dynamic=dynamic))
        prepare(program)
        with Editor(program) as editor:
            driver = Driver(editor, rules, lambda node: node.packet.removeprefix("aten.") not in banned.split())
            driver.run()
        validate(program)
        storage.save(program, tmp_path / "b.pt2")
        judge_module(tmp_path / "b.pt2", Function(function), args)
        return driver, program, [node.packet.removeprefix("aten.") for node in program.graph]

    return run


def square_rules():
    rules = Rules()
    rules.rule(aten.square)(lambda x: x**2)
    rules.rule(aten.square)(lambda x: x * x)
    rules.rule(aten.pow)(lambda x, exponent: x.square())
    rules.rule(aten.mul)(lambda x, y: (x.log() + y.log()).exp())
    return rules


@pytest.mark.parametrize(
    ("banned", "expected"),
    [("", "square"), ("square", "pow"), ("square pow", "mul"), ("square pow mul", "log log add exp")],
)
def test_it_takes_a_rule_whose_result_is_legal_or_can_be_made_so(rewrite, banned, expected):
    driver, _, ops = rewrite(torch.square, (torch.rand(3) + 1,), square_rules(), banned)
    assert (ops, driver.refused) == (expected.split(), {})


def test_rules_that_lead_in_a_circle_end_in_a_refusal_and_change_nothing(rewrite):
    driver, _, ops = rewrite(torch.square, (torch.rand(3),), square_rules(), "square pow mul log")
    assert ops == ["square"] and list(driver.refused.values()) == ["its rule needs aten.pow.Tensor_Scalar"]


def test_a_circle_is_left_from_either_side(rewrite):
    driver, _, ops = rewrite(lambda x: (x.square(), x**2), (torch.rand(3),), square_rules(), "square pow")
    assert (ops, driver.refused) == (["mul", "mul"], {})


def test_a_rule_that_grows_without_end_is_given_up(rewrite):
    rules = Rules()
    rules.rule(aten.sin)(lambda x: x[None].sin()[0])
    driver, _, ops = rewrite(torch.sin, (torch.rand(3),), rules, "sin")
    assert ops == ["sin"] and len(driver.refused) == 1


def test_a_rule_that_declines_gives_its_reason(rewrite):
    rules = Rules()
    rules.rule(aten.sin)(lambda x: require(x.dim() == 2, "it is not a matrix"))
    assert list(rewrite(torch.sin, (torch.rand(3),), rules, "sin")[0].refused.values()) == ["it is not a matrix"]


def test_a_rule_gets_defaults_and_its_result_is_cast(rewrite):
    rules = Rules()

    @rules.rule(aten.bucketize)
    def count_the_edges_below(x, edges, *, right):
        return (edges <= x[..., None] if right else edges < x[..., None]).sum(-1)

    def model(x, edges):
        return torch.bucketize(x, edges), torch.bucketize(x, edges, right=True, out_int32=True)

    assert "bucketize" not in rewrite(model, (torch.arange(5.0), torch.tensor([1.0, 3])), rules, "bucketize")[2]


def test_a_rule_does_not_apply_to_an_argument_that_it_leaves_out(rewrite):
    rules = Rules()
    rules.rule(aten.sub)(lambda x, y: x + -y)
    driver, _, ops = rewrite(lambda x: (x - x.sin(), torch.sub(x, x, alpha=2)), (torch.rand(3),), rules, "sub")
    assert ops.count("sub") == 1 and list(driver.refused.values()) == ["its rule takes no alpha"]


@pytest.mark.parametrize(
    "wrong",
    [lambda x, y: F.pad(x, (0, 1)), lambda x, y: x.new_ones(6), lambda x, y: y + 1, lambda x, y: x[: x.shape[0] // 2]],
    ids=["one more", "the sample's", "another symbol", "half"],
)
def test_a_rule_that_gives_another_dynamic_size_fails(tmp_path, wrong):
    args, sizes = (torch.rand(6), torch.rand(6)), [{0: Dim.DYNAMIC}] * 2
    program = storage.load(export(lambda x, y: (x.sin(), y.cos()), args, tmp_path / "a.pt2", dynamic=sizes))
    with pytest.raises(AssertionError, match="a rule gave"):
        Editor(program).expand(program.graph.first, wrong, *program.user_inputs)


@pytest.mark.parametrize("slip", [lambda x: x.shape[3], lambda x: [][0], lambda x: int("x"), lambda x: {}[0]])
def test_a_slip_in_a_rule_is_not_taken_for_a_limit(rewrite, slip):
    rules = Rules()
    rules.rule(aten.sin)(slip)
    with pytest.raises((LookupError, ValueError)):
        rewrite(torch.sin, (torch.rand(3),), rules, "sin")


def test_a_result_stays_new_memory_where_it_is_written(rewrite):
    rules = Rules()
    rules.rule(aten.mul)(lambda x, one: x)
    assert "clone" in rewrite(lambda x: ((x * 1).add_(1), x.sin()), (torch.rand(3),), rules, "mul")[2]


def test_a_view_that_is_written_through_does_not_become_a_copy(rewrite):
    rules = Rules()
    rules.rule(aten.t)(lambda x: torch.stack(x.unbind(), 1))
    driver, _, _ = rewrite(lambda x: (x.t().add_(1).sum(), x.sin()), (torch.rand(2, 3),), rules, "t")
    assert "shares memory" in next(iter(driver.refused.values()))


def test_new_strides_are_settled_and_annotations_and_origins_handed_on(rewrite):
    rules = Rules()
    rules.rule(aten.sin)(lambda x: x.t().contiguous().cos().acos().sub(torch.pi / 2).cos().t())
    _, program, ops = rewrite(
        lambda x: x.sin().view(6), (torch.rand(2, 3) + 1,), rules, "sin",
        prepare=lambda program: program.graph.first.annotate("note", 1),
    )  # fmt: skip
    *made, _ = program.graph.nodes()
    assert ops[-1] == "reshape" and [node.annotations for node in made if node.annotations] == [{"note": 1}]
    assert all(node.site.line.startswith("programs.py:") for node in made)


def linear_rules():
    rules = Rules()
    rules.pattern(lambda x, weight, bias: torch.matmul(x, weight.permute(1, 0)) + bias)(
        lambda x, weight, bias: F.linear(x, weight, bias)
    )
    rules.pattern(lambda x: x * x.sigmoid())(lambda x: F.silu(x))
    return rules


def written_meanwhile(x, w, b):
    product = x @ w.permute(1, 0)
    x.add_(1)
    return product + b


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda x, w, b: x @ w.permute(1, 0) + b, "linear"),
        (lambda x, w, b: x * torch.sigmoid(x), "silu"),
        (lambda x, w, b: x * torch.sigmoid(w), "sigmoid mul"),
        (lambda x, w, b: x @ w.permute(0, 1) + b, "permute matmul add"),
        (lambda x, w, b: torch.add(x @ w.permute(1, 0), b, alpha=2), "permute matmul add"),
        (lambda x, w, b: ((y := x @ w.permute(1, 0)) + b, y), "permute matmul add"),
        (written_meanwhile, "permute matmul add_ add"),
    ],
    ids=["whole", "twice", "two operands", "other literal", "not the default", "used outside", "written meanwhile"],
)
def test_a_pattern_matches_the_code_that_it_is_written_as(rewrite, model, expected):
    args = (torch.rand(3, 3), torch.rand(3, 3), torch.rand(3))
    assert rewrite(model, args, linear_rules(), "matmul sigmoid")[2] == expected.split()


def test_a_pattern_does_not_take_away_a_value_that_its_rule_is_given(rewrite):
    rules = Rules()
    rules.pattern(lambda x, y: x.neg() * y)(lambda x, y: 0 - x * y)
    assert rewrite(lambda x: (y := -x) * y, (torch.rand(3),), rules, "neg")[2] == ["neg", "mul"]


def test_a_pattern_does_not_move_a_draw_past_another(rewrite):
    rules = Rules()
    rules.pattern(lambda x, y: x.bernoulli() + y)(lambda x, y: y + (torch.rand_like(x) < x))

    def model(x):
        return x.bernoulli() + torch.rand_like(x) * 0

    assert rewrite(model, (torch.ones(3),), rules, "bernoulli")[2][0] == "bernoulli"


def test_a_pattern_looks_through_reshapes_but_not_through_a_copy_that_is_written(rewrite):
    rules = Rules()
    rules.pattern(lambda x: relabelled(x.neg()).sum())(lambda x: 0 - x.flatten().cumsum(0)[-1])
    rules.pattern(lambda x: relabelled(x).mean())(lambda x: x.sum() / x.numel())

    def written_copy(x):
        y = torch.view_copy(x, (6,))
        y[0].add_(1)
        return y.mean()

    assert "neg" not in rewrite(lambda x: (-x).view(6).view(3, 2).sum(), (torch.rand(2, 3),), rules, "neg")[2]
    assert "mean" not in rewrite(written_copy, (torch.rand(2, 3),), rules, "mean")[2]


def test_memory_is_still_known_to_be_written_after_its_writer_is_rewritten(rewrite):
    rules = Rules()
    rules.rule(aten.add_)(lambda x, y: x.copy_(x + y))
    rules.rule(aten.mul)(lambda x, one: x)

    def model(x):
        before = x.add_(1) * 1
        x.neg_()
        return before.sin()

    assert "clone" in rewrite(model, (torch.rand(3),), rules, "add_ mul")[2]
