"""Decide which weights to cast, and find the axes of their output channels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from lowering.analysis.memory import Memory
from lowering.analysis.structure import kinds
from lowering.analysis.structure.scopes import QUANTIZING, Scope
from lowering.analysis.structure.selection import Match
from lowering.analysis.structure.stacks import Structure
from lowering.ir.graph import Node, Value
from lowering.ir.program import InputKind, Program
from lowering.ir.types import DType
from lowering.passes.cast.uses import Use, uses_of

NOT_SELECTED, BY_DEFAULT, NO_LAYER, UNUSED = "not selected", "skipped by default", "not a layer's weight", "unused"

_WIDE = (DType.float64, DType.float32, DType.float16, DType.bfloat16)
_DELICATE = re.compile(r"pos(ition(al)?)?_?emb|patch_?emb|embed_positions|^wpe$|relative_attention_bias")


@dataclass(eq=False)
class Tie:
    """One stored tensor, with the weights that are all of it: one, unless they are tied."""

    values: list[Value] = field(default_factory=list)
    channels: tuple[int, ...] | None = None  # axes in memory order; None for a bias
    reason: str = ""  # why it stays as it is
    is_obstacle: bool = False  # it was asked for, and stays all the same


class Layers:
    def __init__(self, program: Program, only: Sequence[str], skip: Sequence[str], default_skip: bool) -> None:
        self._program, self._structure = program, Structure(program)
        self._only = Match(program, self._structure, only, "only") if only else None
        self._skip = Match(program, self._structure, skip, "skip")
        self._named = [it for it in only if it.lower() == "@norm" or not it.startswith("@") and not it.endswith("*")]
        self._default_skip = default_skip
        self._aliases = Memory.declared(program)
        self._written = self._aliases.written_inputs()
        self._owners = {value: scope for scope in self._structure.scopes.root.walk() for value in scope.weights}

    def name(self, value: Value) -> str:
        return self._program.inputs[value].target

    def ties(self) -> list[Tie]:
        """Every stored tensor of a dtype that could be narrowed, with the verdict on it as a layer's weight."""
        ties: dict[Any, Tie] = {}
        for value in self._program.weight_inputs:
            weight = self._program.weights[self.name(value)]
            if (kind := weight.type) is not None and kind.dtype in _WIDE and value.is_tensor and kind.numel:
                axes = tuple((kind.shape[at], kind.strides[at]) for at in kind.axis_order)
                ties.setdefault((weight.blob, kind.dtype, kind.offset, axes), Tie()).values.append(value)
        for tie in ties.values():
            self._judge(tie)
        return list(ties.values())

    def _judge(self, tie: Tie) -> None:
        uses = {value: list(uses_of(value)) for value in tie.values}
        layers = [value for value in tie.values if self._is_layer_weight(value, uses[value])]
        if not any(value.is_used for value in tie.values):
            tie.reason = UNUSED
        elif not layers:
            tie.reason = NO_LAYER
        else:
            found = [(value, use) for value in layers for use in uses[value]]
            value, axes = (found[0][0], found[0][1].channels) if found else (layers[0], self._guess(layers[0]))
            order = self._program.weights[self.name(value)].type.axis_order  # type: ignore[union-attr]
            tie.channels = tuple(sorted(map(order.index, {0, *axes} if self._is_experts(value) else axes)))
            self._select(tie, layers, [use.node for _, use in found])

    def biases(self, cast: Sequence[Tie], ties: Sequence[Tie]) -> list[Tie]:
        """The biases of the layers whose weights were cast."""
        names = {self.name(value).removesuffix("weight") + "bias" for tie in cast for value in tie.values}
        found = [tie for tie in ties if tie.reason == NO_LAYER and all(self.name(it) in names for it in tie.values)]
        return [tie for tie in found if not any(self._obstacle(it) or self._skip.has_weight(it) for it in tie.values)]

    def _select(self, tie: Tie, layers: Sequence[Value], nodes: Sequence[Node]) -> None:
        """Tied weights are cast together or not at all, so one that is left out keeps the others as they are."""
        only, skip, owners = self._only, self._skip, self._owners
        named = [it for it in layers if only and only.has_weight(it)]
        # A tied name that nothing reads still stands for the layer that runs under it.
        ran = {self._structure.scopes.of(node) for node in nodes}
        running = [it for it in layers if owners[it] in ran] or layers
        wanted = [not only or bool(named) or only.has_scope(owners[it]) for it in running]
        if any(skip.has_weight(it) or skip.has_scope(owners[it]) for it in tie.values) or not any(wanted):
            tie.reason = NOT_SELECTED
        elif not all(wanted):
            other = self.name(running[wanted.index(False)])
            tie.reason, tie.is_obstacle = f"it is tied to {other}, which is not selected", True
        elif self._default_skip and any(map(self._is_delicate, running)):
            tie.reason = BY_DEFAULT
        else:
            tie.reason = next(filter(None, map(self._obstacle, tie.values)), "")
            tie.is_obstacle = bool(tie.reason)

    def _is_layer_weight(self, value: Value, uses: list[Use]) -> bool:
        attribute = self.name(value).rpartition(".")[2]
        if value.tensor.rank < 2:
            return False
        if self._owners[value].kinds & kinds.LAYERS and attribute == "weight":
            return True
        is_parameter = self._program.inputs[value].kind is InputKind.PARAMETER
        is_applied = any(use.is_named or attribute.endswith("weight") for use in uses)
        return is_parameter and (is_applied or self._is_experts(value))

    def _is_experts(self, value: Value) -> bool:
        """The linear layers of a mixture of experts, stacked in one tensor."""
        is_stack = value.tensor.rank == 3 and "bias" not in self.name(value).rpartition(".")[2]
        return is_stack and self._owners[value].class_name.endswith("Experts")

    def _guess(self, value: Value) -> tuple[int, ...]:
        """The output channels of a layer that works on its weight before it applies it."""
        return (1,) if re.search("Transpose|^Conv1D$|Experts$", self._owners[value].class_name) else (0,)

    def _is_delicate(self, value: Value) -> bool:
        def is_edge(scope: Scope) -> bool:
            return scope.name in ("proj_in", "proj_out") and not any(it.name.isdecimal() for it in scope.lineage())

        lineage = list(self._owners[value].lineage())
        for depth, scope in enumerate(lineage):
            is_norm = kinds.NORM in scope.kinds or "norm" in scope.name.lower() and not scope.holds(kinds.ATTENTION)
            if is_norm or is_edge(scope) or _DELICATE.search(scope.name.lower()):
                paths = [self.name(value), *(it.path for it in lineage[: depth + 1]), "@norm" * is_norm]
                return not any(fnmatchcase(path, selector) for path in paths for selector in self._named)
        return False

    def _obstacle(self, value: Value) -> str:
        if self._program.weights[self.name(value)].is_pickled:
            return "it is a tensor subclass"
        if value in self._written:
            return "the program writes to it"
        if self._aliases.is_pinned(value):
            return "the program reads its strides"
        readers = [*value.uses, *(use.node for use in uses_of(value))]
        if value.mentions or any(node.op.startswith(QUANTIZING) or "qdq" in node.annotations for node in readers):
            return "it is quantized"
        return ""
