"""The nodes that change a tensor's placement along one axis.

Each move first views the split dim as three, (groups, units, rest), so that a rank's share is one run of the second.
"""

from __future__ import annotations

from itertools import accumulate

from lowering.analysis.sharding.extents import predecessor, product, quotient
from lowering.analysis.sharding.placements import Placements, Rank, Shard, splits_on
from lowering.analysis.sharding.rules.table import SUMMABLE
from lowering.analysis.sharding.transfers import Move
from lowering.ir.expressions import Dim
from lowering.ir.graph import Arg, Value
from lowering.ir.types import DType, TensorType
from lowering.passes.partition.nodes import Cursor


class Resharder:
    """`held` are the tensor's placements before the move."""

    def __init__(self, cursor: Cursor, rank: Rank, axis: int, held: Placements) -> None:
        self._at, self._rank, self._axis, self._held = cursor, rank, axis, held
        self._ranks, self._index = rank.mesh.sizes[axis], rank.coordinates[axis]

    def apply(self, move: Move, x: Value, after: Placements) -> Value:
        old, new = self._held[self._axis], after[self._axis]
        match move, old, new:
            case Move.ALL_REDUCE, _, _:
                return self._call("all_reduce", x, self._at.type_like(x), reduce_op="sum")
            case Move.BROADCAST, _, _:
                return self._as_bytes("broadcast", self._at.contiguous(x), None, src=0)
            case Move.ONCE, _, _:
                return self._at.add("aten.zeros_like.default", {"self": x}, self._at.type_like(x)) if self._index else x
            case Move.SLICE, _, Shard() as shard:
                return self._slice(x, shard)
            case Move.ALL_GATHER, Shard() as shard, _:
                return self._gather(x, shard)
            case Move.REDUCE_SCATTER, _, Shard() as shard:
                pieces = self._at.contiguous(self._stack_pieces(x, shard))
                piece = self._at.resized(pieces, 0, [1])
                summed = self._call("reduce_scatter_tensor", pieces, piece, reduce_op="sum", group_size=self._ranks)
                return self._at.squeeze(summed, 0)
            case Move.ALL_TO_ALL, Shard() as shard, Shard() as target:
                return self._exchange(x, shard, target)
        raise AssertionError(f"{move} does not lead from {old} to {new}")

    def _exchange(self, x: Value, shard: Shard, target: Shard) -> Value:
        at, ones = self._at, (1,) * self._ranks
        pieces = self._stack_pieces(x, target) if target.units == self._ranks else self._stack_padded(x, target)
        pieces = at.contiguous(self._pad_units(pieces, shard, shard.dim + 1))
        got = self._as_bytes("all_to_all_single", pieces, None, output_split_sizes=ones, input_split_sizes=ones)
        joined = self._join_units(got, shard)
        most, own = target.share(self._ranks, 0), self._rank.share(self._axis, target)
        if own == most:
            return joined
        units = at.narrow(self._to_units(joined, target, target.dim, most), target.dim + 1, 0, own)
        return self._from_units(units, target)

    def _stack_padded(self, x: Value, shard: Shard) -> Value:
        """Like `_stack_pieces`, where units do not divide: each piece is as long as the first rank's."""
        at, dim, most = self._at, shard.dim + 1, shard.share(self._ranks, 0)
        x, pieces = self._to_units(x, shard, shard.dim, shard.units), []
        for index in range(self._ranks):
            start = (product((most, index)) if index else 0) if shard.is_padded else shard.start(self._ranks, index)
            piece = at.index_select(x, dim, self._list_units(x, shard, start, most))
            pieces.append(at.unsqueeze(self._from_units(piece, shard), 0))
        return at.cat(pieces, 0)

    def _list_units(self, like: Value, shard: Shard, start: Dim, count: Dim) -> Value:
        """The last unit stands in for those beyond it."""
        numbers, last = self._at.arange(like, start, count), self._at.size(predecessor(shard.units), like)
        return self._at.add("aten.clamp.default", {"self": numbers, "min": None, "max": last}, numbers.tensor)

    def _pad_units(self, x: Value, shard: Shard, dim: int) -> Value:
        """As units. All ranks must send as many as the first."""
        count = self._rank.share(self._axis, shard)
        x = self._to_units(x, shard, dim, count)
        return (
            x if count == shard.share(self._ranks, 0) else self._at.cat([x, self._at.narrow(x, dim + 1, 0, 1)], dim + 1)
        )

    def _call(self, op: str, x: Value, tensor_type: TensorType, **arguments: Arg) -> Value:
        given = {"input": x, **arguments, "group_name": self._rank.mesh.group_name(self._axis)}
        pending = self._at.add(f"_c10d_functional.{op}.default", given, tensor_type)
        return self._at.add("_c10d_functional.wait_tensor.default", {"tensor": pending}, tensor_type)

    def _as_bytes(self, op: str, x: Value, leading: int | None, **arguments: Arg) -> Value:
        """A collective that only moves elements. Back ends differ in the dtypes that they take, but all take bytes."""
        at, dtype = self._at, x.tensor.dtype
        if x.is_complex:  # a lazy conjugate has no bytes of its own
            x = at.add("aten.resolve_conj.default", {"self": x}, x.tensor)
        if dtype not in SUMMABLE:
            x = at.unsqueeze(x, x.tensor.rank)
            tensor_type = at.type_like(x, [*x.tensor.shape[:-1], dtype.itemsize], DType.uint8)
            x = at.add("aten.view.dtype", {"self": x, "dtype": DType.uint8}, tensor_type)
        x = self._call(op, x, at.type_like(x) if leading is None else at.resized(x, 0, [leading]), **arguments)
        if dtype not in SUMMABLE:
            tensor_type = at.type_like(x, [*x.tensor.shape[:-1], 1], dtype)
            x = at.squeeze(at.add("aten.view.dtype", {"self": x, "dtype": dtype}, tensor_type), x.tensor.rank - 1)
        return x

    def _to_units(self, x: Value, shard: Shard, dim: int, count: Dim) -> Value:
        """`count` is how many units of each group `x` has."""
        if shard.parts:
            assert isinstance(count, int) and isinstance(shard.units, int)
            rests = [part // shard.units for part in shard.parts]
            parts = [
                self._at.unflatten(self._at.narrow(x, dim, start * count, rest * count), dim, (1, count, rest))
                for start, rest in zip(accumulate(rests, initial=0), rests, strict=False)
            ]
            return self._at.cat(parts, dim + 2)
        outer = [(axis, split) for axis, split in splits_on(self._held, shard.dim) if split.encloses(shard)]
        groups = self._rank.narrowed(shard.groups, outer)
        rest = quotient(x.tensor.shape[dim], product((groups, count)))
        assert rest is not None, f"{x} has no {count} units of {shard}"
        return self._at.unflatten(x, dim, (groups, count, rest))

    def _from_units(self, x: Value, shard: Shard) -> Value:
        if not shard.parts:
            return self._at.flatten(x, shard.dim, 3)
        assert isinstance(shard.units, int)
        rests = [part // shard.units for part in shard.parts]
        spans = zip(accumulate(rests, initial=0), rests, strict=False)
        parts = [self._at.narrow(x, shard.dim + 2, start, rest) for start, rest in spans]
        return self._at.cat([self._at.flatten(part, shard.dim, 3) for part in parts], shard.dim)

    def _slice(self, x: Value, shard: Shard) -> Value:
        at, count = self._at, self._rank.share(self._axis, shard)
        x = self._to_units(x, shard, shard.dim, shard.units)
        if shard.is_padded:
            index = self._list_units(x, shard, product((count, self._index)) if self._index else 0, count)
            x = at.index_select(x, shard.dim + 1, index)
        else:
            x = at.narrow(x, shard.dim + 1, self._rank.start(self._axis, shard), count)
        return at.contiguous(self._from_units(x, shard))

    def _gather(self, x: Value, shard: Shard) -> Value:
        x = self._at.contiguous(self._at.unsqueeze(self._pad_units(x, shard, shard.dim), 0))
        return self._join_units(self._as_bytes("all_gather_into_tensor", x, self._ranks, group_size=self._ranks), shard)

    def _join_units(self, stacked: Value, shard: Shard) -> Value:
        """The whole, from all ranks' units stacked on a first dim."""
        at, dim = self._at, shard.dim + 1
        x = at.move(stacked, 0, dim)
        if isinstance(shard.units, int) and (longer := shard.units % self._ranks):
            rest = at.narrow(at.narrow(x, dim, longer, self._ranks - longer), dim + 1, 0, shard.units // self._ranks)
            x = at.cat([at.flatten(at.narrow(x, dim, 0, longer), dim, 2), at.flatten(rest, dim, 2)], dim)
        else:
            x = at.flatten(x, dim, 2)
        return self._from_units(at.narrow(x, dim, 0, shard.units) if shard.is_padded else x, shard)

    def _stack_pieces(self, x: Value, shard: Shard) -> Value:
        """What each rank is to have of an even split, stacked on a first dim."""
        x = self._at.move(self._to_units(x, shard, shard.dim, self._ranks), shard.dim + 1, 0)
        return self._at.flatten(x, shard.dim + 1, 2)
