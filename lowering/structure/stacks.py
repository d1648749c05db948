"""Find the stacks of blocks: by their usual names, and by repetition under any other name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from lowering.ir.graph import Node
from lowering.ir.program import Program
from lowering.structure import kinds
from lowering.structure.scopes import Scope, Scopes

SPATIAL, TEMPORAL, REPEATED = "spatial", "temporal", "repeated"
BLOCK = "block"

_USUAL = ("blocks", "transformer_blocks", "single_transformer_blocks", "layers", "temporal_transformer_blocks")
_TEMPORAL_HOLDERS = ("motion_modules", "temp_attentions")
_NUMBERED = re.compile(r"(.*?)(\d+)")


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
        self.stacks = _find(self.scopes, kinds.classify(self.scopes, program))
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


def _lists(scope: Scope) -> dict[str, dict[int, Scope]]:
    """The children that run, and whose names differ only in a last number, by the start of their paths."""
    found: dict[str, dict[int, Scope]] = {}
    for name, child in scope.children.items():
        if (match := _NUMBERED.fullmatch(name)) and len(match[2]) < 10 and any(it.nodes for it in child.walk()):
            found.setdefault(child.path.removesuffix(match[2]), {})[int(match[2])] = child
    return {prefix: dict(sorted(members.items())) for prefix, members in found.items()}


def _find(scopes: Scopes, attending: Collection[Scope]) -> list[Stack]:
    def attends(scope: Scope) -> bool:
        return any(kinds.ATTENTION in it.kinds or it in attending for it in scope.walk())

    def is_transformer(scope: Scope) -> bool:
        return attends(scope) and kinds.ATTENTION not in scope.kinds and scope.holds(kinds.FEEDFORWARD)

    def is_composite(scope: Scope) -> bool:
        if scope.kinds & {*kinds.LAYERS, kinds.NORM}:
            return False
        return any(it.weights or (it is not scope and it.nodes) for it in scope.walk())

    lists = [(scope, *entry) for scope in scopes.root.walk() for entry in _lists(scope).items()]
    listed = Counter(it.class_name for _, prefix, members in lists for it in members.values() if prefix[-1:] in ".")
    found: dict[str, tuple[Scope, dict[int, Scope]]] = {}
    for holder, prefix, members in lists:
        if any(it.kinds & {kinds.ATTENTION, kinds.FEEDFORWARD, kinds.NORM} for it in holder.lineage()):
            continue  # experts and heads are parts of a block
        is_list = prefix[-1:] in "."
        classes = Counter(it.class_name for it in members.values())
        parts = {at: it for at, it in members.items() if is_composite(it)}
        if is_list and holder.name in _USUAL:
            blocks = parts or (members if len(classes) == 1 else {})
        elif is_list:
            # `Sequential` says too little for two of them in different lists to be a repetition.
            counts = listed | classes
            counts["Sequential"], counts[""] = classes["Sequential"], classes[""]
            repeats = any(counts[it.class_name] > 1 or is_transformer(it) for it in parts.values())
            blocks = parts if repeats else {}
        else:
            blocks = parts if len(parts) > 1 and len(classes) == 1 and not is_transformer(holder) else {}
            blocks = (
                {at: it for at, it in parts.items() if is_transformer(it)} if len(parts) > 1 and not blocks else blocks
            )
        if blocks:
            found[prefix] = holder, blocks

    # Inside a transformer block, only further transformer blocks make a stack.
    members_of = {block for _, blocks in found.values() for block in blocks.values()}
    kept = {
        prefix: (holder, blocks)
        for prefix, (holder, blocks) in found.items()
        if any(map(is_transformer, blocks.values()))
        or holder.name in _USUAL
        or not any(it in members_of and _is_whole_block(it) for it in holder.lineage())
    }
    nested = {it for holder, blocks in kept.values() if any(map(attends, blocks.values())) for it in holder.lineage()}
    stacks = []
    for prefix, (holder, blocks) in kept.items():
        is_plain = all(it.kinds & kinds.LAYERS for it in blocks.values())
        by_name = holder.name in _USUAL and not is_plain
        by_content = any(attends(it) and kinds.ATTENTION not in it.kinds for it in blocks.values())
        is_innermost = nested.isdisjoint(blocks.values())
        stacks.append(
            Stack(prefix, blocks, _axis(holder, blocks) if (by_name or by_content) and is_innermost else REPEATED)
        )
    return stacks


def _is_whole_block(scope: Scope) -> bool:
    """Whether attention and feed-forward modules are its children, or the members of its lists."""
    parts = [
        it for child in scope.children.values() for it in ([child] if child.class_name else child.children.values())
    ]
    return {kinds.ATTENTION, kinds.FEEDFORWARD} <= {kind for it in parts for kind in it.kinds}


def _axis(holder: Scope, blocks: dict[int, Scope]) -> str:
    is_temporal = (
        "temporal" in holder.name
        or all(it.class_name.startswith("Temporal") for it in blocks.values())
        or any(it.name in _TEMPORAL_HOLDERS for it in holder.lineage())
    )
    return TEMPORAL if is_temporal else SPATIAL
