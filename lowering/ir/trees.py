"""How a call's nested arguments map to the graph's flat inputs: PyTorch's pytree specs, as data."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lowering.archive import limits
from lowering.errors import CannotLower

Path = tuple[Any, ...]

SEQUENCES = ("builtins.tuple", "builtins.list")
MAPPINGS = ("builtins.dict", "collections.OrderedDict")
_PROTOCOL = 1


@dataclass(frozen=True)
class Tree:
    type: str | None = None  # None for a leaf
    context: Any = None
    children: tuple[Tree, ...] = ()

    @classmethod
    def of_sequence(cls, children: Sequence[Tree]) -> Tree:
        return cls(SEQUENCES[0], "null", tuple(children))

    @classmethod
    def of_call(cls, count: int) -> Tree:
        """The inputs of a call with `count` positional tensors."""
        return cls.of_sequence([cls.of_sequence([cls()] * count), cls(MAPPINGS[0], "[]")])

    @classmethod
    def loads(cls, text: str) -> Tree:
        protocol, raw = json.loads(text)
        if protocol != _PROTOCOL:
            raise ValueError(f"a call spec has the unknown protocol {protocol}")
        return cls._decode(raw, 0)

    @classmethod
    def _decode(cls, raw: Any, depth: int) -> Tree:
        if depth > limits.NESTING or not isinstance(raw["type"], str | None):
            raise ValueError(f"a call spec has no type, or is nested more than {limits.NESTING} deep")
        if raw["type"] is None and raw["children_spec"]:
            raise ValueError("a leaf of a call spec has children")
        return cls(raw["type"], raw["context"], tuple(cls._decode(child, depth + 1) for child in raw["children_spec"]))

    def dumps(self) -> str:
        return json.dumps([_PROTOCOL, self._encode()])

    def _encode(self) -> dict[str, Any]:
        children = [child._encode() for child in self.children]
        return {"type": self.type, "context": self.context, "children_spec": children}

    @cached_property
    def size(self) -> int:
        """The number of leaves."""
        return 1 if self.type is None else sum(child.size for child in self.children)

    @cached_property
    def keys(self) -> tuple[Any, ...]:
        """Each child's key or field name where the context gives one, and otherwise its position."""
        try:
            # A defaultdict has its keys beside its factory.
            context = self.context.get("dict_context") if isinstance(self.context, dict) else json.loads(self.context)
        except (TypeError, ValueError, RecursionError):
            context = None
        if isinstance(context, list) and self.type in MAPPINGS:
            context = [tuple(key) if isinstance(key, list) else key for key in context]  # JSON has no tuples
        elif isinstance(context, list) and len(context) == 2 and isinstance(context[0], list):
            context = context[0]  # a dataclass lists its fields that have a value, then those that are None
        if isinstance(context, list) and len(context) == len(self.children) and all(map(is_literal_key, context)):
            return tuple(context)
        return tuple(range(len(self.children)))

    @property
    def is_call(self) -> bool:
        """Whether it is a pair of positional and keyword arguments."""
        return len(self.children) == 2 and self.children[0].type in SEQUENCES and self.children[1].type in MAPPINGS

    def paths(self) -> Iterator[Path]:
        """The keys that lead to each leaf."""
        if self.type is None:
            yield ()
        for key, child in zip(self.keys, self.children, strict=True):
            yield from ((key, *path) for path in child.paths())

    def walk(self) -> Iterator[Tree]:
        yield self
        for child in self.children:
            yield from child.walk()

    def spans(self, start: int = 0) -> Iterator[tuple[Any, Tree, range]]:
        """Each child with its key and the positions of its leaves."""
        for key, child in zip(self.keys, self.children, strict=True):
            yield key, child, range(start, start + child.size)
            start += child.size

    def without(self, leaves: Collection[int], start: int = 0) -> Tree:
        """Drop leaves, by position, and the containers below this one that lose all of theirs."""
        kept = {
            key: child.without(leaves, span.start)
            for key, child, span in self.spans(start)
            if not is_emptied(span, leaves)
        }
        if len(kept) == len(self.children):
            return replace(self, children=tuple(kept.values()))
        if self.type not in (*SEQUENCES, *MAPPINGS):
            raise CannotLower(f"cannot remove one field of an input of the type {self.type}")
        context = json.dumps(list(kept)) if self.type in MAPPINGS else self.context
        return Tree(self.type, context, tuple(kept.values()))


def is_literal_key(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return all(isinstance(part, str | int | float | None) for part in parts)


def is_emptied(span: range, leaves: Collection[int]) -> bool:
    return bool(span) and all(position in leaves for position in span)
