"""The survey's judge can fail a case, and its page counts only what was measured."""

import os
import time

import pytest
import torch

from fixtures import drawn
from surveys import __main__ as page
from surveys import models, stock
from tests.programs import export

X = torch.tensor([1.0, -100.0])


@pytest.mark.parametrize(
    ("got", "want"),
    [([X + 0.21], [X]), ([X[None]], [X]), ([X, X], [X]), ([X * torch.nan], [X]), ([X + 0.01], [X.long()])],
)
def test_other_values_shapes_and_counts_are_wrong(got, want):
    with pytest.raises(AssertionError):
        stock.compare(got, want)


def test_an_attempt_tells_a_refusal_from_a_wrong_result(tmp_path):
    path = export(torch.neg, (X,), tmp_path / "neg.pt2")

    def refuse(program, args):
        raise RuntimeError("conversion failed") from KeyError("aten.neg")

    def run(program, args):
        return program.module()(*args)

    assert stock.attempt(run, path, [X], [0.19 - X]) == "ok"
    assert stock.attempt(run, path, [X], [X]).startswith("wrong ")
    assert stock.attempt(refuse, path, [X], [-X]) == "refused KeyError: 'aten.neg'"


def test_a_child_that_dies_or_lingers_has_a_verdict():
    assert stock.verdict(lambda: "ok") == "ok"
    assert stock.verdict(lambda: os._exit(1)) == "crashed"
    assert stock.verdict(lambda: time.sleep(30), seconds=1) == "slow"


def test_held_out_models_are_in_no_other_set():
    assert (len(drawn.NAMES), len(drawn.HELD_OUT)) == (110, 50)
    pairs = models.select_pairs(["onnx"], ["survey", "drawn", "blockers"])
    assert not {pair.name for pair in pairs} & set(drawn.HELD_OUT)


def test_the_page_marks_what_was_not_measured_and_keeps_a_cause_as_text():
    cases = [("onnx", "bert"), ("onnx", "t5"), ("onnx", "vit")]
    ours = {cases[0]: "ok", cases[1]: "refused no `a|b` in /opt/env/lib/ops.py"}
    text = page.format_page([page.Row("Models", cases, dict.fromkeys(ours, "ok"), ours)])
    assert "| Models | stock | 2 of 2† | not measured |" in text and "|  | ours | 1 of 2† |" in text
    assert "at hand: 4 of 6" in text
    assert "| ONNX Runtime | `t5` | refused | `no 'a\\|b' in lib/ops.py` |" in text


def test_the_page_counts_stock_only_where_it_was_measured_on_all_our_cases():
    cases = [("onnx", "bert"), ("onnx", "t5")]
    text = page.format_page([page.Row("Models", cases, {cases[0]: "ok"}, dict.fromkeys(cases, "ok"))])
    assert "| Models | stock | not measured |" in text and "|  | ours | 2 of 2 |" in text
