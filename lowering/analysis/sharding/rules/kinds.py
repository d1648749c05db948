"""The kinds of rule. A port is a position among a step's tensor operands and then its tensor results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from lowering.analysis.sharding.extents import product, quotient, same
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placement, Shard
from lowering.ir.expressions import Dim

Shape = Sequence[Dim]
# A label for each dim. Dims with one label are split together, and a dim labelled None is never split.
Labels = Sequence[Hashable]
# A placement for each port, such that running the op on each rank's operands gives each rank's results.
# None is for an operand whose elements are not read.
Strategy = tuple[Placement | None, ...]


class Rule(ABC):
    unread: Collection[int] = ()  # operands that give only their dtype, device or sizes

    @abstractmethod
    def follow(self, port: int, shard: Shard) -> Strategy | None:
        """The strategy in which one port is split so, if there is one."""

    def obstacle(self, port: int, shard: Shard) -> int | None:
        """The count, as of heads, that a split would have to divide and does not."""
        return None


@dataclass
class Einsum(Rule):
    """Dims with one label may differ in length if the shorter indexes runs of the longer, as scales do blocks."""

    shapes: Sequence[Shape]
    labels: Sequence[Labels]
    operands: int
    summed: Collection[Hashable] = ()  # labels whose split leaves a partial sum
    added: Collection[int] = ()  # operands that enter such a sum once, as a bias does
    unread: Collection[int] = ()
    divides: Mapping[Hashable, Dim] = field(default_factory=dict)  # a count that a label's split must also fit
    plain: Collection[Hashable] = ()  # labels of which a rank must have one run

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        label, size = self.labels[port][shard.dim], self.shapes[port][shard.dim]
        if label is None or (label in self.plain and (shard.groups != 1 or shard.parts)):
            return None
        if label in self.divides and not shard.moved(size, 0, [self.divides[label]]):
            return None
        is_summed = label in self.summed
        if is_summed and shard.is_padded:
            return None
        strategy: list[Placement | None] = []
        for at, (shape, labels) in enumerate(zip(self.shapes, self.labels, strict=True)):
            if at in self.unread:
                strategy.append(None)
            elif label in labels and (at >= self.operands or shape[labels.index(label)] != 1):
                moved = shard.moved(size, labels.index(label), shape)
                if moved is None or labels.count(label) > 1:
                    return None
                strategy.append(moved)
            elif at < self.operands:
                strategy.append(PARTIAL if is_summed and at in self.added else REPLICATED)
            elif is_summed:
                strategy.append(PARTIAL)
            elif tuple(shape) == (0,):  # a statistic that inference leaves out
                strategy.append(REPLICATED)
            else:
                return None
        return tuple(strategy)


class Interleaved(Einsum):
    """Each entry of the operand is repeated in a run, as a key head is for its query heads."""

    def obstacle(self, port: int, shard: Shard) -> int | None:
        before, after = (shape[shard.dim] for shape in self.shapes)
        return before if isinstance(before, int) and before != after else None


@dataclass
class Gate(Rule):
    """The result is computed entry by entry from the two halves of the operand along a dim."""

    dim: int

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        if shard.dim != self.dim:
            return shard, shard
        groups = shard.groups if port else quotient(shard.groups, 2)
        if groups is None or shard.parts or shard.is_padded:
            return None
        return shard._replace(groups=product((groups, 2))), shard._replace(groups=groups)


@dataclass
class Reshape(Rule):
    """All ports hold the same elements in the same order."""

    shapes: Sequence[Shape]

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        strategy = tuple(self._carry(shard, self.shapes[port], shape) for shape in self.shapes)
        return None if None in strategy else strategy

    @staticmethod
    def _landings(shard: Shard, old: Shape, new: Shape) -> list[Shard]:
        """The dims of the new shape that begin at or before the split's units, as splits that may not fit."""
        before = product((*old[: shard.dim], shard.groups))
        groups = (quotient(before, product(new[:dim])) for dim in range(len(new)))
        return [Shard(dim, shard.units, count) for dim, count in enumerate(groups) if count is not None]

    def _carry(self, shard: Shard, old: Shape, new: Shape) -> Shard | None:
        for landing in self._landings(shard, old, new):
            if not shard.parts:
                if landing.fits(new):
                    return landing
            elif landing.groups == 1 and (moved := shard.moved(old[shard.dim], landing.dim, new)):
                return moved
        return None

    def obstacle(self, port: int, shard: Shard) -> int | None:
        for shape in self.shapes:
            if not self._carry(shard, self.shapes[port], shape):
                for landing in reversed(self._landings(shard, self.shapes[port], shape)):
                    if isinstance(count := quotient(shape[landing.dim], landing.groups), int) and count > 1:
                        return count
        return None


@dataclass
class Pieces(Rule):
    """Split, cat and slice: each port but one is a piece of that one along a dim."""

    shapes: Sequence[Shape]
    whole: int
    dim: int
    starts: Sequence[int] | None  # of each port, along the dim; None if they are not static
    cuts: Collection[int] = ()  # where other nodes cut the whole

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        if shard.dim != self.dim:
            size = self.shapes[port][shard.dim]
            return (shard,) * len(self.shapes) if all(same(shape[shard.dim], size) for shape in self.shapes) else None
        whole = shard if port == self.whole else self._widened(port, shard)
        if whole is None or self.starts is None or not (lengths := whole.lengths(self._length(self.whole))):
            return None
        edges = {edge: at for at, edge in enumerate(accumulate(lengths, initial=0))}
        strategy = []
        for at, start in enumerate(self.starts):
            first, last = edges.get(start), edges.get(start + self._length(at))
            if first is None or last is None or first == last:
                return None
            strategy.append(whole.with_lengths(lengths[first:last]))
        return tuple(strategy) if strategy[port] == shard else None

    def _length(self, port: int) -> int:
        size = self.shapes[port][self.dim]
        assert isinstance(size, int)
        return size

    def _widened(self, port: int, shard: Shard) -> Shard | None:
        """The split of the whole in which every piece is made of whole groups."""
        if self.starts is None or not (inner := shard.lengths(self._length(port))):
            return None
        ends = (start + self._length(at) for at, start in enumerate(self.starts))
        edges = sorted({*self.starts, *ends, *self.cuts, *accumulate(inner, initial=self.starts[port])})
        whole = shard.with_lengths([end - start for start, end in zip(edges, edges[1:], strict=False)])
        return whole if whole.fits(self.shapes[self.whole]) else None


@dataclass
class Made(Rule):
    """The one result can be made in any split from whole operands: an input, or a random draw."""

    operands: int = 0

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        return (*[REPLICATED] * self.operands, shard) if port == self.operands else None


@dataclass
class Unsplit(Rule):
    """Nothing is split."""

    unread: Collection[int] = ()

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        return None
