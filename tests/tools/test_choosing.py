"""The passes that are chosen for a target, and what is refused. The targets are the tests' own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fixtures
from lowering.errors import CannotLower
from lowering.ir import storage
from lowering.passes import options
from lowering.passes.applying import apply_pass
from lowering.targets import reading
from lowering.targets.fit import Calls
from lowering.targets.legality import Legality
from lowering.tools.choosing import find_warnings, next_pass
from tests.programs import Function, export

pytestmark = pytest.mark.usefixtures("empty_folder")
X = torch.linspace(-1, 1, 16).reshape(1, 1, 4, 4)
REAL = 'dtypes = ["float32", "int64", "bool"]'


def target(text):
    Path("npu.toml").write_text(text)
    return reading.find("npu.toml")


def program(model, *args, **options):
    return storage.load(export(model, args, "in.pt2", **options))


def carry_out(found, chosen_for):
    """The choices, each applied before the next is made. The result must be legal."""
    choices = []
    while choice := next_pass(found, chosen_for, [choice.step.name for choice in choices]):
        apply_pass(found, choice.step)
        choices.append(choice)
    assert not Legality(found, chosen_for).problems()
    return {options.spell(choice.step): choice.reason for choice in choices}


def test_a_legal_program_gets_no_pass_and_choosing_imports_no_torch():
    export(torch.sin, [X], "in.pt2")
    target('ops = ["sin"]')
    code = """if True:
        import sys, lowering.ir.storage as storage, lowering.targets.reading as reading
        from lowering.tools.choosing import next_pass
        program, npu = storage.load("in.pt2"), reading.find("npu.toml")
        lacking = reading.narrowed(npu, ["sin"], None)
        print(next_pass(program, npu, []), next_pass(program, lacking, []).step.name, "torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["None", "legalize", "False"]


def resize(table):
    return F.interpolate(table, size=(4, 4), mode="bicubic")


def written_then_resized(self, x):
    table = self.table.clone()
    table[..., :2, :2] = x[..., :2, :2]
    return resize(table)


def resized_without_grad(self, x):
    with torch.no_grad():
        table = resize(self.table)
    return x + table


@pytest.mark.parametrize(
    ("function", "first"),
    [
        (lambda self, x: x + resize(self.table), "fold"),
        (resized_without_grad, "fold"),
        (lambda self, x: resize(x) + self.table.sum(), "legalize"),
        (lambda self, x: x + resize(self.table + torch.rand(1)), "legalize"),
        (lambda self, x: x + resize(self.table.add_(1)), "legalize"),
        (written_then_resized, "legalize"),
    ],
)
def test_fold_is_chosen_only_where_constants_settle_a_refused_node(function, first):
    found = program(Function(function, table=torch.randn(1, 1, 3, 3)), X)
    assert next_pass(found, target('without = ["upsample_bicubic2d"]'), []).step.name == first


def test_fold_settles_sizes_that_come_from_constants():
    found = program(Function(lambda self, x: x[self.keep], keep=torch.tensor([True, False, True])), torch.ones(3))
    assert list(carry_out(found, target("data_dependent = false"))) == ["fold"]


def test_a_tower_is_bound_to_its_grid_and_the_reason_says_so():
    chosen = carry_out(storage.load(fixtures.path("qwen2_vl_pre")), target('without = ["item"]'))
    assert list(chosen) == ["vision", "tune:target=npu.toml"] and "grid alone" in chosen["vision"]


def test_complex128_is_truncated_only_without_float64_and_that_is_announced():
    def function(x):
        return (x.to(torch.complex128) * 2j).imag.float()

    ((spelling, reason),) = carry_out(program(function, X), target(REAL)).items()
    assert spelling == "complex:truncate_double=true" and "lossy" in reason
    ((spelling, reason),) = carry_out(program(function, X), target(REAL.replace('"bool"', '"float64"'))).items()
    assert spelling == "complex" and "lossy" not in reason


def test_passes_come_by_phase_and_writes_are_made_functional():
    def function(self, x):
        return torch.fft.fft(x + resize(self.table)).abs().add_(1)

    found = program(Function(function, table=torch.randn(1, 1, 3, 3)), X)
    chosen = carry_out(found, target(f'{REAL}\nwithout = ["upsample_bicubic2d", "add_"]'))
    assert list(chosen) == ["fold", "complex", "legalize:target=npu.toml"]


def test_a_complex_op_with_no_real_form_is_refused_with_the_others():
    found = program(lambda x: (torch.linalg.svdvals(torch.fft.fft(x)), torch.linalg.qr(x).Q), X)
    with pytest.raises(CannotLower) as caught:
        carry_out(found, target(f'{REAL}\nwithout = ["linalg_qr"]'))
    assert {"aten.linalg_svdvals", "aten.linalg_qr"} <= {problem.site.op for problem in caught.value.problems}


def test_all_that_no_pass_mends_is_refused_at_once():
    def function(self, x):
        return F.dropout(x.add_(self.total), 0.5, True), torch.linalg.qr(x).Q

    model = Function(function, total=torch.zeros(1, device="meta"))
    found = program(model, torch.ones(3, 3, device="meta"), dynamic=[{0: Dim.DYNAMIC}])
    with pytest.raises(CannotLower) as caught:
        next_pass(found, target('state = false\ndynamic = false\nwithout = ["dropout", "linalg_qr"]'), [])
    for told in ("meta device", "writes to args_0", "only static sizes", "aten.dropout in training", "aten.linalg_qr"):
        assert told in str(caught.value)
    assert "model.eval()" in caught.value.hint


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm2d(1)], ids=["dropout", "norm"])
def test_training_mode_is_a_warning_where_the_target_has_the_op(layer):
    found = program(layer.train(), X)
    assert next_pass(found, target("max_rank = 4"), []) is None
    assert ["model.eval()" in warning for warning in find_warnings(found)] == [True]
    assert find_warnings(program(layer.eval(), X)) == []


def test_norms_without_statistics_are_not_in_training_mode():
    model = nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), nn.InstanceNorm2d(1)).eval()
    assert find_warnings(program(model, X)) == find_warnings(program(model, X, decompose=True)) == []


def test_equal_calls_are_judged_once_and_each_as_it_would_be_alone():
    def function(self, x):
        heads = x.view(1, 4, 2, 2).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        views = [source.transpose(1, 2).view(1, 4, 4) for source in (heads, attended)]
        return *views, x * 1, x * 1.0, x @ x, x @ self.weight

    found = program(Function(function, weight=X.clone()), X)
    text = 'without = ["transpose"]\nrefuses = ["fragile", "other:float", "other:computed"]'
    expected = Legality(found, target(text)).problems()
    assert list(Calls(found).fit(target(text)).objections) == list(expected)
    assert [node.packet for node in expected if node.packet != "aten.transpose"] == [
        "aten.view",
        "aten.mul",
        "aten.matmul",
    ]
