"""Runs that the back end fails, though the target takes the program."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import forked
from tests.programs import Function, export, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")
# It gives ONNX a wrong softplus for matrices, and aborts on a product of vectors.
PLANTED = """
import os, sys

if "lowering.targets.backends.child" in sys.modules:
    import torch
    from lowering.targets.backends import onnx

    def convert(program, conversion, convert=onnx.convert):
        for node in program.graph.nodes:
            if node.target is torch.ops.aten.softplus.default and node.meta["val"].dim() == 2:
                node.target = torch.ops.aten.relu.default
            if node.target is torch.ops.aten.dot.default:
                os.abort()
        convert(program, conversion)

    onnx.convert = convert
"""


def run(*args, **options):
    return json.loads(forked.command("run", "in.pt2", *args, "--json", **options).stdout)


def declare_legal(backend, *ops):
    Path("hopeful.toml").write_text(f'extends = "{backend}"\nops = {json.dumps(ops)}\n')
    return "--target", "hopeful.toml"


@pytest.mark.parametrize("backend", ["onnx", "executorch", "litert", "openvino"])
def test_an_op_that_is_wrongly_declared_legal_is_mended(backend):
    model = nn.Sequential(nn.Linear(6, 6), Function(lambda x: x.kthvalue(2).values), nn.Tanh())
    export(model, [torch.randn(3, 6)], "in.pt2")
    report = run("-o", "out.pt2", *declare_legal(backend, "kthvalue"), "--verify")
    (lesson,) = report["target"]["learnt"]
    assert (lesson["op"], lesson["module"]) == ("aten.kthvalue.default", "1")
    assert {"self:float32", "self:rank2", "keepdim=false"} <= set(lesson["form"])
    assert report["verification"]["ok"] and report["verification"]["runtime"]
    assert "aten.kthvalue.default" not in ops_of("out.pt2")


def test_wrong_numbers_and_a_crash_are_mended_and_the_lesson_spares_the_search():
    def model(x):
        return F.softplus(x) + F.softplus(x[0]).dot(x[1])

    export(model, [torch.randn(3, 6)], "in.pt2")
    Path("planted.py").write_text(PLANTED)
    planted = "--import", "planted.py", "--verify"
    report = run("-o", "first.onnx", *planted)
    learnt = [(lesson["kind"], lesson["op"], "self:rank2" in lesson["form"]) for lesson in report["target"]["learnt"]]
    assert learnt == [("crashed", "aten.dot.default", False), ("wrong", "aten.softplus.default", True)]
    assert report["output"]["ops"]["aten.softplus.default"] == 2  # only the form is banned: both now take vectors
    Path("learnt.toml").write_text(report["target"]["learnt_toml"])
    assert run("-o", "second.onnx", "--target", "learnt.toml", *planted)["target"]["learnt"] == []
    assert Path("first.onnx").read_bytes() == Path("second.onnx").read_bytes()


def test_xnnpack_is_spared_a_dequantized_weight_in_a_float_convolution():
    import torch.ao.quantization.fx._decomposed

    def model(self, x):
        weight = torch.ops.quantized_decomposed.dequantize_per_tensor(self.codes, 0.01, 0, -127, 127, torch.int8)
        return F.conv2d(x.sin(), weight).relu()

    export(
        Function(model, codes=torch.randint(-127, 128, (4, 3, 3, 3), dtype=torch.int8)),
        [torch.randn(1, 3, 8, 8)],
        "in.pt2",
    )
    report = run(
        "-o", "out.pte", *declare_legal("executorch", "quantized_decomposed.dequantize_per_tensor"), "--verify"
    )
    assert [lesson["kind"] for lesson in report["target"]["learnt"]] == ["wrong"]
    assert report["verification"]["ok"] and "aten.conv2d.default" in report["output"]["ops"]


def test_if_no_rule_helps_the_error_has_the_back_ends_line_and_the_source_line():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x @ x.mT).sin()

    export(Spectrum(), [torch.randn(20, 20)], "in.pt2")
    args = "run", "in.pt2", "-o", "out.onnx", *declare_legal("onnx", "linalg_eigvalsh")
    told = forked.command(*args, status=3).stderr
    assert "No ONNX function found" in told and "aten.linalg_eigvalsh is to blame" in told
    assert "at test_mending.py:" in told and not Path("out.onnx").exists()
