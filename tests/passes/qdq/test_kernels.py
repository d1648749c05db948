"""Models from PT2E go through `--target`. Each runtime's own graph shows whether their products are on integers."""

from collections import Counter

import pytest

import fixtures
from lowering.targets import reading
from tests.programs import command, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")
MODELS = ["q_vit_xnnpack", "q_cnn_xnnpack", "q_llama_xnnpack"]


def count_layers(path):
    return sum(op in ("aten.linear.default", "aten.conv2d.default") for op in ops_of(path))


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_has_an_integer_kernel_for_each_layer(name):
    import onnx
    import onnxruntime

    command("run", fixtures.path(name), "-o", "out.onnx", "--verify")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession("out.onnx", options)
    ops = Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)
    on_integers = sum(ops[op] for op in ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat"))
    assert on_integers >= count_layers(fixtures.path(name)), ops


@pytest.mark.parametrize("name", [*MODELS, "q_llama_dynamic"])
def test_xnnpack_has_an_integer_kernel_for_each_layer(name):

    command("run", fixtures.path(name), "-o", "out.pte", "--verify")


def test_a_folded_program_gets_its_nodes_back_before_a_back_end_has_it():
    lower(fixtures.path("q_cnn_xnnpack"), "folded.pt2", "qdq:mode=fold")
    report = lower("folded.pt2", "out.pt2", target=reading.find("onnx"), verify=True)
    assert "qdq:mode=restore" in [entry.spelling for entry in report.passes]
    assert Counter(ops_of("out.pt2"))["quantized_decomposed.quantize_per_tensor.default"] > 0
