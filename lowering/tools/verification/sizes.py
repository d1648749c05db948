"""Which other input sizes to try: a near one, and then those that change the sizes that a program derives.

Three more samples give an STFT no further frame, so a count of frames that was hard-coded would pass.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from lowering.errors import BadInput
from lowering.ir import expressions
from lowering.ir.expressions import Apply, Expr, Number, Sym
from lowering.ir.program import Program
from lowering.ir.types import sizes_in
from lowering.tools.verification.shapes import Inputs, Sizes, accepts, count_elements, sizes_of

_REACH = 130  # how far from a size to look for another that the guards accept
_LONGEST_STEP = 1 << 24
# A run may compute this many times the elements of the first, or else this many elements.
_GROWTH, _ELEMENTS = 8, 1 << 26


def other_sizes(program: Program, inputs: Inputs, symbol: str, free: Collection[str]) -> Iterator[Sizes]:
    """Sizes that the ranges and guards accept, with another value for `symbol`.

    Where a guard ties it to others of the `free` symbols, those change with it.
    """
    sizes = sizes_of(inputs)
    now = sizes[symbol]
    low, high = program.ranges.get(symbol, (None, None))
    # An odd step comes first, so that a size of the other parity is tried. A model may divide a size by 2, 4, 8...
    near = [now + 3, now + 1, now * 2, now - 1, now + 2, now + 8, now // 2, now * 3, now * 4]
    near += (now + step * sign for step in range(2, _REACH) for sign in (1, -1))
    near += [low or 2, high] if high is not None and high <= 16 * now else [low or 2]
    changes = [{symbol: size} for size in dict.fromkeys(near) if size >= 2 and size != now]
    # Equal sizes, such as the batches of ids and of their mask, may be tied though no guard says so.
    if len(equal := [name for name in free if sizes[name] == now]) > 1:
        changes[2:2] = [dict.fromkeys(equal, size) for size in near[:4]]
    for group in [*([symbol, other] for other in free if other != symbol), list(free)]:
        changes += ({name: sizes[name] + step for name in group} for step in (3, 1, 2, 4, 8, -1))
        changes += ({name: sizes[name] * factor for name in group} for factor in (2, 3))
    for change in changes:
        if change[symbol] != now and accepts(program, inputs, change):
            yield change


class DerivedSizes:
    """The sizes that a program computes from those of its inputs, and which have had only one value so far."""

    def __init__(self, program: Program, inputs: Inputs) -> None:
        self._program, self._inputs, self._sizes = program, inputs, sizes_of(inputs)
        values = [value for graph in program.graph.graphs() for value in graph.values()]
        self._shapes = [value.tensor.shape for value in values if value.is_tensor]
        self._dims = {size.tree for shape in self._shapes for size in shape if isinstance(size, Sym)}
        trees = dict.fromkeys(size.tree for value in values for size in sizes_in(value.type) if isinstance(size, Sym))
        parts = dict.fromkeys(part for tree in trees for part in _walk_parts(tree))
        first = {part: _value_at(part, self._sizes) for part in parts if isinstance(part, Apply)}
        self._unmoved: dict[Expr, Number] = {part: size for part, size in first.items() if type(size) is int}
        constants = {abs(part) for part in parts if type(part) is int}
        constants |= {int(digits) for guard in program.guards for digits in re.findall(r"\b[0-9]{1,8}\b", guard)}
        # Multiples of a divisor keep a guard on the remainder true. Odd steps change the remainder.
        powers = [1 << bits for bits in range(_LONGEST_STEP.bit_length())]
        steps = {unit * power for unit in {1, *constants} for power in powers} | {power + 1 for power in powers}
        self._steps = sorted(step for step in steps if 0 < step <= _LONGEST_STEP)

    def mark_tried(self, change: Sizes) -> None:
        for part in self._moved_by(change):
            del self._unmoved[part]

    def changes(self, group: Collection[str]) -> Iterator[Sizes]:
        """Sizes for these symbols that move some derived size for the first time, the best first."""
        most = max(_GROWTH * self._count_elements({}), _ELEMENTS)
        return (change for change in self._find_accepted(group) if self._count_elements(change) <= most)

    def missed(self, group: Collection[str]) -> str:
        """A derived size that these symbols could still move; empty if there is none."""
        change = next(self._find_accepted(group), None)
        return expressions.show(self._moved_by(change)[0]) if change else ""

    def _find_accepted(self, group: Collection[str]) -> Iterator[Sizes]:
        """Larger sizes come before smaller ones, at which a slice up to a hard-coded end is still right."""
        if all(expressions.symbols_of(part).isdisjoint(group) for part in self._unmoved):
            return
        sizes, leader = self._sizes, next(iter(group))
        now = sizes[leader]
        low, high = self._program.ranges.get(leader, (None, None))
        low, high = max(low or 2, 2), high or now + _LONGEST_STEP
        larger = [now + step for step in self._steps if now + step < high]
        smaller = [now - step for step in self._steps if now - step > low]
        changes = []
        for size in (*larger, high, *smaller, low):
            changes.append({symbol: sizes[symbol] + size - now for symbol in group})
            if (scaled := {symbol: sizes[symbol] * size // max(now, 1) for symbol in group}) != changes[-1]:
                changes.append(scaled)
        moved = [(len(self._moved_by(change)), change) for change in changes]
        for count, change in sorted(moved, key=lambda pair: -pair[0]):
            if count and accepts(self._program, self._inputs, change) and not self._collapses_a_dim(change):
                yield change

    def _moved_by(self, change: Sizes) -> list[Expr]:
        sizes = self._sizes | change
        return [part for part, first in self._unmoved.items() if _value_at(part, sizes) not in (first, None)]

    def _collapses_a_dim(self, change: Sizes) -> bool:
        """Export takes a size that it saw at 2 or more to be neither 0 nor 1, and need not say so in a guard."""
        sizes = self._sizes | change
        return any((_value_at(dim, sizes) or 0) < 2 <= (_value_at(dim, self._sizes) or 0) for dim in self._dims)

    def _count_elements(self, change: Sizes) -> int:
        sizes = self._sizes | change
        return sum(count_elements(shape, sizes) for shape in self._shapes)


def _walk_parts(tree: Expr) -> Iterator[Expr]:
    yield tree
    for arg in tree.args if isinstance(tree, Apply) else ():
        yield from _walk_parts(arg)


def _value_at(tree: Expr, sizes: Sizes) -> Number | None:
    """None if it depends on data, or has no value at these sizes."""
    try:
        return expressions.evaluate(tree, sizes)
    except (KeyError, BadInput):
        return None
