"""Work that no back end need do. Each function returns how many places it changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lowering.archive.blobs import Bytes, ComputedBlob
from lowering.bridge import tensors
from lowering.ir import views
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Data, InputKind, Program
from lowering.ir.types import TensorType
from lowering.passes.tune import finding
from lowering.rewrite.catalogue.views import as_permute, reshaped
from lowering.rewrite.editor import Editor

_RELABELLING = families.RESHAPES | families.SQUEEZES
_NEUTRAL = {"aten.mul.Tensor": 1, "aten.add.Tensor": 0}
_MOST_READ = 1 << 22  # bytes of a constant that may be all ones or zeros


def share_repeats(editor: Editor) -> int:
    repeats = list(finding.find_repeats(editor.program, editor.memory))
    for node, earlier in repeats:
        editor.replace(node, earlier.results, heir=None, is_checked=False)
    return len(repeats)


def cancel_moves(editor: Editor) -> int:
    """Two permutations in a row become one, and so do two reshapes. Either may then be none."""
    count = 0
    for node in list(editor.program.graph.walk()):
        if earlier := finding.find_earlier_permutation(node, editor.memory):
            first, second = views.permutation_of(earlier) or (), views.permutation_of(node) or ()
            editor.expand(node, as_permute, earlier.operands[0], tuple(first[axis] for axis in second))
        elif _relabels(node) and (earlier := node.operands[0].producer) and _relabels(earlier):
            if not (finding.can_change(node, editor.memory) and finding.can_change(earlier, editor.memory)):
                continue
            editor.expand(node, reshaped, earlier.operands[0], node.result.tensor.shape)
        else:
            continue
        count += 1
    return count


def _relabels(node: Node) -> bool:
    return node.packet in _RELABELLING and node.op not in families.BITCASTS and node.result.tensor.is_static


def transpose_for_gathers(editor: Editor) -> int:
    count = 0
    for node in editor.program.graph:
        if found := finding.find_digits(editor.program, editor.memory, node):
            editor.expand(node, _permute_digits, node.operands[0], *found)
            count += 1
    return count


def _permute_digits(x: Tensor, dim: int, digits: Sequence[tuple[int, int]]) -> Tensor:
    stored = sorted(digits, key=lambda digit: -digit[1])
    order = [
        *range(dim),
        *(dim + stored.index(digit) for digit in digits),
        *range(dim + len(digits), x.dim() + len(digits) - 1),
    ]
    return x.reshape(*x.shape[:dim], *(size for size, _ in stored), *x.shape[dim + 1 :]).permute(order).reshape(x.shape)


def square_without_roots(editor: Editor) -> int:
    """A root that guards against overflow is needless if it is squared at once."""
    nodes = [node for node in editor.program.graph.walk() if finding.squares_a_root(node)]
    count = 0
    for node in nodes:
        root = node.operands[0].producer
        assert root is not None
        is_real = all(value.tensor.dtype is node.result.tensor.dtype for value in root.operands)
        if is_real and finding.can_change(node, editor.memory) and finding.can_change(root, editor.memory):
            editor.expand(node, _sum_squares, root.operands)
            count += 1
    return count


def _sum_squares(parts: Sequence[Tensor]) -> Tensor:
    first, *rest = (part * part for part in parts)
    return sum(rest, first)


def drop_neutral_operands(editor: Editor) -> int:
    """Folding a mask that hides nothing leaves a sum with zeros, or a product with ones."""
    program, count = editor.program, 0
    for node in program.graph:
        if node.op in _NEUTRAL and len(node.operands) == 2 and finding.can_change(node, editor.memory):
            x, other = node.operands
            is_constant = other in program.inputs and program.inputs[other].kind is InputKind.CONSTANT
            weight = program.weight_of(other) if is_constant else None
            if weight and weight.data and weight.nbytes <= _MOST_READ and str(x.type) == str(node.result.type):
                if (tensors.to_tensor(weight.data) == _NEUTRAL[node.op]).all() and not editor.memory.is_leaving(
                    node.result
                ):
                    editor.replace(node, x, heir=None)
                    count += 1
    return count


def drop_copies(editor: Editor) -> int:
    """Eager PyTorch wants them for its strides. A back end would really copy."""
    count = 0
    for node in editor.program.graph:
        is_idle = node.packet in families.DROPOUTS and not effects.is_random(node)
        if node.packet in families.CASTS or node.packet in _RELABELLING:
            was, now = node.operands[0].tensor, node.result.tensor
            is_idle = (was.dtype, was.shape, was.device, was.layout) == (now.dtype, now.shape, now.device, now.layout)
        if (is_idle or node.packet in families.CLONES | families.ALIASES) and finding.can_change(node, editor.memory):
            if not editor.memory.is_leaving(node.result):
                editor.replace(node, node.operands[0], heir=None)
                count += 1
    return count


def fold_batch_norms(editor: Editor) -> int:
    program, count = editor.program, 0
    for node in program.graph:
        if layer := finding.find_normed_layer(program, editor.memory, node):
            _fold_norm(program, layer, node)
            editor.substitute(node.results[0], layer.result)
            program.graph.remove(node)
            count += 1
    return count


def _fold_norm(program: Program, layer: Node, norm: Node) -> None:
    def read(value: Value | None, default: float) -> Tensor:
        return torch.tensor(default) if value is None else tensors.to_tensor(program.data_of(value)).double()

    factors = read(norm.arg("weight"), 1) / (read(norm.arg("running_var"), 1) + norm.arg("eps")).sqrt()
    bias = (read(layer.arg("bias"), 0) - read(norm.arg("running_mean"), 0)) * factors + read(norm.arg("bias"), 0)
    weight = layer.arg("weight")
    old = program.data_of(weight)
    order = old.type.axis_order  # which decides that of the layer's result
    dense = TensorType.dense(old.type.dtype, old.type.permuted(order).shape, old.type.device)
    blob = ComputedBlob(dense.nbytes, partial(_scale_rows, old, factors, order))
    program.set_weight(weight, Data(dense.permuted(views.inverse(order)), blob))
    name = f"{program.inputs[weight].target}_bias"
    layer.set_arg("bias", program.add_weight(name, tensors.to_data(bias.float(), old.type.device), InputKind.BUFFER))


def _scale_rows(data: Data, factors: Tensor, order: tuple[int, ...]) -> Iterator[Bytes]:
    scaled = tensors.to_tensor(data) * factors.reshape(-1, *[1] * (data.type.rank - 1))
    yield tensors.bytes_of(scaled.float().permute(order))
