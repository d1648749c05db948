"""The dropout between the layers of an LSTM, GRU or RNN, which PyTorch's decompositions leave out."""

from __future__ import annotations

from typing import Any

import torch

from lowering.bridge import operators


def decompose_by_layer(op: operators.Overload, *args: Any, **kwargs: Any) -> Any:
    """One call of the op for each layer, with dropout between, drawn in the order of the op's own kernel."""
    names = [formal.name for formal in operators.schema_of(op).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    layers, chance = given["num_layers"], given["dropout"]
    if layers == 1 or chance == 0 or not given["train"]:
        return op.decompose(*args, **kwargs)
    is_batch_first = given.get("batch_first", False)  # a packed sequence has no such choice
    sequence = given[names[0]].transpose(0, 1) if is_batch_first else given[names[0]]
    directions, weights_per_layer = 2 if given["bidirectional"] else 1, len(given["params"]) // layers
    final_states = []
    for layer in range(layers):
        rows, hidden = slice(layer * directions, (layer + 1) * directions), given["hx"]
        one_layer = given | {
            names[0]: torch.dropout(sequence, chance, train=True) if layer else sequence,
            "hx": hidden[rows] if isinstance(hidden, torch.Tensor) else [state[rows] for state in hidden],
            "params": given["params"][layer * weights_per_layer : (layer + 1) * weights_per_layer],
            "num_layers": 1,
            "dropout": 0.0,
            "batch_first": False,
        }
        sequence, *states = op.decompose(*(one_layer[name] for name in names))
        final_states.append(states)
    joined = (torch.cat(states) for states in zip(*final_states, strict=True))
    return sequence.transpose(0, 1) if is_batch_first else sequence, *joined
