"""Ops that write to several tensors, or through control flow, where the tensors may be the same memory."""

import pytest
import torch
from torch.export import Dim

from lowering.errors import CannotLower
from tests.judge import judge_module
from tests.programs import export, lower, ops_of

WRITES = {
    "a part twice": lambda y: torch._foreach_add_([y, y[:1]], 1.0),
    "a scalar for each": lambda y: torch._foreach_mul_([y, y, y.t()], [2.0, 3.0, 4.0]),
    "crossing parts": lambda y: torch._foreach_exp_([y[0], y[:, 1]]),
    "ends that may meet": lambda y: torch._foreach_add_([y[:2], y[-2:]], 1.0),
    "reads what it wrote": lambda y: torch._foreach_add_([y[0], y[1]], [y[1], y[0]], alpha=2),
    "no swap": lambda y: torch._foreach_copy_([y[0], y[1]], [y[1], y[0]]),
    "reads a second list": lambda y: torch._foreach_addcmul_([y[0], y[1]], [y[2], y[2]], [y[2], y[0]], 0.5),
}


@pytest.mark.parametrize("name", WRITES)
def test_each_entry_of_a_foreach_op_sees_the_writes_before_it(name, tmp_path):
    def function(x):
        y = x * 2
        WRITES[name](y)
        return y

    source = export(function, [torch.randn(5, 3)], tmp_path / "a.pt2", dynamic=[{0: Dim.AUTO}])
    lower(source, tmp_path / "b.pt2", "decompose")
    judge_module(tmp_path / "b.pt2", function, (torch.randn(5, 3),), (torch.randn(3, 3),))


def test_a_foreach_op_on_separate_parts_stays_one_op(tmp_path):
    def function(x):
        torch._foreach_add_([x[0], x[1:3], x[-1]], 1.0)
        torch._foreach_mul_(x.unbind(1), 2.0)
        return x + 0

    lower(export(function, [torch.randn(4, 3)], tmp_path / "a.pt2"), tmp_path / "b.pt2", "decompose")
    assert sum("_foreach_" in op for op in ops_of(tmp_path / "b.pt2")) == 2
    judge_module(tmp_path / "b.pt2", function, (torch.randn(4, 3),))


@torch.library.custom_op("overlap_test::bump_both", mutates_args=["a", "b"])
def bump_both(a: torch.Tensor, b: torch.Tensor) -> None:
    a += 1
    b += 1


@torch.library.custom_op("overlap_test::bump_then_read", mutates_args=["a"])
def bump_then_read(a: torch.Tensor, b: torch.Tensor) -> None:
    a += 1
    a *= b.sum()


@pytest.mark.parametrize("op", [bump_both, bump_then_read])
def test_a_custom_op_is_refused_only_if_its_operands_overlap(op, tmp_path):
    def on_rows(rows):
        def function(x):
            y = x * 2
            op(y[0], y[rows])
            return y

        return function

    x = torch.randn(3, 4)
    with pytest.raises(CannotLower, match="another of its operands shares"):
        lower(export(on_rows(slice(2)), [x], tmp_path / "a.pt2"), tmp_path / "b.pt2", "decompose")
    separate = on_rows(slice(1, None))
    lower(export(separate, [x], tmp_path / "c.pt2", dynamic=[{0: Dim.AUTO}]), tmp_path / "d.pt2", "decompose")
    torch.testing.assert_close(torch.export.load(tmp_path / "d.pt2").module()(x), separate(x))


def test_a_write_to_what_a_branch_may_have_passed_through_is_refused(tmp_path):
    def function(x):
        y = x * 2
        torch.cond(x.sum() > 0, lambda a: a, lambda a: a + 1, (y,)).add_(1)
        return y

    with torch.no_grad():  # only then may a branch return its operand
        source = export(function, [torch.randn(4)], tmp_path / "a.pt2")
    with pytest.raises(CannotLower, match=r"a result of higher_order\.cond may share"):
        lower(source, tmp_path / "b.pt2", "decompose")
    lower(source, tmp_path / "b.pt2", "prune")
    judge_module(tmp_path / "b.pt2", function, (torch.ones(4),), (-torch.ones(4),))


def test_a_write_to_a_dequantized_float_reaches_its_operand(tmp_path):
    def function(x):
        y = x * 2
        y.dequantize().add_(1)
        return y

    lower(export(function, [torch.randn(4)], tmp_path / "a.pt2"), tmp_path / "b.pt2", "decompose")
    judge_module(tmp_path / "b.pt2", function, (torch.randn(4),))


def test_a_write_to_the_bins_that_a_histogram_returns_is_not_lost(tmp_path):
    def function(x, bins):
        counts, edges = torch.histogramdd(x, bins=[bins])
        edges[0].add_(1)
        return counts, bins + 0

    source = export(function, [torch.randn(5, 1), torch.linspace(-3, 3, 4)], tmp_path / "a.pt2")
    with pytest.raises(CannotLower, match=r"(?s)which memory is written.*cannot trace aten\._histogramdd"):
        lower(source, tmp_path / "b.pt2", "decompose")
