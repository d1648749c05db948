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
        self._outer = {it for block in self.place for it in block.lineage() if it is not block}

    def block_of(self, node: Node) -> Scope | None:
        """The running block that holds no further blocks."""
        for caller in self.scopes.callers(node):
            for scope in caller.lineage():
                if scope in self.place and scope not in self._outer:
                    return scope
        return None


class _List(NamedTuple):
    """Children of one module whose names differ only in a last number."""

    holder: Scope
    prefix: str
    members: dict[int, Scope]

    @property
    def is_container(self) -> bool:
        """A `ModuleList` or `Sequential`, as against attributes named `layer1`, `layer2`."""
        return self.prefix[-1:] in (".", "")

    @property
    def is_usual(self) -> bool:
        return self.is_container and self.holder.name in _USUAL


def _lists(scope: Scope) -> list[_List]:
    found: dict[str, dict[int, Scope]] = {}
    for name, child in scope.children.items():
        if (match := _NUMBERED.fullmatch(name)) and any(it.nodes for it in child.walk()):
            found.setdefault(child.path.removesuffix(match[2]), {})[int(match[2])] = child
    return [_List(scope, prefix, dict(sorted(members.items()))) for prefix, members in found.items()]


class _Finder:
    def __init__(self, scopes: Scopes, attending: Collection[Scope]) -> None:
        everything = list(scopes.root.walk())
        sources = (it for it in everything if kinds.ATTENTION in it.kinds or it in attending)
        self._attends = {it for source in sources for it in source.lineage()}
        # Experts and heads are parts of a block.
        parts = {kinds.ATTENTION, kinds.FEEDFORWARD, kinds.NORM}
        self._lists = [it for scope in everything for it in _lists(scope)]
        self._lists = [it for it in self._lists if not any(scope.kinds & parts for scope in it.holder.lineage())]
        self._listed = Counter(
            scope.class_name for it in self._lists if it.is_container for scope in it.members.values()
        )

    def stacks(self) -> list[Stack]:
        found = [it._replace(members=blocks) for it in self._lists if (blocks := self._blocks_of(it))]
        # Inside a transformer block, only further transformer blocks make a stack.
        closed = {block for it in found for block in it.members.values() if it.is_usual or _has_both_halves(block)}
        found = [
            it
            for it in found
            if it.is_usual
            or any(map(self._is_transformer, it.members.values()))
            or closed.isdisjoint(it.holder.lineage())
        ]
        outer = {scope for it in found if self._attends & {*it.members.values()} for scope in it.holder.lineage()}
        return [
            Stack(it.prefix, it.members, self._role(it) if outer.isdisjoint(it.members.values()) else REPEATED)
            for it in found
        ]

    def _is_transformer(self, scope: Scope) -> bool:
        return scope in self._attends and kinds.ATTENTION not in scope.kinds and scope.holds(kinds.FEEDFORWARD)

    def _blocks_of(self, candidate: _List) -> dict[int, Scope]:
        members = candidate.members
        classes = Counter(it.class_name for it in members.values())
        composite = {at: it for at, it in members.items() if _is_composite(it)}
        if candidate.is_usual:
            return composite or (members if len(classes) == 1 else {})
        if candidate.is_container:
            # A lone block counts if another list has its like. `Sequential` says too little for that.
            counts = [
                (classes if it.class_name in ("", "Sequential") else self._listed)[it.class_name]
                for it in composite.values()
            ]
            return composite if max(counts, default=0) > 1 or any(map(self._is_transformer, composite.values())) else {}
        is_uniform = len(classes) == 1 and not _has_both_halves(candidate.holder)
        blocks = {at: it for at, it in composite.items() if is_uniform or self._is_transformer(it)}
        return blocks if len(blocks) > 1 else {}

    def _role(self, stack: _List) -> str:
        blocks = stack.members.values()
        # A ResNet has `layers` too.
        is_convolutional = all(it.holds(kinds.CONVOLUTION) and not it.holds(kinds.LINEAR) for it in blocks)
        by_name = stack.is_usual and any(map(_is_composite, blocks)) and not is_convolutional
        by_content = any(it in self._attends and kinds.ATTENTION not in it.kinds for it in blocks)
        if not by_name and not by_content:
            return REPEATED
        is_temporal = (
            "temporal" in stack.prefix.removesuffix(".").rpartition(".")[2]
            or all(it.class_name.startswith("Temporal") for it in blocks)
            or any(it.name in _TEMPORAL_HOLDERS for it in stack.holder.lineage())
        )
        return TEMPORAL if is_temporal else SPATIAL


def _is_composite(scope: Scope) -> bool:
    if scope.kinds & {*kinds.LAYERS, kinds.NORM}:
        return False
    return any(it.weights or (it is not scope and it.nodes) for it in scope.walk())


def _has_both_halves(scope: Scope) -> bool:
    """Whether attention and feed-forward modules are its children, or the members of its lists."""
    groups = ([child] if child.class_name else child.children.values() for child in scope.children.values())
    return {kinds.ATTENTION, kinds.FEEDFORWARD} <= {kind for group in groups for it in group for kind in it.kinds}
