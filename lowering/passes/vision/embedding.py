"""A convolution whose kernel covers each patch of the input is a linear layer, which every back end has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch

from lowering.analysis.aliases import Aliases
from lowering.errors import Problem
from lowering.ir.graph import Node, Value
from lowering.ir.program import Data, Program
from lowering.ir.types import TensorType
from lowering.passes.vision.shapes import reshaped
from lowering.rewrite import strides
from lowering.rewrite.tracer import Tracer

_CONVOLUTIONS = ("aten.conv1d", "aten.conv2d", "aten.conv3d", "aten.convolution")
_RESHAPES = (
    "aten.view.default", "aten.reshape.default", "aten._unsafe_view.default", "aten.view_copy.default",
    "aten.flatten.using_ints", "aten.unflatten.int",
)  # fmt: skip


def linearise(program: Program) -> tuple[int, list[Problem]]:
    """Return how many were rewritten, and those that were left."""
    found = [node for node in program.graph.walk() if node.packet in _CONVOLUTIONS and _covers_input(node)]
    if not found:
        return 0, []
    tracer, aliases, left = Tracer(program), Aliases.of(program), []
    for node in found:
        if node.annotations or node.result.mentions:
            left.append(Problem("the patch embedding is annotated, and so stays a convolution", node.site))
        elif any(value.is_tensor and value.tensor.dtype != node.result.tensor.dtype for value in node.operands):
            left.append(Problem("the patch embedding is under autocast, and so stays a convolution", node.site))
        else:
            _rewrite(node, tracer, aliases)
    strides.settle(tracer)
    return len(found) - len(left), left


def _covers_input(node: Node) -> bool:
    x, weight = node.arg(0).tensor, node.arg(1).tensor
    padding, dilation = node.arg("padding", ()), node.arg("dilation", ())
    is_plain = node.arg("groups", 1) == 1 and not node.arg("transposed", False) and set(dilation) <= {1}
    is_unpadded = padding == "valid" or set(padding) <= {0}
    return bool(is_plain and is_unpadded and weight.is_static and x.shape[1:] == weight.shape[1:])


def _is_relabelling(node: Node) -> bool:
    """Whether the result has the operand's elements, in the same order."""
    if node.annotations or len(node.results) != 1 or node.result.mentions:
        return False
    if node.packet == "aten.to":
        was, now = node.operands[0].tensor, node.result.tensor
        return (was.dtype, was.device) == (now.dtype, now.device)
    return node.op in _RESHAPES


def _rewrite(node: Node, tracer: Tracer, aliases: Aliases) -> None:
    """The reshapes around the convolution go too, so that no tensor of five axes is left."""
    x, weight, bias = node.arg(0), node.arg(1), node.arg("bias", None)
    while x.producer is not None and _is_relabelling(x.producer) and not aliases.is_mutated(x.producer.operands[0]):
        x = x.producer.operands[0]
    core = node.packet == "aten.convolution"
    outputs, inputs = weight.tensor.shape[0], prod(weight.tensor.sizes[1:])
    _flatten_stored(tracer.program, weight, (outputs, inputs), aliases)
    result = tracer.call(_linear, x, weight, bias, inputs, core, before=node)
    for user in list(_flatteners(node.result, result.tensor)):
        tracer.substitute(user.result, result)
        user.result.graph.remove(user)
    if node.result.is_used:
        shape = (-1, *node.result.tensor.shape[1:])
        tracer.substitute(node.result, tracer.call(reshaped, result, shape, core, before=node))
    node.result.graph.remove(node)


def _flatteners(value: Value, flat: TensorType) -> Iterator[Node]:
    views = (user for user in value.uses if user.op in _RESHAPES and _is_relabelling(user))
    return (view for view in views if str(view.result.tensor) == str(flat))


def _flatten_stored(program: Program, weight: Value, shape: tuple[int, int], aliases: Aliases) -> None:
    """Back ends pack a linear layer's weight only if it is stored as a matrix. The bytes stay as they are."""
    stored = program.weight_of(weight)
    if stored is None or stored.type is None or stored.is_pickled or not stored.type.is_contiguous:
        return
    if len(weight.uses) == 1 and not weight.mentions and not aliases.is_mutated(weight):
        flat = replace(stored.type, shape=shape, strides=(shape[1], 1))
        program.set_weight(weight, Data(flat, stored.blob))


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, width: int, core: bool) -> torch.Tensor:
    x, weight = (it if it.shape[1:] == (width,) else reshaped(it, (-1, width), core) for it in (x, weight))
    if not core:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.mm(x, weight.permute(1, 0)) if bias is None else torch.addmm(bias, x, weight.permute(1, 0))
