"""Find the values that hold the fill of a mask: a number so far below the rest that its size does not matter."""

from __future__ import annotations

import math

from lowering.ir.graph import Node, Value
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.passes.precision import kinds
from lowering.passes.precision.literals import is_float, numbers_of
from lowering.passes.precision.running import Ranges

FILL = 9e3  # and beyond, since -10000 is a common one
_ABSORBING = families.SOFTMAXES | families.aten("sigmoid exp") | kinds.COMPARISONS
_PASSING = kinds.CHOOSING | kinds.SUMS | families.aten("mul div")


class Masks:
    """`fill` is what a fill becomes, so that all the sums of fills in the program stay finite."""

    def __init__(self, program: Program, ranges: Ranges, largest: float) -> None:
        self._ranges = ranges
        absorbed = _find_absorbed(program)
        given = (value for value in program.graph.inputs if value in absorbed)
        self._counts = {value.name: 1.0 for value in given if ranges.lows.get(value.name, 0) <= -FILL}
        for node in program.graph:
            if node.results and node.results[0] in absorbed and (count := self._count_fills(node)):
                self._counts |= {value.name: count for value in node.results if is_float(value)}
        self.fill = 2.0 ** math.floor(math.log2(0.75 * largest / max(self._counts.values(), default=1)))

    def __contains__(self, value: Value) -> bool:
        return value.name in self._counts

    def _count_fills(self, node: Node) -> float:
        """How many fills can add up in one element of the result."""
        if node.packet not in _PASSING | kinds.FILLING:
            return 0
        numbers = numbers_of(node).values()
        peaks = [self._ranges.peaks[value.name] for value in node.operands if is_float(value) and value not in self]
        counts = [self._counts[value.name] for value in node.operands if value in self]
        if node.packet == "aten.mul":
            is_fill = any(abs(number) >= FILL for number in numbers) and max(peaks, default=0) <= 1
            return 1 if is_fill else sum(counts) * max([1, *peaks, *map(abs, numbers)])
        if node.packet == "aten.div":
            return sum(counts) * max([1, *(1 / abs(number) for number in numbers if number)])
        is_bound = node.packet in families.CLAMPS | families.aten("clamp_min clamp_max")
        counts += (1 for number in numbers if abs(number) >= FILL and not is_bound)
        return sum(counts) if node.packet in kinds.SUMS else max(counts, default=0)


def _find_absorbed(program: Program) -> set[Value]:
    """The values all of whose ways end in a softmax, or in another op that treats all fills alike."""
    absorbed: set[Value] = set()

    def absorbs(user: Node, value: Value) -> bool:
        if user.packet in families.ATTENTION:
            return user.arg("attn_mask") is value
        if user.packet in _ABSORBING or user.packet in families.SIZE_QUERIES:
            return True
        return user.packet in _PASSING and all(result in absorbed or not result.uses for result in user.results)

    for value in reversed(program.graph.values()):
        if is_float(value) and value.uses and all(absorbs(user, value) for user in value.uses):
            absorbed.add(value)
    return absorbed
