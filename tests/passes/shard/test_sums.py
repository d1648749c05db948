"""A sum that is split over ranks gives what one device gives, in narrow dtypes too."""

import pytest
import torch
from torch.nn import functional as F

from tests.passes.shard.checks import partition, spelt
from tests.passes.shard.ranks import judge_ranks
from tests.programs import export, lower, ops_of

# Each half of a row overflows float16, or needs more digits than bfloat16 has. The whole is small and exact.
ROWS = {
    torch.float16: [60000, 60000, 32, 1, -60000, -60000, 2, 1],
    torch.bfloat16: [512, 512, 1, 2, -512, -512, 2, 1],
}
PLAN = {"args_0": ["", "a"]}


def sums(x, w, b):
    product = F.linear(x, w, b)
    return (
        product.float(),
        product.new_ones(2),
        b.float().type_as(product),
        (x @ w.T).relu_(),
        torch.addmm(x @ w.T, x, w.T, beta=2),
        torch.einsum("mk,nk->nm", x, w),
        x[0] @ w[0],
        F.conv1d(x[..., None], w[..., None], b),
        F.conv_transpose1d(x[..., None], w.T[..., None], b),
        x.sum(1),
        x.sum(),
        x.mean(1, keepdim=True),
        torch.cond(b.sum() > 0, lambda x, w: x @ w.T, lambda x, w: -(x @ w.T), (x, w)),
    )


def operands(dtype):
    return torch.tensor([ROWS[dtype]] * 2, dtype=dtype), torch.ones(3, 8, dtype=dtype), torch.ones(3, dtype=dtype)


def judge_exactly(function, args, folder, mesh, plan, **options):
    expected = function(*args)
    assert all(output.isfinite().all() for output in expected)
    changes = partition(export(function, args, folder / "a.pt2", **options), folder / "ranks", mesh, plan)
    assert {"all_reduce", "reduce_scatter"} & {collective["op"] for collective in changes.data["collectives"]}
    judge_ranks(folder / "ranks", [(args, {})], [expected], rtol=0, atol=0)
    return changes


@pytest.mark.parametrize("dtype", ROWS, ids=str)
def test_sixteen_bit_terms_are_not_rounded_before_they_are_added(dtype, tmp_path):
    judge_exactly(sums, operands(dtype), tmp_path, "a2", PLAN)


def test_a_sum_over_two_axes_is_rounded_after_the_second(tmp_path):
    judge_exactly(sums, operands(torch.float16), tmp_path, "a2+b2", {"args_0": ["", "b+a"]})


@pytest.mark.parametrize("dtype", ROWS, ids=str)
def test_autocast_rounds_the_operands_and_not_the_terms(dtype, tmp_path):
    def function(x, w, b):
        with torch.autocast("cpu", dtype):
            return F.linear(x, w, b), torch.addmm(x @ w.T, x, w.T), (x @ w.T).sum(1)

    x, w, b = (operand.float() for operand in operands(dtype))
    w[:, :4] += 2**-13
    judge_exactly(function, (x, w, b), tmp_path, "a2", PLAN)


def test_narrow_integers_wrap_as_on_one_device(tmp_path):
    def function(x, w):
        return x @ w, x.sum(1), x.sum(1, dtype=torch.int8), x.sum(1, dtype=torch.uint8), x.short() @ w.short()

    args = torch.randint(-128, 128, (2, 8), dtype=torch.int8), torch.randint(-128, 128, (8, 3), dtype=torch.int8)
    judge_exactly(function, args, tmp_path, "a2", PLAN)


def test_wide_sums_are_reported_and_can_be_turned_off(tmp_path):
    args = tuple(torch.randint(4, shape).half() for shape in [(2, 8), (3, 8)])
    source = export(F.linear, args, tmp_path / "a.pt2")
    report = lower(source, tmp_path / "ranks", spelt("a2", PLAN, tmp_path), "partition:wide_sums=false")
    assert report.passes[0].changes.counts["collective_bytes"] == 2 * 3 * 4
    assert "aten._to_copy.default" not in ops_of(tmp_path / "ranks" / "rank0.pt2")
    judge_ranks(tmp_path / "ranks", [(args, {})], [F.linear(*args)])
