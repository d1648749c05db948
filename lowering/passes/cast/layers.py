"""Decide which weights to cast."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lowering.analysis.layers import Weights, uses_of
from lowering.analysis.memory import Memory
from lowering.analysis.structure import kinds
from lowering.analysis.structure.scopes import Scope
from lowering.analysis.structure.selection import Selection
from lowering.analysis.structure.stacks import Structure
from lowering.ir.annotation_keys import QPARAMS
from lowering.ir.graph import Node, Value
from lowering.ir.ops.families import QUANTIZING_PREFIXES
from lowering.ir.program import Program

NOT_SELECTED, BY_DEFAULT, NO_LAYER, UNUSED = "not selected", "skipped by default", "not a layer's weight", "unused"

_DELICATE = re.compile(r"pos(ition(al)?)?_?emb|patch_?emb|embed_positions|^wpe$|relative_attention_bias")


@dataclass(eq=False)
class Tie:
    """One stored tensor, with the weights that are all of it: one, unless they are tied."""

    values: list[Value]
    channels: tuple[int, ...] | None = None  # axes in memory order; None for a bias
    reason: str = ""  # why it stays as it is
    is_obstacle: bool = False  # it was asked for, and stays all the same


def _overrides_default(selector: str) -> bool:
    """Whether a selector of `only` is exact enough to take in what is skipped by default."""
    return selector.lower() == "@norm" or not (selector.startswith("@") or selector.endswith("*"))


class Layers:
    def __init__(self, program: Program, only: Sequence[str], skip: Sequence[str], default_skip: bool) -> None:
        self._program, self._structure = program, Structure(program)
        self._only = Selection(program, self._structure, only, "only") if only else None
        self._skip = Selection(program, self._structure, skip, "skip")
        self._named = list(filter(_overrides_default, only))
        self._default_skip = default_skip
        self._memory = Memory.declared(program)
        self._written = self._memory.written_inputs()
        self._weights = Weights(program, self._structure)
        self.name, self._owners = self._weights.name, self._weights.owners

    def ties(self) -> list[Tie]:
        """Every stored tensor of a dtype that could be narrowed, with the verdict on it as a layer's weight."""
        ties = [Tie(values) for values in self._weights.group_tied()]
        for tie in ties:
            if not any(value.is_used for value in tie.values):
                tie.reason = UNUSED
            elif layer := self._weights.find_layer_weight(tie.values):
                tie.channels = layer.channels
                self._select(tie, layer.values, layer.nodes)
            else:
                tie.reason = NO_LAYER
        return ties

    def biases(self, cast: Sequence[Tie], ties: Sequence[Tie]) -> list[Tie]:
        """The biases of the layers whose weights were cast."""
        names = {self.name(value).removesuffix("weight") + "bias" for tie in cast for value in tie.values}

        def is_wanted(value: Value) -> bool:
            return self.name(value) in names and not self._find_obstacle(value) and not self._skip.has_weight(value)

        return [tie for tie in ties if tie.reason == NO_LAYER and all(map(is_wanted, tie.values))]

    def _select(self, tie: Tie, layers: Sequence[Value], nodes: Sequence[Node]) -> None:
        """Tied weights are cast together or not at all, so one that is left out keeps the others as they are."""
        only, skip, owners = self._only, self._skip, self._owners
        named = [value for value in layers if only and only.has_weight(value)]
        # A tied name that nothing reads still stands for the layer that runs under it.
        ran = {self._structure.scopes.of(node) for node in nodes}
        running = [value for value in layers if owners[value] in ran] or layers
        wanted = [not only or bool(named) or only.has_scope(owners[value]) for value in running]
        if any(skip.has_weight(value) or skip.has_scope(owners[value]) for value in tie.values) or not any(wanted):
            tie.reason = NOT_SELECTED
        elif not all(wanted):
            other = self.name(running[wanted.index(False)])
            tie.reason, tie.is_obstacle = f"it is tied to {other}, which is not selected", True
        elif self._default_skip and any(map(self._is_delicate, running)):
            tie.reason = BY_DEFAULT
        else:
            tie.reason = next(filter(None, map(self._find_obstacle, tie.values)), "")
            tie.is_obstacle = bool(tie.reason)

    def _is_delicate(self, value: Value) -> bool:
        def is_edge(scope: Scope) -> bool:
            return scope.name in ("proj_in", "proj_out") and not any(
                outer.name.isdecimal() for outer in scope.lineage()
            )

        lineage = list(self._owners[value].lineage())
        for depth, scope in enumerate(lineage):
            is_norm = kinds.NORM in scope.kinds or "norm" in scope.name.lower() and not scope.holds(kinds.ATTENTION)
            if is_norm or is_edge(scope) or _DELICATE.search(scope.name.lower()):
                paths = [self.name(value), *(outer.path for outer in lineage[: depth + 1]), "@norm" if is_norm else ""]
                return not any(fnmatchcase(path, selector) for path in paths for selector in self._named)
        return False

    def _find_obstacle(self, value: Value) -> str:
        if self._program.weights[self.name(value)].is_pickled:
            return "it is a tensor subclass"
        if value in self._written:
            return "the program writes to it"
        if self._memory.is_pinned(value):
            return "the program reads its strides"
        readers = [*value.uses, *(use.node for use in uses_of(value))]
        if value.mentions or any(
            node.op.startswith(QUANTIZING_PREFIXES) or QPARAMS in node.annotations for node in readers
        ):
            return "it is quantized"
        return ""
