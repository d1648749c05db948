"""Ranks, arranged along named axes. Rank numbers run row-major, as in PyTorch's `DeviceMesh`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from lowering.errors import BadInput

MAX_RANKS = 1 << 16
DEFAULT_GROUP = "0"  # what `torch.distributed` calls its default process group
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_AXIS = re.compile(r"\s*([A-Za-z]\w*?)\s*[=:]?\s*([0-9]{1,9})\s*", re.ASCII)
_HINT = "name each axis with its size, as in mesh=tp2 or mesh=dp2+tp2"


@dataclass(frozen=True)
class Mesh:
    names: tuple[str, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, axes: Iterable[tuple[Any, Any]]) -> Mesh:
        found: dict[str, int] = {}
        for name, size in axes:
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise BadInput(f"{name!r} cannot name a mesh axis", hint=_HINT)
            if type(size) is not int or size < 1:
                raise BadInput(f"the mesh axis {name} needs a whole size of 1 or more, not {size!r}")
            if name.lower() in found:
                raise BadInput(f"the mesh has two axes named {name}")
            found[name.lower()] = size
        if not found:
            raise BadInput("the mesh has no axis", hint=_HINT)
        if prod(found.values()) > MAX_RANKS:
            raise BadInput(f"the mesh has more than {MAX_RANKS:,} ranks")
        return cls(tuple(found), tuple(found.values()))

    @classmethod
    def parse(cls, axes: Iterable[str]) -> Mesh:
        """Read ("dp2", "tp2")."""
        pairs = []
        for text in axes:
            if not (match := _AXIS.fullmatch(text)) or re.search(r"[0-9][A-Za-z]", match[1]):
                raise BadInput(f"{text!r} is not a mesh axis", hint=_HINT)
            pairs.append((match[1], int(match[2])))
        return cls.of(pairs)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(self.names, self.sizes, strict=True))

    @property
    def ranks(self) -> int:
        return prod(self.sizes)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        return tuple(rank // prod(self.sizes[axis + 1 :]) % size for axis, size in enumerate(self.sizes))

    def peers(self, rank: int, axis: int) -> list[int]:
        """The ranks that differ from this one only along an axis, itself included."""
        stride = prod(self.sizes[axis + 1 :])
        first = rank - self.coordinates(rank)[axis] * stride
        return [first + index * stride for index in range(self.sizes[axis])]

    def group_name(self, axis: int) -> str:
        """What collectives call an axis. One that spans all ranks is the default group."""
        return DEFAULT_GROUP if self.sizes[axis] == self.ranks else self.names[axis]

    def to_json(self) -> list[dict[str, Any]]:
        return [{"name": name, "size": size} for name, size in self.axes.items()]

    @classmethod
    def from_json(cls, raw: Any) -> Mesh:
        if not isinstance(raw, list) or not all(isinstance(axis, dict) for axis in raw):
            raise BadInput("the recorded mesh is damaged")
        return cls.of((axis.get("name"), axis.get("size")) for axis in raw)

    def __str__(self) -> str:
        return "+".join(f"{name}{size}" for name, size in self.axes.items())
