"""Programs of realistic width, with random weights, for timing on back ends.

Each comes as its authors would write it, and `by_hand`: the same function as people rewrite it for a back end.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


def fourier_basis(n):
    """The real parts of the bins of a real signal, then the imaginary parts: (n + 2, n)."""
    angles = torch.arange(n // 2 + 1.0).double()[:, None] * torch.arange(float(n)).double() * math.tau / n
    return torch.cat([angles.cos(), -angles.sin()])


class LogMel(nn.Module):
    """Whisper's front end. By hand, the STFT is a convolution."""

    def __init__(self, by_hand):
        super().__init__()
        self.by_hand = by_hand
        self.register_buffer("bank", torch.rand(80, 201))
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("kernel", (fourier_basis(400) * self.window).float()[:, None])

    def forward(self, audio):
        if self.by_hand:
            parts = F.conv1d(F.pad(audio[:, None], (200, 200), mode="reflect"), self.kernel, stride=160)[..., :-1]
            parts = parts * parts
            power = parts[:, :201] + parts[:, 201:]
        else:
            power = torch.stft(audio, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        level = (self.bank @ power).clamp(min=1e-10).log10()
        return torch.maximum(level, level.max() - 8) / 4 + 1


class ConvNextBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Conv1d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
        self.gamma = nn.Parameter(torch.rand(width))

    def forward(self, x):
        y = self.down(F.gelu(self.up(self.norm(self.mix(x).transpose(1, 2)))))
        return x + (self.gamma * y).transpose(1, 2)


class Vocoder(nn.Module):
    """Like Vocos, with two blocks. By hand, the inverse STFT is a transposed convolution and a stored envelope."""

    def __init__(self, by_hand, frames, width=512, n=1024, hop=256):
        super().__init__()
        self.by_hand, self.n, self.hop = by_hand, n, hop
        self.embed = nn.Conv1d(100, width, 7, padding=3)
        self.blocks = nn.Sequential(ConvNextBlock(width), ConvNextBlock(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, n + 2)
        self.register_buffer("window", torch.hann_window(n))
        if by_hand:
            counts = torch.tensor([1.0, *[2.0] * (n // 2 - 1), 1.0]).repeat(2)[:, None]
            self.register_buffer("kernel", (fourier_basis(n) * counts / n * self.window).float()[:, None])
            envelope = F.conv_transpose1d(torch.ones(1, 1, frames), self.window.square()[None, None], stride=hop)
            self.register_buffer("envelope", envelope[:, 0, n // 2 : -n // 2].clone())

    def forward(self, mel):
        x = self.head(self.norm(self.blocks(self.embed(mel)).transpose(1, 2))).transpose(1, 2)
        level, phase = x.chunk(2, dim=1)
        size = level.exp().clamp(max=100.0)
        if not self.by_hand:
            return torch.istft(size * (phase.cos() + 1j * phase.sin()), self.n, self.hop, window=self.window)
        parts = torch.cat([size * phase.cos(), size * phase.sin()], 1)
        signal = F.conv_transpose1d(parts, self.kernel, stride=self.hop)
        return signal[:, 0, self.n // 2 : -self.n // 2] / self.envelope


class Hidden(nn.Module):
    def __init__(self, kind, implementation=None, **sizes):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **sizes)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=implementation)

    def forward(self, x):
        return self.model(x).last_hidden_state


def transformer(kind, by_hand, **sizes):
    """Two layers. By hand, attention is spelt out with an additive mask."""
    return Hidden(kind, "eager" if by_hand else "sdpa", num_hidden_layers=2, **sizes)


class Mixture(nn.Module):
    """A layer of Qwen3-MoE's experts. By hand, all run, and the router's weights are zero for the idle ones."""

    def __init__(self, by_hand, experts=32, width=512, inner=256):
        from transformers import Qwen3MoeConfig
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

        super().__init__()
        config = Qwen3MoeConfig(
            hidden_size=width, moe_intermediate_size=inner, num_experts=experts, num_experts_per_tok=2
        )
        config._experts_implementation = "grouped_mm"
        block = Qwen3MoeSparseMoeBlock(config)
        for weight in block.parameters():
            nn.init.normal_(weight, std=0.05)
        self.by_hand, self.experts = by_hand, experts
        if by_hand:  # two plain linear layers, whose weights every runtime packs ahead of time
            self.router = block.gate.weight
            self.up = nn.Parameter(block.experts.gate_up_proj.detach().flatten(0, 1))
            self.down = nn.Parameter(block.experts.down_proj.detach().transpose(0, 1).flatten(1))
        else:
            self.block = block

    def forward(self, x):
        if not self.by_hand:
            return self.block(x)
        chances = F.linear(x, self.router).softmax(-1)
        shares = chances * (chances >= chances.topk(2).values[..., 1:])
        gate, up = F.linear(x, self.up).unflatten(-1, (self.experts, -1)).chunk(2, -1)
        return F.linear((F.silu(gate) * up * shares.unsqueeze(-1)).flatten(-2), self.down)


def log_mel(by_hand):
    return LogMel(by_hand), torch.randn(1, 480_000) / 10


def dinov2(by_hand):
    sizes = dict(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518)
    return transformer("dinov2", by_hand, **sizes), torch.randn(1, 3, 336, 336)


def minilm(by_hand):
    sizes = dict(hidden_size=384, num_attention_heads=12, intermediate_size=1536, vocab_size=1000)
    return transformer("bert", by_hand, **sizes), torch.randint(1000, (1, 256))


def smollm2(by_hand):
    sizes = dict(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, intermediate_size=1536)
    return transformer("llama", by_hand, vocab_size=1000, use_cache=False, **sizes), torch.randint(1000, (1, 256))


def resnet(by_hand):
    """ResNet-10. By hand, each batch norm is fused into its convolution."""
    model = Hidden("resnet", layer_type="basic", depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512]).eval()
    for layer in [module for module in model.modules() if hasattr(module, "normalization")]:
        layer.normalization.running_mean.normal_(std=0.1)
        layer.normalization.running_var.uniform_(0.5, 2)
        if by_hand:
            layer.convolution = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = nn.Identity()
    return model, torch.randn(1, 3, 224, 224)


def vocoder(by_hand):
    return Vocoder(by_hand, frames=400), torch.randn(1, 100, 400)


def experts(by_hand):
    return Mixture(by_hand), torch.randn(1, 1, 512)


WORKLOADS = {build.__name__: build for build in (log_mel, dinov2, minilm, smollm2, resnet, vocoder, experts)}


def export(name, by_hand):
    torch.manual_seed(0)
    module, x = WORKLOADS[name](by_hand)
    with torch.no_grad():
        return torch.export.export(module.eval(), (x,))
