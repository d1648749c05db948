"""Which values depend on what the caller passes. The others follow from weights, sizes and literals."""

from __future__ import annotations

from lowering.ir.graph import Value
from lowering.ir.ops import families
from lowering.ir.program import Program

_READING_NO_CONTENTS = families.aten("zeros_like ones_like full_like new_zeros new_ones new_full")


class Dependence:
    """It stays true while nodes are replaced, since a new value is looked at when it is first asked about."""

    def __init__(self, program: Program) -> None:
        self._computed: dict[Value, bool] = dict.fromkeys(program.user_inputs, True)

    def mark(self, value: Value, is_computed: bool) -> None:
        """For an input of another graph, such as a rule's template."""
        self._computed[value] = is_computed

    def is_computed(self, value: Value) -> bool:
        """A dynamic size counts as computed, and so does all that is passed into a subgraph."""
        pending = [value]
        while value not in self._computed:
            last = pending[-1]
            operands = last.producer.operands if last.producer else ()
            if last.producer and last.producer.packet in _READING_NO_CONTENTS:
                operands = [operand for operand in operands if not operand.is_tensor]
            if unknown := [operand for operand in operands if operand not in self._computed]:
                pending += unknown
            else:
                is_passed_in = last.producer is None and last.graph.owner is not None
                is_dynamic = last.is_tensor and not last.tensor.is_static
                self._computed[pending.pop()] = is_passed_in or is_dynamic or any(map(self._computed.get, operands))
        return self._computed[value]
