"""A program with fixed sizes is judged by stock PyTorch and ExecuTorch, against the eager module."""

import os

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export.pt2_archive._package import load_pt2

from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from tests.judge import judge_module
from tests.programs import command, export, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(50, 128), nn.Linear(128, 128)

    def forward(self, ids, weights):
        x = self.layer(self.words(ids)) + torch.arange(ids.shape[1]).sin()[:, None]
        return (x * weights[:, None]).reshape(ids.shape[0], -1)


def inputs(batch, length):
    return torch.randint(50, (batch, length)), torch.randn(length)


@pytest.fixture
def model():
    module, length = Reader(), Dim("length", max=64)
    export(module, inputs(2, 6), "in.pt2", dynamic=[{0: Dim("batch", max=8), 1: length}, {0: length}])
    return module


@pytest.mark.parametrize("sizes", [(3, 20), (1, 1), (8, 64)])
def test_an_input_that_shares_a_size_follows_and_the_samples_are_remade(model, sizes):
    lower("in.pt2", "out.pt2", "specialize:shapes=ids:{}x{}".format(*sizes), verify=True)
    program = torch.export.load("out.pt2")
    assert not program.range_constraints
    assert [x.shape for x in program.example_inputs[0]] == [sizes, sizes[1:]]
    assert not {"aten.sym_size.int", "aten.sin.default"} & set(ops_of("out.pt2"))
    judge_module("out.pt2", model, inputs(*sizes), program.example_inputs[0])


def test_a_size_can_stay_dynamic_and_a_symbol_can_be_named(model):
    (symbol,) = storage.load("in.pt2").user_inputs[1].tensor.shape[0].symbols
    for shapes in ("ids:_x9", f"{symbol}:9"):
        report = lower("in.pt2", "out.pt2", f"specialize:shapes={shapes}", verify=True)
        assert "still dynamic" in report.passes[0].changes.warnings[0]
        judge_module("out.pt2", model, inputs(2, 9), inputs(5, 9))


def test_without_shapes_it_takes_those_of_the_samples(model):
    lower("in.pt2", "out.pt2", "specialize", verify=True)
    assert not torch.export.load("out.pt2").range_constraints
    judge_module("out.pt2", model, inputs(2, 6))


@pytest.mark.parametrize(
    ("shapes", "kind", "told"),
    [
        ("ids:2x65", CannotLower, "would be 65"),
        ("ids:2x8+weights:9", CannotLower, "cannot have the size"),
        ("ids:8", BadInput, "takes 2 sizes"),
        ("idz:2x8", BadInput, "no input or dynamic size"),
        ("ids", BadInput, "no name with a shape"),
        ("ids:1x2+ids:1x3,names=one", BadInput, "name each once"),
    ],
)
def test_sizes_that_the_program_does_not_take_are_refused(model, shapes, kind, told):
    with pytest.raises(kind, match=told):
        lower("in.pt2", "out.pt2", f"specialize:shapes={shapes}")
    assert not os.path.exists("out.pt2")


def test_a_guard_is_named_and_inspect_shows_what_it_allows():
    export(lambda x: x.reshape(-1, 4).sum(0), [torch.randn(16)], "in.pt2", dynamic=[{0: Dim.AUTO}])
    result = command("run", "in.pt2", "-o", "out.pt2", "-p", "specialize:shapes=args_0:18", status=3)
    assert "guard" in result.stderr and "% 4" in result.stderr
    assert "multiples of 4" in command("inspect", "in.pt2").stdout


@torch.no_grad()
def test_several_sizes_store_their_weights_once_and_become_methods(model):
    from executorch.runtime import Runtime

    step = "specialize:shapes=ids:1x16+ids:1x1,names=prefill+decode"
    lower("in.pt2", "out.pt2", step, verify=True)
    assert os.path.getsize("out.pt2") < 1.3 * os.path.getsize("in.pt2")
    command("run", "out.pt2", "-o", "out.pte", "--verify")
    programs, converted = load_pt2("out.pt2").exported_programs, Runtime.get().load_program("out.pte")
    for name, args in {"prefill": inputs(1, 16), "decode": inputs(1, 1)}.items():
        torch.testing.assert_close(programs[name].module()(*args), model(*args))
        torch.testing.assert_close(converted.load_method(name).execute(args)[0], model(*args))
    assert "holds one" in command("run", "out.pt2", "-o", "out.onnx", status=2).stderr
