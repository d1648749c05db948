"""Small programs of the kinds that stop at back ends because of complex ops."""

import torch
from torch import fft, nn
from torch.export import Dim

BATCH = Dim.DYNAMIC(max=8)


class MelFrontEnd(nn.Module):
    def __init__(self, n_fft=400, hop=160):
        super().__init__()
        self.n_fft, self.hop = n_fft, hop
        self.register_buffer("window", torch.hann_window(n_fft))
        self.register_buffer("filters", torch.rand(8, n_fft // 2 + 1))

    def forward(self, audio):
        spectrum = torch.stft(audio, self.n_fft, self.hop, window=self.window, return_complex=True)
        return (self.filters @ spectrum.abs()).clamp(min=1e-5).log()


class VocoderHead(nn.Module):
    def __init__(self, n_fft=256, hop=64):
        super().__init__()
        self.n_fft, self.hop = n_fft, hop
        self.out = nn.Linear(8, n_fft + 2)
        self.register_buffer("window", torch.hann_window(n_fft))

    def forward(self, features):
        magnitude, phase = self.out(features).transpose(1, 2).chunk(2, dim=1)
        spectrum = magnitude.exp().clip(max=100) * (phase.cos() + 1j * phase.sin())
        return torch.istft(spectrum, self.n_fft, self.hop, self.n_fft, self.window)


class SpectralMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(101, 3, 3, dtype=torch.complex64))

    def forward(self, x):
        spectrum = fft.rfft(x, dim=1)
        return fft.irfft((self.weight @ spectrum.unsqueeze(-1)).squeeze(-1), x.shape[1], dim=1)


class RotaryAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        angles = torch.outer(torch.arange(32.0), 10000 ** -torch.arange(0, 1, 0.25))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def rotated(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]].unsqueeze(1)).flatten(3).type_as(x)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2)
        heads = (head.transpose(1, 2) for head in (self.rotated(q), self.rotated(k), v))
        return nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


class FourierOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2, 3, 2, 4, 4, dtype=torch.complex64))

    def forward(self, x):
        spectrum = fft.rfft2(x)
        out = torch.zeros(x.shape[0], 2, x.shape[2], x.shape[3] // 2 + 1, dtype=torch.complex64)
        out[:, :, :4, :4] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :4, :4], self.weights[0])
        out[:, :, -4:, :4] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -4:, :4], self.weights[1])
        return fft.irfft2(out, s=x.shape[2:])


class StateSpace(nn.Module):
    """A diagonal state-space kernel, applied by FFT convolution."""

    def __init__(self):
        super().__init__()
        self.decay, self.pitch = nn.Parameter(torch.rand(3, 4)), nn.Parameter(torch.rand(3, 4))
        self.mix = nn.Parameter(torch.randn(3, 4, 2))

    def forward(self, u):
        length, poles = u.shape[-1], -self.decay.exp() + 1j * self.pitch
        mix = torch.view_as_complex(self.mix) * ((poles / 10).exp() - 1) / poles
        kernel = 2 * torch.einsum("hn,hnl->hl", mix, (poles.unsqueeze(-1) / 10 * torch.arange(length)).exp()).real
        return fft.irfft(fft.rfft(u, 2 * length) * fft.rfft(kernel, 2 * length), 2 * length)[..., :length]


class Beamformer(nn.Module):
    """MVDR in Souden's form, between an STFT and its inverse."""

    def forward(self, audio):
        window = torch.hann_window(32)
        spectrum = torch.stft(audio, 32, 8, window=window, return_complex=True)
        mask = spectrum.abs().mean(0).sigmoid()
        speech, noise = (torch.einsum("cft,dft->fcd", spectrum * gain, spectrum.conj()) for gain in (mask, 1.5 - mask))
        ratio = torch.linalg.solve(noise + torch.eye(4), speech)
        weights = ratio[..., 0] / (ratio.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True) + 1e-8)
        return torch.istft(torch.einsum("fc,cft->ft", weights.conj(), spectrum), 32, 8, window=window)


class Separator(nn.Module):
    """Complex parts as channels, as in Demucs, and a mask on magnitudes that keeps the phase."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, audio):
        batch, channels, length = audio.shape
        options = dict(n_fft=16, hop_length=4, window=torch.hann_window(16), normalized=True)
        z = torch.stft(audio.reshape(-1, length), return_complex=True, **options)[:, :-1]
        parts = torch.view_as_real(z).permute(0, 3, 1, 2).reshape(batch, 2 * channels, 8, -1)
        masked = self.conv(parts).reshape(batch * channels, 2, 8, -1).permute(0, 2, 3, 1)
        z = torch.view_as_complex(masked.contiguous()) + torch.polar(z.abs() ** 2, z.angle())
        return torch.istft(nn.functional.pad(z, (0, 0, 0, 1)), **options).reshape(batch, channels, -1)


# The module, the shape to export it with, the dims that may be dynamic, and another shape.
CASES = {
    "mel": (MelFrontEnd, (2, 1600), {0: BATCH, 1: Dim.DYNAMIC(min=800, max=4000)}, (3, 2345)),
    "vocoder": (VocoderHead, (2, 9, 8), {0: BATCH, 1: Dim.DYNAMIC(max=32)}, (3, 14, 8)),
    "mixer": (SpectralMixer, (2, 200, 3), {0: BATCH}, (5, 200, 3)),
    "rotary": (RotaryAttention, (2, 6, 16), {0: BATCH, 1: Dim.DYNAMIC(max=31)}, (3, 11, 16)),
    "operator": (FourierOperator, (2, 3, 12, 10), {0: BATCH}, (4, 3, 12, 10)),
    "state_space": (StateSpace, (2, 3, 20), {0: BATCH, 2: Dim.DYNAMIC(max=64)}, (4, 3, 33)),
    "beamformer": (Beamformer, (4, 200), {1: Dim.DYNAMIC(min=64, max=400)}, (4, 301)),
    "separator": (Separator, (2, 2, 50), {2: Dim.DYNAMIC(min=32, max=200)}, (2, 2, 71)),
}
