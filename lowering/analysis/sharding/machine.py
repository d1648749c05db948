"""The machine that plans are timed on: accelerators on one fast link, with collectives that go round a ring."""

from __future__ import annotations

from math import prod

from lowering.analysis.sharding.flow import Role, Step
from lowering.analysis.sharding.placements import Placement, Shard
from lowering.analysis.sharding.transfers import Move
from lowering.ir.ops import families

LATENCY = 10e-6  # seconds, of a collective
BANDWIDTH = 100e9  # bytes a second that a rank sends
SPEED = 100e12  # operations a second in matrix products


def share_of(placement: Placement | None, ranks: int) -> float:
    """Of a tensor, on the busiest rank."""
    if not isinstance(placement, Shard):
        return 1
    return -(-placement.units // ranks) / placement.units if isinstance(placement.units, int) else 1 / ranks


def time_of(move: Move, size: float, ranks: int) -> float:
    """`size` is the bytes of the whole tensor."""
    rounds = {Move.ALL_REDUCE: 2, Move.ALL_TO_ALL: 1 / ranks}.get(move, 1)
    return LATENCY + rounds * size * (ranks - 1) / ranks / BANDWIDTH


def time_of_products(step: Step) -> float:
    """On one rank that does it all. Other ops count as free."""
    if step.role is not Role.CALL or not step.results:
        return 0
    packet, operands = step.node.packet, [value.tensor for value in step.operands]
    if packet in families.ATTENTION:
        terms = 2 * operands[1].sizes[-2]
    elif packet in families.ALL_CONVOLUTIONS:
        terms = prod(operands[1].sizes[1:])
    elif packet in families.MATRIX_PRODUCTS or "grouped_mm" in packet:
        terms = prod(operands[packet in ("aten.addmm", "aten.baddbmm")].sizes[-1:])
    else:
        return 0
    return 2 * terms * step.results[0].tensor.numel / SPEED
