"""Q and DQ nodes are put back from the file alone, and ONNX Runtime is held against the quantized original."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from onnx import helper, numpy_helper
from torch.nn import functional as F

import fixtures
from tests.judge import run_stock
from tests.programs import Function, command, convert, export

pytestmark = pytest.mark.usefixtures("empty_folder", "shared_children")
Q = torch.ops.quantized_decomposed
STATIC = ["q_cnn_per_tensor", "q_cnn_per_channel", "q_cnn_unfolded", "q_block_static", "q_llama_static", "q_chains"]
IMPORTS = ("torch.ao.quantization.fx._decomposed", "torchao")


def put_back(model, encodings):
    graph = model.graph
    for entry in encodings:
        name, scale = entry["name"], np.array(entry["y_scale"], np.float32)
        zeros = np.array(entry.get("y_zero_point", np.zeros(scale.shape, int)))
        kind = getattr(onnx.TensorProto, entry["output_dtype"].upper())
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        graph.initializer.append(helper.make_tensor(f"{name}.zero", kind, zeros.shape, zeros.ravel().tolist()))
        place = next((at + 1 for at, node in enumerate(graph.node) if name in node.output), 0)
        source, result = (f"{name}.float", name) if place else (name, f"{name}.rounded")
        for names in [graph.node[place - 1].output] if place else [node.input for node in graph.node]:
            names[:] = [(source if place else result) if old == name else old for old in names]
        layout, params = (
            {key: entry[key] for key in ("axis", "block_size") if key in entry},
            [f"{name}.scale", f"{name}.zero"],
        )
        graph.node.insert(place, helper.make_node("QuantizeLinear", [source, *params], [f"{name}.codes"], **layout))
        graph.node.insert(
            place + 1, helper.make_node("DequantizeLinear", [f"{name}.codes", *params], [result], **layout)
        )
    return model


def encode(source):
    report = convert(source, "out.onnx", "qdq:mode=fold", encodings=Path("out.json"), verify=True)
    document, model = json.loads(Path("out.json").read_text()), onnx.load("out.onnx")
    assert document["version"] == "2.0.0"
    assert not {node.op_type for node in model.graph.node} & {"QuantizeLinear", "DequantizeLinear"}
    return report.target.warnings, document["encodings"], onnx.version_converter.convert_version(model, 21)


def check_within_a_step(source, encodings, model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(put_back(model, encodings).SerializeToString(), options)
    args = torch.export.load(source).example_inputs[0]
    got = session.run(None, {port.name: x.numpy() for port, x in zip(session.get_inputs(), args, strict=True)})
    step = min(entry["y_scale"] for entry in encodings if "axis" not in entry)
    for ours, theirs in zip(got, run_stock(source, [(args, {})], IMPORTS)[0], strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs, atol=step, rtol=0)


@pytest.mark.parametrize("name", STATIC)
@pytest.mark.sweep
def test_the_file_alone_gives_the_quantized_model_back(name):
    warnings, encodings, model = encode(fixtures.path(name))
    assert warnings == []
    check_within_a_step(fixtures.path(name), encodings, model)


def test_4_bit_blocks_and_16_bit_activations():
    def layer(self, x):
        params = 0.001, -7, -32768, 32767, torch.int16
        weight = Q.dequantize_per_channel_group(
            self.codes, self.scales, self.zeros, -8, 7, torch.int8, 8, torch.float32
        )
        return F.linear(Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *params), *params), weight)

    codes, zeros = torch.randint(-8, 8, (5, 16), dtype=torch.int8), torch.randint(-2, 2, (5, 2), dtype=torch.int8)
    export(Function(layer, codes=codes, scales=torch.rand(5, 2) + 0.1, zeros=zeros), [torch.randn(3, 16)], "in.pt2")
    warnings, encodings, model = encode("in.pt2")
    assert warnings == []
    assert {(entry["output_dtype"], entry.get("block_size")) for entry in encodings} == {("int16", None), ("int4", 8)}
    check_within_a_step("in.pt2", encodings, model)


def test_what_the_format_lacks_is_named():
    warnings, encodings, _ = encode(fixtures.path("q_affine_block"))
    assert len(warnings) == 1 and "computed at run time" in warnings[0]
    assert [entry["block_size"] for entry in encodings] == [16] * 4


def test_dynamic_quantization_is_named_and_its_weights_are_written():
    warnings, encodings, _ = encode(fixtures.path("q_block_dynamic"))
    assert len(warnings) == 1 and "computed at run time" in warnings[0]
    assert len(encodings) == 4


def test_it_needs_an_onnx_output_and_records(empty_folder):
    source = fixtures.path("q_chains")
    assert "one ONNX model" in command("run", source, "-o", "out.pt2", "--encodings", "out.json", status=2).stderr
    assert "mode=fold" in command("run", source, "-o", "out.onnx", "--encodings", "out.json", status=2).stderr
    assert list(empty_folder.iterdir()) == []
