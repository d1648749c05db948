"""Recurrent layers of a static length, unrolled. A layer projects the inputs of all its steps in one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

aten = torch.ops.aten
State = Sequence[Tensor]  # the hidden state, and for an LSTM the cell's
Cell = Callable[[Tensor, Tensor, State], State]  # from the projected input, the projected hidden state and the state


def _lstm(given: Tensor, hidden: Tensor, state: State) -> State:
    enter, keep, candidate, show = _split(given + hidden, 4)
    cell = keep.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(given: Tensor, hidden: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    reset, keep = _split((given[..., : 2 * size] + hidden[..., : 2 * size]).sigmoid(), 2)
    candidate = (given[..., 2 * size :] + reset * hidden[..., 2 * size :]).tanh()
    return [candidate + keep * (state[0] - candidate)]


def _tanh(given: Tensor, hidden: Tensor, state: State) -> State:
    return [(given + hidden).tanh()]


def _relu(given: Tensor, hidden: Tensor, state: State) -> State:
    return [(given + hidden).relu()]


def _split(gates: Tensor, count: int) -> list[Tensor]:
    size = gates.shape[-1] // count
    return [gates[..., at * size : (at + 1) * size] for at in range(count)]


def _run_direction(cell: Cell, x: Tensor, state: State, weights: State, is_backward: bool) -> tuple[Tensor, State]:
    """The weights are those of the input and of the state, then perhaps their biases, then perhaps a projection."""
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    given, outputs = linear(x, weights[0], input_bias), []
    for step in reversed(range(len(x))) if is_backward else range(len(x)):
        state = cell(given[step : step + 1], linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:
            state = linear(state[0], weights[-1]), state[1]
        outputs.append(state[0])
    return torch.cat(outputs[::-1] if is_backward else outputs), state


def _declare(name: str, cell: Cell) -> None:
    @rule(f"aten.{name}_cell.default")
    def one_step(x: Tensor, start: Any, w_input: Tensor, w_hidden: Tensor, b_input: Any, b_hidden: Any) -> State:
        state = [start] if isinstance(start, Tensor) else start
        return cell(linear(x, w_input, b_input), linear(state[0], w_hidden, b_hidden), state)

    @rule(f"aten.{name}.input")
    def unroll_steps(x: Tensor, start: Any, weights: State, _: bool, layers: int, *settings: Any) -> State:
        dropout, is_training, is_bidirectional, is_batch_first = settings
        require(not (dropout and is_training and layers > 1), "it has dropout between its layers")
        x = x.transpose(0, 1) if is_batch_first else x
        require(isinstance(x.shape[0], int), "its length is dynamic")
        starts, directions = [start] if isinstance(start, Tensor) else start, 2 if is_bidirectional else 1
        each, finals = len(weights) // (layers * directions), []
        for layer in range(layers):
            outputs = []
            for at in range(layer * directions, (layer + 1) * directions):
                state, own = [part[at : at + 1] for part in starts], weights[at * each : (at + 1) * each]
                output, final = _run_direction(cell, x, state, own, is_backward=at % directions == 1)
                outputs.append(output)
                finals.append(final)
            x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*finals, strict=True))


_declare("lstm", _lstm)
_declare("gru", _gru)
_declare("rnn_tanh", _tanh)
_declare("rnn_relu", _relu)
