"""The model that `large.py` repeats. A plain block has 49 nodes."""

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

HEAD, LENGTH = 16, 8


def fake_quantize(x):
    ops, parameters = torch.ops.quantized_decomposed, (0.05, 0, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *parameters), *parameters)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x, turns):
        def rotate(heads):
            pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns[:, None]).flatten(3)

        q, k, v = (projection(x).unflatten(-1, (-1, HEAD)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        heads = (part.transpose(1, 2) for part in (rotate(q), rotate(k), v))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).reshape(x.shape[0], LENGTH, -1))


class Mlp(nn.Module):
    def __init__(self, width, quantize):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(2 * width, width, bias=False)
        self.quantize = quantize

    def forward(self, x):
        x = self.quantize(x)
        return self.down_proj(self.quantize(functional.silu(self.gate_proj(x)) * self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.input_norm, self.post_norm = Norm(width), Norm(width)
        self.self_attn = Attention(width)
        self.mlp = Mlp(width, fake_quantize if kind == "quantized" else lambda x: x)
        self.mixer = nn.Parameter(torch.randn(width, width, dtype=torch.complex64) / width)

    def forward(self, x, turns):
        x = x + self.self_attn(self.input_norm(x), turns)
        x = x + self.mlp(self.post_norm(x))
        return x + (torch.complex(x, -x) @ self.mixer).real


class Decoder(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.embed = nn.Embedding(64, width)
        self.layers = nn.ModuleList([Block(width, kind)])
        self.norm = Norm(width)

    def forward(self, tokens, positions):
        angles = positions[:, None] * 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD)
        turns = torch.polar(torch.ones_like(angles), angles)
        return self.norm(self.layers[0](self.embed(tokens), turns))


class TowerBlock(nn.Module):
    """Attends within each image, as the towers of Qwen-VL do."""

    def __init__(self, width):
        super().__init__()
        self.input_norm, self.post_norm, self.mlp = Norm(width), Norm(width), Mlp(width, lambda x: x)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, lengths):
        parts = (part[None].split(lengths, 1) for part in self.qkv(self.input_norm(x)).chunk(3, -1))
        mixed = [(q @ k.transpose(1, 2)).softmax(-1) @ v for q, k, v in zip(*parts, strict=True)]
        x = x + self.proj(torch.cat(mixed, 1).reshape(x.shape))
        return x + self.mlp(self.post_norm(x))


class Tower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.layers, self.norm = nn.Linear(12, width), nn.ModuleList([TowerBlock(width)]), Norm(width)

    def forward(self, pixel_values, grid_thw):
        return self.norm(self.layers[0](self.embed(pixel_values), grid_thw.prod(-1).tolist()))


def export_one_block(width, kind):
    torch.manual_seed(0)
    if kind == "vision":
        return torch.export.export(Tower(width), (torch.randn(32, 12), torch.tensor([[1, 4, 4], [1, 2, 8]])))
    inputs = (torch.randint(64, (3, LENGTH)), torch.arange(LENGTH))
    return torch.export.export(Decoder(width, kind), inputs, dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None))
