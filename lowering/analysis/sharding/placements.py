"""Where a tensor's elements are along one mesh axis, and what that leaves on a rank."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from lowering.analysis.sharding.extents import follows_from_inputs, product, quotient, rounded_up, same
from lowering.analysis.sharding.mesh import Mesh
from lowering.ir.expressions import Dim, Sym


class Whole(Enum):
    """Every rank has a tensor of the full shape."""

    REPLICATED = "replicated"
    PARTIAL = "partial"  # the value is the sum over the ranks

    __hash__ = object.__hash__


REPLICATED, PARTIAL = Whole.REPLICATED, Whole.PARTIAL


class Shard(NamedTuple):
    """A dim is a row of groups, each made of `units` equal units, and a rank has its run of units from each group.

    An even split has one unit for each rank. Where units do not divide, the first ranks have one more. Where
    their number is dynamic, every rank has `ceil(units / ranks)`, and copies of the last unit fill the end.
    """

    dim: int
    units: Dim
    groups: Dim = 1  # 3 for a fused qkv
    parts: tuple[int, ...] = ()  # the lengths of the groups if they are unequal; `groups` is then 1

    @property
    def is_padded(self) -> bool:
        return isinstance(self.units, Sym)

    def fits(self, shape: Sequence[Dim]) -> bool:
        if not 0 <= self.dim < len(shape) or not follows_from_inputs(size := shape[self.dim]):
            return False
        if self.parts:
            is_divisible = not self.is_padded and all(quotient(part, self.units) for part in self.parts)
            return is_divisible and sum(self.parts) == size
        return quotient(size, product((self.groups, self.units))) is not None

    def lengths(self, size: Dim) -> tuple[int, ...] | None:
        """The length of each group, if all is static."""
        if not (isinstance(size, int) and isinstance(self.groups, int)) or self.is_padded:
            return None
        return self.parts or (size // self.groups,) * self.groups

    def with_lengths(self, lengths: Sequence[int]) -> Shard:
        if len(set(lengths)) == 1:
            return Shard(self.dim, self.units, len(lengths))
        return Shard(self.dim, self.units, 1, tuple(lengths))

    def moved(self, size: Dim, dim: int, shape: Sequence[Dim]) -> Shard | None:
        """The same split of another tensor's dim, whose units may be longer or shorter."""
        parts, other = self.parts, shape[dim]
        if parts and other != size:
            if not (isinstance(size, int) and isinstance(other, int)) or any(part * other % size for part in parts):
                return None
            parts = tuple(part * other // size for part in parts)
        shard = Shard(dim, self.units, self.groups, parts)
        return shard if shard.fits(shape) else None

    def encloses(self, other: Shard) -> bool:
        """Whether each of this split's units holds whole groups of another split of the same dim."""
        return not (self.parts or other.parts) and bool(quotient(other.groups, product((self.groups, self.units))))

    def share(self, ranks: int, index: int) -> Dim:
        """How many units of each group a rank has."""
        if isinstance(self.units, Sym):
            return rounded_up(self.units, ranks)
        return self.units // ranks + (index < self.units % ranks)

    def start(self, ranks: int, index: int) -> int:
        """A rank's first unit, of a static number."""
        assert isinstance(self.units, int)
        return self.units // ranks * index + min(index, self.units % ranks)


Placement = Whole | Shard
Placements = tuple[Placement, ...]  # one for each mesh axis


def split_of(shape: Sequence[Dim], dim: int, ranks: int, groups: Dim = 1) -> Shard | None:
    """The plainest split of a dim, or None if it has fewer entries than there are ranks."""
    units = quotient(shape[dim], groups)
    if units is None or (isinstance(units, int) and units < ranks):
        return None
    shard = Shard(dim, ranks if quotient(units, ranks) else units, groups)
    return shard if shard.fits(shape) else None


def can_combine(a: Placement | None, b: Placement | None) -> bool:
    """Whether one tensor can have these placements on two axes."""
    return not (isinstance(a, Shard) and isinstance(b, Shard)) or a.dim != b.dim or a.encloses(b) or b.encloses(a)


class Rank(NamedTuple):
    mesh: Mesh
    coordinates: tuple[int, ...]

    @classmethod
    def of(cls, mesh: Mesh, number: int) -> Rank:
        return cls(mesh, mesh.coordinates(number))

    def share(self, axis: int, shard: Shard) -> Dim:
        return shard.share(self.mesh.sizes[axis], self.coordinates[axis])

    def start(self, axis: int, shard: Shard) -> int:
        return shard.start(self.mesh.sizes[axis], self.coordinates[axis])

    def narrowed(self, size: Dim, splits: Sequence[tuple[int, Shard]]) -> Dim:
        """What is left of a length that is made of whole groups of each split."""
        if not splits:
            return size
        unit = quotient(size, product(shard.units for _, shard in splits))
        assert unit is not None, f"{size} cannot be split as {splits}"
        return product((unit, *(self.share(axis, shard) for axis, shard in splits)))

    def shape(self, shape: Sequence[Dim], placements: Placements) -> tuple[Dim, ...]:
        return tuple(self.narrowed(size, splits_on(placements, dim)) for dim, size in enumerate(shape))

    def runs(self, size: int, dim: int, placements: Placements) -> list[range]:
        """Which entries of a static dim this rank has, in order."""
        kept = [range(size)]
        for axis, shard in splits_on(placements, dim):
            first, count, lengths = self.start(axis, shard), self.share(axis, shard), shard.lengths(size) or ()
            assert isinstance(count, int) and isinstance(shard.units, int)
            units = zip(accumulate(lengths, initial=0), (length // shard.units for length in lengths), strict=False)
            own = [range(offset + first * unit, offset + (first + count) * unit) for offset, unit in units]
            kept = [run for a in kept for b in own if (run := range(max(a.start, b.start), min(a.stop, b.stop)))]
        return kept


def splits_on(placements: Placements, dim: int) -> list[tuple[int, Shard]]:
    """The axes that split a dim, each with its split."""
    return [(axis, split) for axis, split in enumerate(placements) if isinstance(split, Shard) and split.dim == dim]


def is_split(placements: Sequence[Placement | None]) -> bool:
    return any(isinstance(placement, Shard) for placement in placements)


def describe(placement: Placement, ranks: int) -> str:
    if not isinstance(placement, Shard):
        return placement.value
    notes = [f"{placement.groups} groups"] if placement.groups != 1 else []
    notes += ["groups of " + "+".join(map(str, placement.parts))] if placement.parts else []
    notes += [] if same(placement.units, ranks) else [f"{placement.units} over {ranks}"]
    return f"dim {placement.dim}" + (f" ({', '.join(notes)})" if notes else "")


def describe_all(placements: Placements, mesh: Mesh) -> str:
    axes = zip(mesh.names, mesh.sizes, placements, strict=True)
    named = [f"{name}: {describe(held, size)}" for name, size, held in axes if held is not REPLICATED]
    return ", ".join(named) or REPLICATED.value
