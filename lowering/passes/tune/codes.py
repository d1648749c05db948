"""Exact changes to the Q and DQ nodes, without which a back end's integer kernels do not match."""

from __future__ import annotations

from dataclasses import replace

from lowering.ir.graph import Arg, Node
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.ir.types import DType

_Q, _DQ = (f"quantized_decomposed.{verb}_per_tensor.default" for verb in ("quantize", "dequantize"))
_DQ_BY_CHANNEL = "quantized_decomposed.dequantize_per_channel.default"
_LAYERS = families.CONVOLUTIONS | families.aten("linear matmul mm bmm")
_GRID = ("scale", "zero_point", "quant_min", "quant_max", "dtype")
_MOVES = families.SLICES | families.PERMUTATIONS | families.SQUEEZES | families.RESHAPES


def find_signed(program: Program) -> list[Node]:
    """The Q nodes for int8 whose codes are only dequantized."""
    found = (node for node in program.graph.walk() if _is_plain(node, _Q) and node.arg("dtype") is DType.int8)
    return [node for node in found if all(_is_plain(user, _DQ) for user in node.result.uses)]


def make_unsigned(program: Program) -> int:
    """Codes and zero points move up by 128 together."""
    found = find_signed(program)
    for quantize in found:
        quantize.result.type = replace(quantize.result.tensor, dtype=DType.uint8)
        for node in (quantize, *quantize.result.uses):
            node.set_arg("dtype", DType.uint8)
            for name in ("zero_point", "quant_min", "quant_max"):
                node.set_arg(name, node.arg(name) + 128)
    return len(found)


def find_signed_weights(program: Program) -> list[Node]:
    """The DQ nodes of stored int8 codes that a layer multiplies by quantized activations."""

    def is_stored(node: Node) -> bool:
        has_zero_point = node.op == _DQ or node.arg("zero_points") is not None
        return has_zero_point and node.arg("dtype") is DType.int8 and all(map(program.weight_of, node.operands))

    def reads_codes(layer: Node) -> bool:
        source = layer.operands[0].producer
        return layer.packet in _LAYERS and source is not None and source.op == _DQ

    found = (node for node in program.graph if node.op in (_DQ, _DQ_BY_CHANNEL) and is_stored(node))
    return [node for node in found if not node.result.mentions and any(map(reads_codes, node.result.uses))]


def is_open_move(node: Node) -> bool:
    """A move from a DQ to floats. A back end that moves codes would hand them on as if they were floats."""
    if node.packet not in _MOVES or not _is_plain(node.operands[0].producer, _DQ):
        return False
    return node.result.tensor.dtype is DType.float32 and any(user.op != _Q for user in node.result.uses)


def find_repeated(program: Program) -> list[Node]:
    """The Q nodes that give back the very codes that a DQ has just read."""
    nodes = (node for node in program.graph.walk() if _is_plain(node, _Q) and _is_plain(node.operands[0].producer, _DQ))
    return [node for node in nodes if grid_before(node) == tuple(map(node.arg, _GRID)) and _spans_dtype(node)]


def _spans_dtype(quantize: Node) -> bool:
    limits = {DType.int8: (-128, 127), DType.uint8: (0, 255)}.get(quantize.arg("dtype"))
    return limits == (quantize.arg("quant_min"), quantize.arg("quant_max"))


def separate_readers(program: Program) -> int:
    """Each gets a DQ of its own, since a back end fuses a DQ into the op that reads it."""
    count = 0
    for node in [node for node in program.graph.walk() if _is_plain(node, _DQ)]:
        graph, shared = node.result.graph, node.result
        for reader in [user for user in shared.uses if user.results][1:]:
            reader.replace_operand(shared, graph.copy_node(node, {node.operands[0]: node.operands[0]}, reader).result)
            count += 1
    return count


def grid_before(move: Node) -> tuple[Arg, ...]:
    source = move.operands[0].producer
    assert source is not None
    return tuple(map(source.arg, _GRID))


def _is_plain(node: Node | None, op: str) -> bool:
    return node is not None and node.op == op and len(node.operands) == 1 and not node.result.mentions
