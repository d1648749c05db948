"""Find the weights of linear, convolution and embedding layers, and the axes of their output channels."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from lowering.analysis.structure import kinds
from lowering.analysis.structure.stacks import Structure
from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.program import InputKind, Program
from lowering.ir.subgraphs import bindings
from lowering.ir.types import DType
from lowering.ir.views import permutation_of

Axes = list[int | None]  # for each axis of a value, the weight's; None for one that the weight lacks

_WIDE = (DType.float64, DType.float32, DType.float16, DType.bfloat16)
_SAME_AXES = families.CASTS | families.ALIASES | families.CLONES | families.SLICES
_SAME_AXES |= (families.SPLITS - {"aten.tensor_split"}) | {"aten.type_as", "lowering.shard_tensor"}
_PRODUCTS = {"aten.mm": 0, "aten.bmm": 0, "aten.matmul": 0, "aten._grouped_mm": 0, "aten.addmm": 1}  # the first factor


class Use(NamedTuple):
    """A node that takes a weight, or a view of it, as the matrix, kernel or table of a layer."""

    node: Node
    channels: tuple[int, ...]  # axes of the weight as it is stored
    is_named: bool  # the op calls this operand its weight; a matrix product does not


class LayerWeight(NamedTuple):
    """A stored tensor that is the matrix, kernel or table of a layer, or of several that are tied."""

    values: list[Value]
    nodes: list[Node]  # those that apply it
    channels: tuple[int, ...]  # the axes of its output channels, counted in memory order


class Weights:
    def __init__(self, program: Program, structure: Structure) -> None:
        self._program = program
        self.owners = {value: scope for scope in structure.scopes.root.walk() for value in scope.weights}

    def name(self, value: Value) -> str:
        return self._program.inputs[value].target

    def group_tied(self) -> list[list[Value]]:
        """For each stored tensor of floats of 16 bits or more, the weights that are all of it."""
        ties: dict[Hashable, list[Value]] = {}
        for value in self._program.weight_inputs:
            weight = self._program.weights[self.name(value)]
            if (stored := weight.type) is not None and stored.dtype in _WIDE and value.is_tensor and stored.numel:
                axes = tuple((stored.shape[at], stored.strides[at]) for at in stored.axis_order)
                ties.setdefault((weight.blob, stored.dtype, stored.offset, axes), []).append(value)
        return list(ties.values())

    def find_layer_weight(self, tied: Sequence[Value]) -> LayerWeight | None:
        """For one group of `group_tied`. The first node that applies it decides the channels."""
        uses = {value: list(uses_of(value)) for value in tied}
        if not (layers := [value for value in tied if self._is_layer_weight(value, uses[value])]):
            return None
        value = next((value for value in layers if uses[value]), layers[0])
        axes = uses[value][0].channels if uses[value] else self._guess_channels(value)
        stored = self._program.weights[self.name(value)].type
        assert stored is not None
        channels = sorted(map(stored.axis_order.index, {0, *axes} if self._is_experts(value) else axes))
        return LayerWeight(layers, [use.node for layer in layers for use in uses[layer]], tuple(channels))

    def _is_layer_weight(self, value: Value, uses: list[Use]) -> bool:
        attribute = self.name(value).rpartition(".")[2]
        if value.tensor.rank < 2:
            return False
        if self.owners[value].kinds & kinds.LAYERS and attribute == "weight":
            return True
        is_parameter = self._program.inputs[value].kind is InputKind.PARAMETER
        is_applied = any(use.is_named or attribute.endswith("weight") for use in uses)
        return is_parameter and (is_applied or self._is_experts(value))

    def _is_experts(self, value: Value) -> bool:
        """The linear layers of a mixture of experts, stacked in one tensor."""
        is_stack = value.tensor.rank == 3 and "bias" not in self.name(value).rpartition(".")[2]
        return is_stack and self.owners[value].class_name.endswith("Experts")

    def _guess_channels(self, value: Value) -> tuple[int, ...]:
        """The output channels of a layer that works on its weight before it applies it."""
        return (1,) if re.search("Transpose|^Conv1D$|Experts$", self.owners[value].class_name) else (0,)


def uses_of(weight: Value) -> Iterator[Use]:
    """Follow a weight through transposes, slices and casts, and into subgraphs."""
    pending: list[tuple[Value, Axes]] = [(weight, list(range(weight.tensor.rank)))]
    for value, axes in pending:
        for node in value.uses if len(axes) >= 2 else ():
            if node.op.startswith("higher_order."):
                passed = (inner for inner, outer in bindings(node) if outer is value and inner.is_tensor)
                pending += ((inner, axes) for inner in passed if inner.tensor.rank == len(axes))  # `map` passes slices
            elif (channels := _find_channels(node, value)) is not None:
                known = tuple(axis for at in channels if (axis := axes[at]) is not None)
                yield Use(node, known, node.arg("weight", None) is value)
            elif node.args[:1] == (value,) and (moved := _move_axes(node, list(axes))) is not None:
                pending += ((result, moved) for result in node.results)


def _find_channels(node: Node, value: Value) -> tuple[int, ...] | None:
    if node.packet in _PRODUCTS:
        left, right = node.args[_PRODUCTS[node.packet] :][:2]
        return (-1,) if right is value else (-2,) if left is value else None
    if kinds.kind_of_op(node.packet) not in kinds.LAYERS or node.arg("weight", None) is not value:
        return None
    if "transpose" not in node.packet and not node.arg("transposed", False):
        return (0,)
    # A transposed kernel is (in, out / groups, ...), and its first axis tells the group.
    return (1,) if node.arg("groups", 1) == 1 else (0, 1)


def _move_axes(node: Node, axes: Axes) -> Axes | None:
    if (order := permutation_of(node)) is not None:
        return [axes[at] for at in order]
    if node.op == "aten.unsqueeze.default":
        axes.insert(node.arg("dim") % (len(axes) + 1), None)
    elif node.op in ("aten.select.int", "aten.squeeze.dim"):
        if node.result.tensor.rank < len(axes):
            del axes[node.arg("dim")]
    elif node.packet not in _SAME_AXES:
        return None
    return axes
