"""A convolution whose kernel covers each patch of the input is a linear layer, which every back end has."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from lowering.errors import Problem
from lowering.ir import views
from lowering.ir.graph import Node
from lowering.ir.ops import families
from lowering.ir.program import Data, Program
from lowering.passes.vision.shapes import reshaped
from lowering.rewrite.driver import Driver
from lowering.rewrite.editor import Editor
from lowering.rewrite.patterns import any_of, relabelled
from lowering.rewrite.rules import Rules, require

_CORE = families.aten("convolution")  # a program that has this is in Core ATen, and stays so
_PLAIN = families.CONVOLUTIONS - _CORE
_rules = Rules()


# The reshapes around the convolution go too, so that no tensor of five axes is left.
@_rules.pattern(
    lambda x, weight, bias: any_of(views.RESHAPING, any_of(_PLAIN, relabelled(x), weight, bias, ...), ...),
    lambda x, weight, bias: any_of(_PLAIN, relabelled(x), weight, bias, ...),
)
def as_linear(x: Tensor, weight: Tensor, bias: Tensor | None, result_shape: tuple[int, ...]) -> Tensor:
    return _fitted(torch.nn.functional.linear(*_as_rows(x, weight, core=False), bias), result_shape, core=False)


@_rules.pattern(
    lambda x, weight, bias: any_of(views.RESHAPING, any_of(_CORE, relabelled(x), weight, bias, ...), ...),
    lambda x, weight, bias: any_of(_CORE, relabelled(x), weight, bias, ...),
)
def as_product(x: Tensor, weight: Tensor, bias: Tensor | None, result_shape: tuple[int, ...]) -> Tensor:
    x, weight = _as_rows(x, weight, core=True)
    rows = torch.mm(x, weight.permute(1, 0)) if bias is None else torch.addmm(bias, x, weight.permute(1, 0))
    return _fitted(rows, result_shape, core=True)


def _as_rows(x: Tensor, weight: Tensor, *, core: bool) -> tuple[Tensor, Tensor]:
    width = prod(weight.shape[1:])
    x, weight = (part if part.shape[1:] == (width,) else reshaped(part, (-1, width), core) for part in (x, weight))
    return x, weight


def _fitted(rows: Tensor, shape: tuple[int, ...], *, core: bool) -> Tensor:
    """The shape is the convolution's, or that of a reshape which flattens it. Any other reshape stays."""
    require(len(shape) > 1 and shape[1] == rows.shape[1] and set(shape[2:]) <= {1}, "it is not flattened")
    return reshaped(rows, (-1, *shape[1:]), core) if shape[2:] else rows


def linearise(program: Program) -> tuple[int, list[Problem]]:
    """Return how many were rewritten, and those that were left."""
    left, chosen = [], set()
    for node in program.graph.walk():
        if node.packet not in families.CONVOLUTIONS or not _covers_input(node):
            continue
        if node.annotations or node.result.mentions:
            left.append(Problem("the patch embedding is annotated, and so stays a convolution", node.site))
        elif any(value.is_tensor and value.tensor.dtype != node.result.tensor.dtype for value in node.operands):
            left.append(Problem("the patch embedding is under autocast, and so stays a convolution", node.site))
        else:
            chosen.add(node)
    if not chosen:
        return 0, left
    with Editor(program) as editor:
        driver = Driver(editor, _rules, lambda node: node not in chosen)
        driver.sweep()
        for node in filter(views.is_relabelling, list(editor.added)):
            _store_reshaped(editor, node)
    left += (node.problem(reason or "it stays a convolution") for node, reason in driver.refused.items())
    return len(chosen) - len(driver.refused), left


def _covers_input(node: Node) -> bool:
    x, weight = node.arg(0).tensor, node.arg(1).tensor
    padding, dilation = node.arg("padding", ()), node.arg("dilation", ())
    is_plain = node.arg("groups", 1) == 1 and not node.arg("transposed", False) and set(dilation) <= {1}
    is_unpadded = padding == "valid" or set(padding) <= {0}
    return bool(is_plain and is_unpadded and weight.is_static and x.shape[1:] == weight.shape[1:])


def _store_reshaped(editor: Editor, reshape: Node) -> None:
    """Back ends pack a linear layer's weight only if it is stored as a matrix. The bytes stay as they are."""
    weight = reshape.operands[0]
    stored = editor.program.weight_of(weight)
    if stored is None or stored.type is None or stored.is_pickled or not stored.type.is_contiguous:
        return
    if len(weight.uses) == 1 and not weight.mentions and not editor.memory.is_written(weight):
        flat = reshape.result.tensor
        editor.program.set_weight(
            weight, Data(replace(stored.type, shape=flat.shape, strides=flat.strides), stored.blob)
        )
        editor.replace(reshape, weight, heir=None, is_checked=False)
