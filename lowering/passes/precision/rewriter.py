"""Narrow each node in turn. It gets the exponent that follows from its operands', unless its range needs another."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lowering.errors import CannotLower
from lowering.ir import ops
from lowering.ir.graph import Node, Value, map_values, values_in
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes.precision import kinds
from lowering.passes.precision.forms import Forms
from lowering.passes.precision.literals import LARGEST, is_float, numbers_of
from lowering.passes.precision.masks import FILL, Masks
from lowering.passes.precision.running import Ranges
from lowering.rewrite.editor import Editor

_HEADROOM = 32  # how much larger a value may get on other inputs: at some tokens, T5's grow over 8 times
_LEAST_HEADROOM = 2  # where the op cannot be rescaled
_HOPELESS = 1e20  # scaled into range, a peak like this leaves nothing of the other elements
_TINIEST = 2.0**-24  # of float16: an epsilon must not vanish
_PLAIN_FACTORS = 10  # a factor within 2 ** ±this is left as it is


class Plan(NamedTuple):
    exponent: int  # of the results, and of each operand that `operands` leaves out
    operands: Mapping[str, int] = {}  # by the argument's name
    numbers: Mapping[str, Any] = {}  # new values of other arguments


class Rewriter:
    """`pinned` gives the reason for each node, by name, that must keep its dtype. `islands` gains the others."""

    def __init__(self, program: Program, narrow: DType, ranges: Ranges, pinned: Mapping[str, str]) -> None:
        self._program, self._narrow, self._ranges, self._pinned = program, narrow, ranges, pinned
        self._largest, self._editor = LARGEST[narrow], Editor(program)
        self.masks = Masks(program, ranges, self._largest)
        self.forms = Forms(self._editor, narrow, self.masks)
        self.islands: dict[Node, str] = {}
        self.clamped = 0
        self._followers: set[Node] = set()  # moves that stay wide, since that spares casts

    def run(self) -> Rewriter:
        graph = self._program.graph
        with self._editor:
            for node in graph.nodes():
                if any(map(is_float, (*node.operands, *node.results))) and not node.op.startswith("aten.sym_"):
                    self._visit(node)
            self._give_wide_operands(graph.sink)
            self.forms.restore_names()
        return self

    def _visit(self, node: Node) -> None:
        if node.packet in kinds.MOVES and node.name not in self._pinned and self._follows_island(node):
            self._followers.add(node)
            return self._give_wide_operands(node)
        try:
            plan = self._plan(node)
        except CannotLower as error:
            self.islands[node] = error.message
            return self._give_wide_operands(node)
        for argument in node.arguments:
            if any(map(is_float, values_in(argument.value))):
                exponent = plan.operands.get(argument.name, plan.exponent)
                node.set_arg(argument.name, map_values(argument.value, lambda x, e=exponent: self._get(x, e, node)))  # type: ignore[misc]
        for name, number in plan.numbers.items():
            node.set_arg(name, number)
        if results := list(filter(is_float, node.results)):
            schema, has_float = ops.schema(node.op), any(map(is_float, node.operands))
            if schema and "dtype" in schema.parameters and (node.arg("dtype", None) or not has_float):
                node.set_arg("dtype", self._narrow)
        for value in results:
            self.forms.relabel(value, plan.exponent)

    def _get(self, value: Value, exponent: int | None, before: Node) -> Value:
        return self.forms.get(value, exponent, before) if is_float(value) else value

    def _give_wide_operands(self, node: Node) -> None:
        node.substitute(
            {
                value: self._get(value, None, node)
                for value in node.operands
                if self.forms.exponents.get(value) is not None
            }
        )

    def _follows_island(self, node: Node) -> bool:
        producers = [value.producer for value in node.operands if is_float(value)]
        return bool(producers) and all(
            producer in self.islands or producer in self._followers for producer in producers
        )

    def _need(self, value: Value, headroom: float = _HEADROOM) -> int:
        """The least exponent at which it fits."""
        if value in self.masks:
            return 0
        peak = self._ranges.peaks[value.name] * (1 if self.forms.is_stored(value) else headroom)
        return math.ceil(math.log2(peak / self._largest)) if peak else -128

    def _plan(self, node: Node) -> Plan:
        if reason := self._pinned.get(node.name) or kinds.find_obstacle(node):
            raise CannotLower(reason)
        floats = list(filter(is_float, (*node.operands, *node.results)))
        if any(
            self._ranges.peaks[value.name] > max(_HOPELESS, self._largest) and value not in self.masks
            for value in floats
        ):
            raise CannotLower("it has a fill that no softmax absorbs")
        if any(value in self.masks for value in floats):
            return self._plan_unscaled(node, floats)._replace(numbers=self._clamp_fills(node))
        has_size = any(
            not value.is_tensor
            for name in ("self", "other", "value", "fill_value", "s", "min", "max")
            for value in values_in(node.arg(name, None))
        )
        if node.packet in kinds.LINEAR and not has_size:
            return self._plan_linear(node, floats)
        if node.packet in kinds.NORMS:
            return self._plan_norm(node)
        if (powers := kinds.powers_of(node)) and len(node.results) == 1 and is_float(node.result):
            return self._plan_product(node, powers)
        return self._plan_unscaled(node, floats)

    def _plan_unscaled(self, node: Node, floats: list[Value]) -> Plan:
        for value in floats:
            if self._need(value, _LEAST_HEADROOM) > 0:
                raise CannotLower(f"its values reach {self._ranges.peaks[value.name]:.1g}, and it cannot be rescaled")
        return Plan(0)

    def _clamp_fills(self, node: Node) -> dict[str, float]:
        is_bound = node.packet in ("aten.clamp", "aten.clamp_min", "aten.clamp_max")
        limit = self._largest if is_bound else self.masks.fill
        fills = {name: number for name, number in numbers_of(node).items() if abs(number) > max(limit, FILL)}
        self.clamped += len(fills)
        return {name: math.copysign(limit, number) for name, number in fills.items()}

    def _plan_linear(self, node: Node, floats: list[Value]) -> Plan:
        held = {exponent for value in node.operands if (exponent := self.forms.exponents.get(value)) is not None}
        need = max(map(self._need, floats))
        exponent = held.pop() if len(held) == 1 and min(held) >= need else max(need, 0)
        numbers = {name: self._scale(number, exponent) for name, number in numbers_of(node).items() if number}
        if exponent and node.packet == "aten.hardtanh":  # its bounds have defaults
            numbers = {name: self._scale(node.arg(name), exponent) for name in ("min_val", "max_val")}
        return Plan(exponent, numbers={name: new for name, new in numbers.items() if new != node.arg(name)})

    def _scale(self, number: float, exponent: int) -> float:
        """A finite number beyond the range can only be a bound, or what is compared with."""
        size = abs(number) * 2.0**-exponent
        least = _TINIEST if self._narrow is DType.float16 else 0
        return (
            number
            if math.isnan(size) or math.isinf(size)
            else math.copysign(min(max(size, least), self._largest), number)
        )

    def _plan_norm(self, node: Node) -> Plan:
        """A kernel may square its operand in the narrow dtype."""
        x, eps = node.operands[0], node.arg("eps")
        exponent = math.ceil(math.log2(self._ranges.peaks[x.name] * _LEAST_HEADROOM / math.sqrt(self._largest) or 1))
        exponent = max(exponent, self.forms.exponents.get(x) or 0, 0)
        self._plan_unscaled(node, [*node.operands[1:], node.result])
        return Plan(0, {"input": exponent}, {"eps": (2.0**-23 if eps is None else eps) * 4.0**-exponent})

    def _plan_product(self, node: Node, powers: Mapping[str, float]) -> Plan:
        factors = {name: found for name in powers if (found := list(filter(is_float, values_in(node.arg(name)))))}
        numbers, offset = {}, 0
        for name, number in numbers_of(node).items():
            if (
                name in powers
                and math.isfinite(number)
                and number
                and abs(bits := math.frexp(number)[1]) > _PLAIN_FACTORS
            ):
                numbers[name], offset = math.ldexp(number, -bits), offset + int(bits * powers[name])
        biases = [
            value
            for value in node.operands
            if is_float(value) and not any(value in found for found in factors.values())
        ]
        headroom = _HEADROOM ** min(max(1, *powers.values()), 2)  # a square grows twice over
        need = max(self._need(value, headroom) for value in (node.result, *biases))
        least = {name: max(map(self._need, found)) for name, found in factors.items()}
        held = {name: self.forms.exponents.get(found[0]) for name, found in factors.items()}
        current = {name: max(least[name], 0) if now is None else max(least[name], now) for name, now in held.items()}

        def total(exponents: Mapping[str, int]) -> float:
            return offset + sum(powers[name] * len(factors[name]) * exponents[name] for name in factors)

        if total(current) > max(need, 0) + _PLAIN_FACTORS:  # the result would be needlessly near to underflow
            current = {name: max(least[name], 0) for name in factors}
        # A weight is the first to be scaled, which costs nothing when the program runs.
        for name in sorted(factors, key=lambda name: not self.forms.is_stored(factors[name][0])):
            for exponent in sorted(range(least[name], 129), key=lambda exponent: abs(exponent - current[name])):
                if (result := total(current | {name: exponent})) >= need and result == int(result):
                    return Plan(int(result), current | {name: exponent}, numbers)
        raise CannotLower(f"its values reach {self._ranges.peaks[node.result.name]:.1g}, and it cannot be rescaled")
