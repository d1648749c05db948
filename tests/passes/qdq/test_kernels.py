"""Models from PT2E go through `--target`. Each runtime's own graph shows whether their products are on integers."""

from collections import Counter

import pytest
import torch
import torch.ao.quantization.fx._decomposed

import fixtures
from lowering.targets import reading
from tests.programs import command, convert, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder", "shared_children")
MODELS = ["q_vit_xnnpack", "q_cnn_xnnpack", "q_llama_xnnpack"]


def count_layers(path):
    return sum(op in ("aten.linear.default", "aten.conv2d.default") for op in ops_of(path))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep
def test_onnx_runtime_has_an_integer_kernel_for_each_layer(name):
    import onnx
    import onnxruntime

    assert convert(fixtures.path(name), "out.onnx", verify=True).verification
    stored = [tensor for tensor in onnx.load("out.onnx").graph.initializer if len(tensor.dims) in (2, 4)]
    assert onnx.TensorProto.INT8 not in {tensor.data_type for tensor in stored}  # it would saturate without VNNI
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession("out.onnx", options)
    ops = Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)
    on_integers = sum(ops[op] for op in ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat"))
    assert on_integers >= count_layers(fixtures.path(name)), ops


@pytest.mark.parametrize("name", [*MODELS, "q_llama_dynamic"])
@pytest.mark.sweep
def test_xnnpack_has_an_integer_kernel_for_each_layer(name, monkeypatch):
    from executorch.backends.xnnpack import xnnpack_preprocess as preprocessing
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    graphs, serialize = [], preprocessing.serialize_xnnpack_binary
    monkeypatch.setattr(
        preprocessing, "serialize_xnnpack_binary", lambda graph, *rest: graphs.append(graph) or serialize(graph, *rest)
    )
    lower(fixtures.path(name), "out.pt2", target=reading.find("executorch"))
    edge = to_edge_transform_and_lower(torch.export.load("out.pt2"), partitioner=[XnnpackPartitioner()])
    layers = [(graph, node.xnode_union) for graph in graphs for node in graph.xnodes]
    filters = [graph.xvalues[node.filter_id].xvalue_union for graph, node in layers if hasattr(node, "filter_id")]
    assert [hasattr(value, "quant_params") for value in filters] == [True] * count_layers(fixtures.path(name))
    original, converted = (
        torch.export.load(fixtures.path(name)),
        Runtime.get().load_program(edge.to_executorch().buffer),
    )
    args = original.example_inputs[0]
    got, want = converted.load_method("forward").execute(args)[0], original.module()(*args)
    assert (got - want).norm() / want.norm() < 0.02


def test_a_folded_program_is_refused_where_the_kernels_would_misread_its_weights():
    line = "run", fixtures.path("q_cnn_xnnpack"), "-p", "qdq:mode=fold", "-o", "out.pte"
    assert "weight_only" in command(*line, status=3).stderr
