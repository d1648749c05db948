"""The tiny programs behind the stored files of a release."""

import torch
import torch.ao.quantization.fx._decomposed  # registers the Q/DQ ops
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    """Blocks to cast, shard and cut, with a complex rotation and a buffer that each call writes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        for layer in self.layers:
            x = layer(x)
        return torch.view_as_real(torch.view_as_complex(x.view(-1, 2, 2)) * 1j) + self.calls


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(-8, 8, dtype=torch.int8).view(4, 4))
        self.register_buffer("scales", torch.tensor([0.01, 0.02, 0.05, 0.2]))

    def forward(self, x):
        ops, grid = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.25, 3, *grid), 0.25, 3, *grid)
        return nn.functional.linear(x, ops.dequantize_per_channel(self.weight, self.scales, None, 0, *grid))


class Tower(nn.Module):
    def forward(self, hidden_states, grid_thw, position_ids):
        return hidden_states * position_ids.sum(-1, keepdim=True) + grid_thw.sum()
