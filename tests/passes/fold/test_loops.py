"""Constant loops: how many turns are folded, and which memory their results are."""

import pytest
import torch

from lowering.errors import CannotLower
from lowering.rewrite.folding import turns
from tests.judge import judge_module
from tests.programs import export, lower, ops_of

control = torch.ops.higher_order  # `torch.while_loop` would compile, slowly


def count_to(limit, step=lambda: 1):
    start = torch.zeros((), dtype=torch.int64)
    return control.while_loop(lambda turn: turn < limit, lambda turn: (turn + step(),), (start,), ())[0]


def map_rows(rows):
    return control.map_impl(lambda row: (row + 1,), [torch.ones(1).expand(rows)], [])[0].sum()


def test_a_loop_that_never_ends_is_refused_and_nothing_is_written(tmp_path):
    source = export(lambda x: x + count_to(1, lambda: 0), [torch.randn(2)], tmp_path / "a.pt2")
    with pytest.raises(CannotLower, match=r"(?s)more than 10,000 turns.*node while_loop"):
        lower(source, tmp_path / "b.pt2", "fold")
    assert not (tmp_path / "b.pt2").exists()


@pytest.mark.parametrize(
    "loop, count",
    [
        (lambda: count_to(20), 20),
        (lambda: map_rows(20), 20),
        (lambda: count_to(16, lambda: count_to(4)), 4 + 4 * 4),
        (lambda: count_to(16, lambda: map_rows(4).long()), 2 + 2 * 4),
    ],
)
def test_the_limit_counts_the_turns_of_nested_loops_together(loop, count, tmp_path, monkeypatch):
    def function(x):
        return x + loop()

    source = export(function, [torch.randn(2)], tmp_path / "a.pt2")
    monkeypatch.setattr(turns, "MOST_TURNS", count)
    lower(source, tmp_path / "b.pt2", "fold")
    assert ops_of(tmp_path / "b.pt2") == ["aten.add.Tensor"]
    judge_module(tmp_path / "b.pt2", function, (torch.randn(2),))
    monkeypatch.setattr(turns, "MOST_TURNS", count - 1)
    with pytest.raises(CannotLower, match=f"more than {count - 1} turns"):
        lower(source, tmp_path / "c.pt2", "fold")


def test_a_long_loop_in_a_branch_that_may_not_run_stays(tmp_path, monkeypatch):
    def function(x):
        return control.cond(x.sum() > 0, lambda a: (a + count_to(9),), lambda a: (a - 1,), (x,))[0]

    monkeypatch.setattr(turns, "MOST_TURNS", 8)
    lower(export(function, [torch.randn(2)], tmp_path / "a.pt2"), tmp_path / "b.pt2", "fold")
    assert "higher_order.while_loop" in ops_of(tmp_path / "b.pt2")
    judge_module(tmp_path / "b.pt2", function, (torch.ones(2),), (-torch.ones(2),))


def test_a_constant_loop_of_no_turns_gives_new_memory(tmp_path):
    def function(x):
        start = torch.ones(2)
        control.while_loop(lambda a: a.sum() < 0, lambda a: (a + 1,), (start,), ())[0].mul_(5)
        return x + start

    lower(export(function, [torch.randn(2)], tmp_path / "a.pt2"), tmp_path / "b.pt2", "fold")
    judge_module(tmp_path / "b.pt2", function, (torch.randn(2),))


def test_a_loop_that_writes_to_its_operands_is_folded_around_and_verified(tmp_path):
    def function(x):
        total, step = torch.zeros(2), torch.ones(2)

        def body(turn):
            total.add_(step.cos())
            return (turn + 1,)

        torch.while_loop(lambda turn: turn < 3, body, (torch.tensor(0),))
        return x + total

    with torch.no_grad():  # only then may a body write
        source = export(function, [torch.randn(2)], tmp_path / "a.pt2")
    lower(source, tmp_path / "b.pt2", "fold", verify=True)
    judge_module(tmp_path / "b.pt2", function, (torch.randn(2),), (torch.randn(2),))
