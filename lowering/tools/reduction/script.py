"""A script for a bug report. It needs only stock PyTorch, the back end, and the small program beside it."""

from __future__ import annotations

from lowering.ir.program import Program
from lowering.targets.backends.formats import Backend
from lowering.tools.reduction.faults import Fault

_REGISTERING = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed", "torchao": "torchao"}
# For each back end: its imports, and the lines that give `actual`.
_STEPS = {
    "onnx": ("", "actual = torch.onnx.export(program, dynamo=True)(*inputs)"),
    "executorch": (
        "from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner\n"
        "from executorch.exir import to_edge_transform_and_lower\n"
        "from executorch.runtime import Runtime\n",
        "buffer = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer\n"
        "loaded = Runtime.get().load_program(buffer)\n"
        'actual = loaded.load_method("forward").execute(inputs)',
    ),
    "litert": (
        "import litert_torch\n",
        "narrow = {torch.int64: torch.int32, torch.float64: torch.float32}\n"
        "model = litert_torch.convert(program.module(), tuple(inputs))\n"
        "actual = model(*(x.to(narrow.get(x.dtype, x.dtype)) for x in inputs))",
    ),
    "openvino": (
        "import openvino\n",
        'model = openvino.compile_model(openvino.convert_model(program), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})\n'
        "actual = list(model([torch.as_tensor(x).numpy() for x in inputs]).to_tuple())",
    ),
    "coreml": (
        "import coremltools\n",
        "coremltools.convert(program.run_decompositions({}), minimum_deployment_target=coremltools.target.iOS18)",
    ),
}
_COMPARISON = """\
for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
    torch.testing.assert_close(torch.as_tensor(got), torch.as_tensor(wanted), check_dtype=False, equal_nan=True)
"""


def write(program: Program, file: str, backend: Backend, fault: Fault) -> str:
    """`file` is the program's path from the script's folder. All text from elsewhere is spelt as Python literals."""
    imports, steps = _STEPS[backend.name]
    ops = list(dict.fromkeys(node.op for node in program.graph.walk()))
    modules = sorted({_REGISTERING[space] for op in ops if (space := op.partition(".")[0]) in _REGISTERING})
    imports += "".join(f"import {module}\n" for module in modules)
    return f"""\
# Seen with {backend.versions()}: {str(fault)!a}
# The program's ops: {ops!a}
from pathlib import Path

import torch
{imports}from torch.utils._pytree import tree_leaves, tree_map_only

program = torch.export.load(Path(__file__).parent / {file!a})
print(program)
args, kwargs = tree_map_only(torch.Tensor, torch.clone, program.example_inputs)
expected = torch.export.load(Path(__file__).parent / {file!a}).module()(*args, **kwargs)
inputs = tree_leaves(program.example_inputs)

{steps}
{_COMPARISON if "actual" in steps else ""}"""
