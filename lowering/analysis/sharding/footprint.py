"""The memory that a rank needs for activations at the sample's sizes, if it frees each after its last use."""

from __future__ import annotations

from itertools import accumulate
from math import prod

from lowering.analysis.memory import Memory
from lowering.analysis.sharding.completion import Completion
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.machine import share_of
from lowering.analysis.sharding.placements import PARTIAL, Placements
from lowering.analysis.sharding.transfers import Move, Traffic, is_summed_in_float32
from lowering.ir.graph import Value
from lowering.ir.program import Program

_COPY_IF_STRIDED = ("aten.reshape", "aten.contiguous", "aten.flatten")


def reads(step: Step, port: int) -> bool:
    return step.role is Role.WRITE_BACK or not (step.rule and port in step.rule.unread)


def find_state(program: Program) -> list[Value]:
    written = Memory.declared(program).written_inputs()
    return [value for value in program.weight_inputs if value in written]


def find_lifetimes(flow: Flow) -> dict[Value, tuple[int, int]]:
    """For each input or result that has memory of its own: its step, and the last that reads it or a view of it."""
    owners: dict[Value, Value] = {}
    spans: dict[Value, tuple[int, int]] = {}
    for step in flow.steps:
        for value in step.operands:
            if (owner := owners[value]) in spans:
                spans[owner] = spans[owner][0], step.index
        source = step.operands[step.aliased[0]] if step.aliased else None
        if source and step.node.packet in _COPY_IF_STRIDED and step.results[0].tensor.is_contiguous:
            source = source if source.tensor.is_contiguous else None
        for value in step.results:
            owners[value] = owners[source] if source else value
            if not source and step.role is not Role.WEIGHT:
                spans[value] = step.index, flow.steps[-1].index if step.role is Role.INPUT else step.index
    return spans


def count_copies(move: Move, ranks: int) -> float:
    """The memory that a move takes, in whole tensors. What is gathered is then put in order."""
    return {Move.ALL_GATHER: 2, Move.ALL_TO_ALL: 2 / ranks, Move.SLICE: 1 / ranks}.get(move, 1)


def predict_peak(completion: Completion, traffic: Traffic) -> int:
    flow, sizes = completion.flow, completion.mesh.sizes
    changes = [0.0] * (flow.steps[-1].index + 2 if flow.steps else 1)

    def add(value: Value, placements: Placements, first: int, last: int, count: float = 1) -> None:
        width = 2 if PARTIAL in placements and is_summed_in_float32(completion, value) else 1
        size = count * width * value.tensor.nbytes * prod(map(share_of, placements, sizes))
        changes[first] += size
        changes[last + 1] -= size

    lasts = {read.transfer: read.step.index for read in traffic.reads}
    for value, (first, last) in find_lifetimes(flow).items():
        add(value, completion.held(value), first, last)
    for transfer in traffic.transfers:
        at = transfer.user.index
        add(transfer.value, transfer.after, at, lasts.get(transfer, at))
        if transfer.move in (Move.ALL_GATHER, Move.ALL_TO_ALL):
            # Its operand is freed before the copy that puts the pieces in order is made.
            add(transfer.value, transfer.after, at, at)
            add(transfer.value, transfer.before, at, at, -1)
    return round(max(accumulate(changes)))
