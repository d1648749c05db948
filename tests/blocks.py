"""Small models with blocks."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Tower(nn.Module):
    """Three blocks between two layers. `body(self, x)` is its forward; the keywords are buffers."""

    def __init__(self, body=None, **buffers):
        super().__init__()
        self.first, self.blocks, self.last = nn.Linear(8, 8), nn.ModuleList(Block() for _ in range(3)), nn.Linear(8, 4)
        self.body = body or Tower.straight
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def straight(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def forward(self, x):
        return self.body(self, x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(50, 16), nn.ModuleList(Block(16) for _ in range(2))
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.blocks[1](self.blocks[0](self.table(ids))))


class Mixer(nn.Module):
    """Attention spelt out, in a class and under names that give nothing away."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, other):
        return (self.a(x) @ self.b(other).mT / 8**0.5).softmax(-1) @ self.c(other)


class Unit(nn.Module):
    def __init__(self, looks_outside):
        super().__init__()
        self.looks_outside = looks_outside
        self.one, self.attn2 = Mixer(), Mixer()
        self.tail = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x, context):
        x = x + self.one(x, x)
        x = x + self.attn2(x, context if self.looks_outside else x)
        return x + self.tail(x)


class Nameless(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.ModuleList(Unit(at == 1) for at in range(3))

    def forward(self, x, context):
        for unit in self.trunk[:1]:
            x = unit(x, context)
        for unit in self.trunk[1:]:
            x = unit(x, context)
        return x


def latte():
    """A video transformer: spatial blocks with cross-attention, and temporal blocks without."""
    from diffusers import LatteTransformer3DModel

    model = LatteTransformer3DModel(
        num_attention_heads=2, attention_head_dim=4, in_channels=4, out_channels=4, num_layers=2, cross_attention_dim=8,
        sample_size=4, patch_size=2, caption_channels=8, norm_type="ada_norm_single", video_length=2,
    )  # fmt: skip
    return model.eval(), (torch.randn(1, 4, 2, 4, 4), torch.tensor([5.0]), torch.randn(1, 3, 8), None, True, False)
