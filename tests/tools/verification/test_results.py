"""What `verify` compares, how closely, and whom it blames."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fixtures
import lowering
from lowering.tools.verification.closeness import Tolerance, compare
from tests import forked
from tests.programs import Function, export, lower
from tests.tools.diff.models import Stack, same
from tests.tools.verification.models import program, with_op_after

X = torch.linspace(-2, 3, 8).view(2, 4)
NAN, INF = math.nan, math.inf


def agree(expected, actual, **tolerance):
    return compare("", "", expected, actual, Tolerance(**tolerance)).ok


@pytest.mark.parametrize("scale", [1e-20, 1, 1e6])
@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [
        (torch.float64, 1e-12, 1e-8),
        (torch.float32, 5e-6, 1e-4),
        (torch.bfloat16, 5e-3, 5e-2),
        (torch.cfloat, 5e-6, 1e-4),
    ],
)
def test_the_default_tolerance_follows_the_dtype_and_the_size_of_the_values(dtype, passes, fails, scale):
    expected = torch.randn(500, dtype=dtype) * scale
    assert agree(expected, expected * (1 + passes)) and not agree(expected, expected * (1 + fails))


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([1.0, 2.0], [1.0, NAN]),
        ([1.0, NAN], [1.0, 2.0]),
        ([1.0, INF], [1.0, -INF]),
        ([1.0, INF], [1.0, 3e38]),
        ([0.0, 0.0], [0.0, 1e-30]),
        ([1.0, 2.0, -1e9], [1.0, 2.01, -1e9]),
        ([1.0, 2.0, 1.0, 1e7], [1.0, 2.01, 1.0, 1e7]),
        ([2**60, 1], [2**60 + 1, 1]),
        ([True, False], [True, True]),
        ([1.0, 1.0], [[1.0, 1.0]]),
        ([1.0, 1.0], [1, 1]),
    ],
)
def test_nothing_hides_a_wrong_element(expected, actual):
    assert not agree(torch.tensor(expected), torch.tensor(actual))
    assert agree(torch.tensor(expected), torch.tensor(expected))


def test_given_tolerances_replace_the_defaults():
    assert agree(X, X + 0.01, atol=0.011) and not agree(X, X + 0.01, atol=0.009)
    assert agree(X, X * 1.01, rtol=0.011) and not agree(X, X * 1.01, rtol=0.009)
    assert not agree(X, X.nextafter(X + 1), atol=0, rtol=0)
    original = program(torch.sin, X)
    assert "says little" in lowering.verify(original, original, atol=10).notes[0]
    for bad in (-1, NAN, INF):
        with pytest.raises(lowering.BadInput, match="atol must be"):
            lowering.verify(original, original, atol=bad)


def test_an_ill_conditioned_program_may_round_otherwise_but_not_be_wrong():
    x = torch.rand(200) + 1
    original = program(lambda x: (x * 1.1 + 3000.5) - 3000.5, x)
    result = lowering.verify(original, program(lambda x: x * 1.1, x))
    assert result.ok and result.comparisons[0].tolerance.startswith("rounding noise")
    assert not lowering.verify(original, program(lambda x: x * 1.13, x))


def test_it_says_which_output_is_off_and_by_how_much():
    bump = torch.zeros(2, 4).index_put_((torch.tensor(1), torch.tensor(2)), torch.tensor(0.5))
    original = program(lambda x: {"logits": x.sin(), "hidden": x.cos()}, X)
    result = lowering.verify(original, program(lambda x: {"hidden": x.cos() + bump, "logits": x.sin()}, X))
    (failure,) = result.failures
    assert (failure.name, failure.max_error) == ("output hidden", pytest.approx(0.5))
    assert failure.worst.startswith("1 of 8 elements are off; [1, 2] is")


def counter(step, **options):
    def forward(self, x):
        if step:
            self.count.add_(step)
        return x.sin()

    return program(Function(forward, count=torch.ones(2)), X, **options)


def test_mutated_buffers_are_compared_however_they_are_written():
    original = counter(1)
    rows = lowering.verify(original, counter(1, functional=True)).comparisons
    assert [row.name for row in rows if row.ok] == ["output 0", "mutated count"] * 2  # for each of two calls
    for ours, theirs in ((original, counter(2)), (original, counter(0)), (counter(0), original)):
        assert [(row.name, row.max_error) for row in lowering.verify(ours, theirs).failures] == [("mutated count", 1)]


def test_a_write_to_an_input_is_compared():
    result = lowering.verify(program(lambda x: x * 2, X), program(lambda x: x.mul_(2), X.clone()))
    assert [row.name for row in result.failures] == ["mutated args_0"]


def test_both_programs_draw_the_same_random_numbers_and_the_callers_stream_goes_on():
    original, state = program(lambda x: x + torch.rand_like(x), X), torch.get_rng_state()
    assert lowering.verify(original, original) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("blank", [lambda x: x * NAN, lambda x: None])
def test_outputs_that_could_not_differ_verify_nothing(blank):
    original = program(blank, X)
    with pytest.raises(lowering.CannotLower, match="cannot verify"):
        lowering.verify(original, original)


def test_a_zero_gate_does_not_hide_a_fault_before_it():
    original = program(lambda x: x.sin().exp() * 0, X)
    with pytest.raises(lowering.CannotLower, match="all zero in both programs, though values differ"):
        lowering.verify(original, with_op_after(original, "sin", "aten.neg.default"))


def test_the_first_module_that_differs_is_named_with_the_weight_at_fault():
    model = Stack([same] * 4)
    original = program(model, X)
    with torch.no_grad():
        other = Stack([same] * 4)
        for layer in other.layers[2:]:
            layer.down.bias += 0.1
    culprit = lowering.verify(original, program(other, X)).culprit
    assert (culprit.site.module, culprit.cause) == ("layers.2.down", "the weight layers.2.down.bias differs")
    longer = program(Stack([same, torch.sin, same, torch.sin]), X)
    for pair, side in (((original, longer), "b"), ((longer, original), "a")):
        culprit = lowering.verify(*pair).culprit
        assert (culprit.site.module, culprit.site.op, culprit.program) == ("layers.1", "aten.sin", side)


def test_a_fault_planted_in_any_module_of_a_lowered_llama_is_found_there():
    original = lowering.load(fixtures.path("llama4_text"))
    lowered = lowering.lower(original, "complex")
    places = [
        node for node in lowered.graph if node.op in ("aten.linear.default", "aten.stack.default", "aten.sin.default")
    ]
    assert len(places) > 20
    for node in places[::2]:
        result = lowering.verify(original, with_op_after(lowered, node.name, "aten.neg.default"))
        found = result.culprit.site.module
        assert found == node.module or (node.op == "aten.sin.default" and found.endswith("0.self_attn")), node.name


def test_a_candidate_that_fails_is_a_mismatch_at_that_node():
    original = program(nn.Sequential(nn.Embedding(4, 2)), torch.arange(4))
    result = lowering.verify(original, program(nn.Sequential(nn.Embedding(3, 2)), torch.arange(4)))
    assert "index out of range" in str(result) and result.culprit.site.module == "0"


def test_the_command_shows_a_mismatch_and_takes_inputs_and_tolerances(tmp_path):
    def verify(*args, status):
        return forked.command("verify", "a.pt2", "b.pt2", *args, status=status, cwd=tmp_path, env={"COLUMNS": "80"})

    export(Stack([same, same]), (X,), tmp_path / "a.pt2")
    export(Stack([same, lambda x: x * 1.01]), (X,), tmp_path / "b.pt2")
    shown = verify(status=1).stdout
    assert shown.startswith("mismatch: output 0 is off by up to") and "first difference is in layers.1" in shown
    assert max(map(len, shown.splitlines())) <= 80
    save_file({"x": X * 2}, tmp_path / "in.safetensors")
    found = json.loads(verify("--json", "--inputs", "in.safetensors", status=1).stdout)
    assert (found["version"], found["ok"], found["first_difference"]["module"]) == (1, False, "layers.1")
    with torch.no_grad():
        error = (Stack([same, same])(X * 2) - Stack([same, lambda x: x * 1.01])(X * 2)).abs().max()
    assert found["max_error"] == pytest.approx(float(error)) and found["comparisons"][0]["case"] == "the given inputs"
    assert verify("--atol", "0.05", "-q", status=0).stdout == ""
    assert "missing.safetensors" in verify("--inputs", "missing.safetensors", status=2).stderr


def test_unwritten_memory_is_the_same_in_both_programs_and_is_not_zero():
    original = program(lambda x: (x.new_empty(700), x.sin()), X)
    assert lowering.verify(original, original)
    assert not lowering.verify(program(lambda x: x + torch.zeros(4), X), program(lambda x: x + torch.empty(4), X))


def test_the_figures_of_a_large_output_are_those_of_the_whole():
    expected = torch.randn(300, 1000)
    actual = expected.clone()
    actual[5, 5] += 0.25
    actual[250, 7] += 2
    row, gap = compare("", "", expected, actual, Tolerance()), (actual - expected).double()
    assert row[3:5] == pytest.approx((float(gap.max()), float(gap.norm() / expected.double().norm())))
    assert row.worst.startswith("2 of 300,000 elements are off; [250, 7] is")


def test_the_module_is_named_even_where_every_node_was_rewritten():
    layers = [nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Dropout()) for _ in range(3)]
    original = program(nn.Sequential(*layers).eval(), X[None])
    core = lowering.lower(original, "decompose:to=core")
    products = [node for node in core.graph if node.op == "aten.addmm.default"]
    faulty = (with_op_after(core, node.name, "aten.neg.default") for node in products)
    assert [lowering.verify(original, wrong).culprit.site.module for wrong in faulty] == ["0.0", "1.0", "2.0"]


def test_stages_agree_on_a_cache_that_has_a_second_name(tmp_path):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
            self.register_buffer("cache", torch.zeros(2, 4))
            self.register_buffer("alias", self.cache[:])

        def forward(self, x):
            return self.cache.add_(self.layer(x)) * 2

    source = export(Cached(), [X], tmp_path / "a.pt2")
    lower(source, tmp_path / "stages", "offload:level=leaf")
    assert lowering.verify(source, tmp_path / "stages")


def test_a_missing_last_block_is_blamed_and_not_the_one_before_it(tmp_path):
    def wrapped(module, depth):  # the last block's result is also that of each module around it
        return wrapped(nn.Sequential(module), depth - 1) if depth else nn.Sequential(module, nn.Tanh())

    longer, shorter = (wrapped(Stack([same] * count), 8) for count in (3, 2))
    longer, shorter = export(longer, [X], tmp_path / "a.pt2"), export(shorter, [X], tmp_path / "b.pt2")
    for pair in ((longer, shorter), (shorter, longer)):
        assert lowering.verify(*pair).culprit.site.module.startswith("0." * 9 + "layers.2")
