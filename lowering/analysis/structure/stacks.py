"""Find the stacks of blocks: by their usual names, and by repetition under any other name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from lowering.analysis.structure import kinds
from lowering.analysis.structure.scopes import Scope, Scopes
from lowering.ir.graph import Node
from lowering.ir.program import Program

SPATIAL, TEMPORAL, REPEATED = "spatial", "temporal", "repeated"
BLOCK = "block"

_USUAL = ("blocks", "transformer_blocks", "single_transformer_blocks", "layers", "temporal_transformer_blocks")
_TEMPORAL_HOLDERS = ("motion_modules", "temp_attentions")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


@dataclass(frozen=True, eq=False)
class Stack:
    """Blocks whose paths are `prefix` and a number: `layers.0`, or `layer0`."""

    prefix: str
    blocks: dict[int, Scope]
    role: str  # spatial or temporal for transformer blocks, and otherwise repeated

    @property
    def path(self) -> str:
        return self.prefix.removesuffix(".")


class Structure:
    """A program's modules, with their kinds, and its stacks, outermost first."""

    def __init__(self, program: Program) -> None:
        self.scopes = Scopes(program)
        self.stacks = _Finder(self.scopes, kinds.classify(self.scopes, program)).stacks()
        self.place = {block: (stack, at) for stack in self.stacks for at, block in stack.blocks.items()}
        for block, (stack, _) in self.place.items():
            block.kinds |= {BLOCK} if stack.role == REPEATED else {BLOCK, stack.role}
        self._outer = {outer for block in self.place for outer in block.lineage() if outer is not block}

    def block_of(self, node: Node) -> Scope | None:
        """The running block that holds no further blocks."""
        for caller in self.scopes.callers(node):
            for scope in caller.lineage():
                if scope in self.place and scope not in self._outer:
                    return scope
        return None


class _Series(NamedTuple):
    """Children of one module whose names differ only in a last number."""

    holder: Scope
    prefix: str
    members: dict[int, Scope]

    @property
    def blocks(self) -> Collection[Scope]:
        return self.members.values()

    @property
    def is_container(self) -> bool:
        """A `ModuleList` or `Sequential`, as against attributes named `layer1`, `layer2`."""
        return self.prefix[-1:] in (".", "")

    @property
    def is_usual(self) -> bool:
        return self.is_container and self.holder.name in _USUAL


def _find_series(scope: Scope) -> list[_Series]:
    found: dict[str, dict[int, Scope]] = {}
    for name, child in scope.children.items():
        if (match := _NUMBERED.fullmatch(name)) and any(inner.nodes for inner in child.walk()):
            found.setdefault(child.path.removesuffix(match[2]), {})[int(match[2])] = child
    return [_Series(scope, prefix, dict(sorted(members.items()))) for prefix, members in found.items()]


class _Finder:
    def __init__(self, scopes: Scopes, attending: Collection[Scope]) -> None:
        everything = list(scopes.root.walk())
        sources = (scope for scope in everything if kinds.ATTENTION in scope.kinds or scope in attending)
        self._attends = {outer for source in sources for outer in source.lineage()}
        # Experts and heads are parts of a block.
        parts = {kinds.ATTENTION, kinds.FEEDFORWARD, kinds.NORM}
        holders = (scope for scope in everything if not any(outer.kinds & parts for outer in scope.lineage()))
        self._series = [series for holder in holders for series in _find_series(holder)]
        self._listed = Counter(
            scope.class_name for series in self._series if series.is_container for scope in series.blocks
        )

    def stacks(self) -> list[Stack]:
        found = [series._replace(members=blocks) for series in self._series if (blocks := self._blocks_of(series))]
        # Inside a transformer block, only further transformer blocks make a stack.
        closed = {block for series in found for block in series.blocks if series.is_usual or _has_both_halves(block)}
        found = [
            series
            for series in found
            if series.is_usual
            or any(map(self._is_transformer, series.blocks))
            or closed.isdisjoint(series.holder.lineage())
        ]
        outer = {scope for series in found if self._attends & {*series.blocks} for scope in series.holder.lineage()}
        return [
            Stack(series.prefix, series.members, self._role(series) if outer.isdisjoint(series.blocks) else REPEATED)
            for series in found
        ]

    def _is_transformer(self, scope: Scope) -> bool:
        return scope in self._attends and kinds.ATTENTION not in scope.kinds and scope.holds(kinds.FEEDFORWARD)

    def _blocks_of(self, candidate: _Series) -> dict[int, Scope]:
        members = candidate.members
        classes = Counter(member.class_name for member in members.values())
        composite = {at: member for at, member in members.items() if _is_composite(member)}
        if candidate.is_usual:
            return composite or (members if len(classes) == 1 else {})
        if candidate.is_container:
            # A lone block counts if another series has its like. `Sequential` says too little for that.
            counts = [
                (classes if member.class_name in ("", "Sequential") else self._listed)[member.class_name]
                for member in composite.values()
            ]
            return composite if max(counts, default=0) > 1 or any(map(self._is_transformer, composite.values())) else {}
        is_uniform = len(classes) == 1 and not _has_both_halves(candidate.holder)
        blocks = {at: member for at, member in composite.items() if is_uniform or self._is_transformer(member)}
        return blocks if len(blocks) > 1 else {}

    def _role(self, stack: _Series) -> str:
        blocks = stack.blocks
        # A ResNet has `layers` too.
        is_convolutional = all(block.holds(kinds.CONVOLUTION) and not block.holds(kinds.LINEAR) for block in blocks)
        by_name = stack.is_usual and any(map(_is_composite, blocks)) and not is_convolutional
        by_content = any(block in self._attends and kinds.ATTENTION not in block.kinds for block in blocks)
        if not by_name and not by_content:
            return REPEATED
        is_temporal = (
            "temporal" in stack.prefix.removesuffix(".").rpartition(".")[2]
            or all(block.class_name.startswith("Temporal") for block in blocks)
            or any(outer.name in _TEMPORAL_HOLDERS for outer in stack.holder.lineage())
        )
        return TEMPORAL if is_temporal else SPATIAL


def _is_composite(scope: Scope) -> bool:
    if scope.kinds & {*kinds.LAYERS, kinds.NORM}:
        return False
    return any(inner.weights or (inner is not scope and inner.nodes) for inner in scope.walk())


def _has_both_halves(scope: Scope) -> bool:
    """Whether attention and feed-forward modules are its children, or the members of its lists."""
    groups = ([child] if child.class_name else child.children.values() for child in scope.children.values())
    present = {kind for group in groups for member in group for kind in member.kinds}
    return {kinds.ATTENTION, kinds.FEEDFORWARD} <= present
