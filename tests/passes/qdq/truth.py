"""Hold records against what really flows through the program, as stock PyTorch loads and runs it."""

import dataclasses
import json
import subprocess
import sys
from collections import Counter

import torch
import torch.ao.quantization.fx._decomposed
from torch import fx
from torch.utils import _pytree as pytree

import lowering
from tests.programs import lower

EXACT = {"atol": 0, "rtol": 0, "equal_nan": True}


def copies(tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tree)


class Trace(fx.Interpreter):
    """Keeps each node's result as it was made, and its operands as it read them."""

    def __init__(self, module, made=None, read=None):
        super().__init__(module, garbage_collect_values=False)
        self.made, self.read = ({} if given is None else given for given in (made, read))

    def call_function(self, target, args, kwargs):
        if target is torch.ops.higher_order.cond:
            return Trace(args[1] if args[0] else args[2], self.made, self.read).run(*args[3])
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return Trace(args[1], self.made, self.read).run(*args[2:])
        return super().call_function(target, args, kwargs)

    def run_node(self, node):
        self.read[node] = {operand: copies(self.env[operand]) for operand in node.all_input_nodes}
        result = super().run_node(node)
        self.made[node] = copies(result)
        return result


def spread(numbers, params, shape, made):
    """A scale or zero point for each element."""
    if isinstance(numbers, fx.Node):
        numbers = made[numbers].flatten().contiguous()
        numbers = numbers.as_strided(*params.selection) if params.selection else numbers
        if params.granularity == "tensor":
            return numbers.item() if "per_tensor" in params.op else numbers.reshape([1] * len(shape))
    if not isinstance(numbers, torch.Tensor):
        return numbers
    blocks = [block or size for block, size in zip(params.block_size, shape, strict=True)]
    numbers = numbers.reshape([size // block for size, block in zip(shape, blocks, strict=True)])
    for axis, block in enumerate(blocks):
        numbers = numbers.repeat_interleave(block, axis)
    return numbers


def round_trip(x, params, made=None):
    """Quantize and dequantize, from the definition and with the rounding of the op that the record names."""
    back = params.dequantize or params
    scale, zero, back_scale, back_zero = (
        spread(numbers, side, x.shape, made) for side in (params, back) for numbers in (side.scale, side.zero_point)
    )
    low, high = (
        made[bound].item() if isinstance(bound, fx.Node) else bound for bound in (params.quant_min, params.quant_max)
    )
    if "float8" in params.op:
        codes = x.float() / scale
    elif "per_token" in params.op or "group" in params.op:
        codes = (x * (1.0 / scale) + zero).round()
    else:
        codes = ((x if "affine" in params.op else x.float()) * (1.0 / scale)).round() + zero
    codes = codes.clamp(low, high).to(params.dtype)
    wide = params.float_dtype if "affine." in params.op or "per_tensor" in params.op else torch.float32
    return ((codes.to(wide) - back_zero) * back_scale).to(params.float_dtype)


def _argument(node, key):
    name, _, index = key.rstrip("]").partition("[")
    if name.isdigit():
        found = (node.args[0] if node.op == "output" else node.args)[int(name)]
    else:
        names = [argument.name for argument in node.target._schema.arguments]
        found = node.kwargs[name] if name in node.kwargs else node.args[names.index(name)]
    return found[int(index)] if index else found


def run(program, args=None):
    flat = program._graph_module_flat_inputs(*((args, {}) if args else program.example_inputs))
    trace = Trace(program.graph_module)
    with torch.no_grad():
        return trace, trace.run(*copies(flat))


def assert_records_are_true(program, args=None):
    """For an annotated `ExportedProgram`. Returns how many operands of each kind were checked."""
    trace, checked = run(program, args)[0], Counter()
    for node, operands in trace.read.items():
        inputs = lowering.qparams(program, node).inputs
        for key, operand in inputs.items():
            read, x = operands[_argument(node, key)], trace.made[operand.source]
            if not read.numel():
                continue
            if operand.chain:
                for step in operand.chain:
                    x = round_trip(x, step, trace.made)
                torch.testing.assert_close(x, read, **EXACT, msg=lambda text, at=(node, key): f"{at}: {text}")
                checked["requantized" if operand.requantize else "chain"] += 1
            elif operand.params and read.dtype == operand.params.float_dtype:
                x = round_trip(read, operand.params, trace.made)
                is_narrowed = operand.params.granularity == "tensor" and "per_tensor" not in operand.params.op
                tolerance = {"atol": 0, "rtol": 2e-7} if is_narrowed else EXACT  # its scale is now a Python float
                torch.testing.assert_close(x, read, **tolerance, msg=lambda text, at=(node, key): f"{at}: {text}")
                checked[f"inherited {operand.params.granularity}"] += 1
    return checked


def calls(program):
    """The calls of every graph of an `ExportedProgram`."""
    graphs = (module.graph for module in program.graph_module.modules())
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


def is_qdq(node):
    return "quantize_" in str(node.target)


def numbers_of(found):
    """What `lowering.qparams` gave, as data that compares between programs."""
    if dataclasses.is_dataclass(found):
        return numbers_of(vars(found))
    if isinstance(found, torch.Tensor | fx.Node):
        return found.name if isinstance(found, fx.Node) else found.tolist()
    if isinstance(found, dict):
        return {key: numbers_of(item) for key, item in found.items()}
    return [numbers_of(item) for item in found] if isinstance(found, tuple) else found


def outline(program):
    """The calls of every graph of an `ExportedProgram`, as code."""
    graphs = (module.graph for module in program.graph_module.modules())
    return [node.format_node() for graph in graphs for node in graph.nodes if node.op in ("call_function", "output")]


def assert_round_trip(source, folder, args=None, *, after=()):
    """Annotate, then fold, stock load and save, and restore. Returns the annotated and folded programs."""
    original = torch.export.load(source)
    expected = run(original, args)[1]
    lower(source, folder / "annotated.pt2", "qdq")
    annotated = torch.export.load(folder / "annotated.pt2")
    torch.testing.assert_close(run(annotated, args)[1], expected, **EXACT)
    lower(source, folder / "folded.pt2", "qdq:mode=fold")
    folded = torch.export.load(folder / "folded.pt2")
    floats = run(folded, args)[1]
    assert [(tensor.dtype, tensor.shape) for tensor in floats] == [(tensor.dtype, tensor.shape) for tensor in expected]
    torch.export.save(folded, folder / "resaved.pt2")
    lower(folder / "resaved.pt2", folder / "restored.pt2", *after, "qdq:mode=restore")
    restored = torch.export.load(folder / "restored.pt2")
    torch.testing.assert_close(run(restored, args)[1], expected, **EXACT)
    assert after or outline(restored) == outline(original)
    return annotated, folded


def without(modules, *words):
    """The JSON of the command, in a process where these modules cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); from lower_model_cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *words, "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)
