"""Q/DQ pairs placed by hand, and random graphs of them."""

import random

import torch
import torch.ao.quantization.fx._decomposed
import torchao.quantization.quant_primitives  # noqa: F401

ops, ao = torch.ops.quantized_decomposed, torch.ops.torchao
DECOMPOSED = "torch.ao.quantization.fx._decomposed"  # registers the ops
INT8 = (-128, 127, torch.int8)


def quantize(x, scale, zero=0, dtype=torch.int8):
    return ops.quantize_per_tensor(x, scale, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)


def dequantize(codes, scale, zero=0, **options):
    bounds = torch.iinfo(codes.dtype)
    return ops.dequantize_per_tensor(codes, scale, zero, bounds.min, bounds.max, codes.dtype, **options)


def pair(x, scale, zero=0, dtype=torch.int8):
    return dequantize(quantize(x, scale, zero, dtype), scale, zero)


def per_channel(x, scales, zeros, axis):
    return ops.dequantize_per_channel(
        ops.quantize_per_channel(x, scales, zeros, axis, *INT8), scales, zeros, axis, *INT8
    )


def per_token(x):
    scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = ops.quantize_per_token(x, scales, zeros, *INT8)
    return ops.dequantize_per_token(codes, scales, zeros, *INT8, torch.float32)


def dynamic(x):
    scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8)
    return ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, scale, zero, *INT8), scale, zero, *INT8)


def affine(x, block, scales, zeros):
    codes = ao.quantize_affine(x, block, scales, zeros, torch.int8, -8, 7)
    return ao.dequantize_affine(codes, block, scales, zeros, torch.int8, -8, 7)


def float8(x, scales):
    return ao.dequantize_affine_float8_non_decomposed(ao.quantize_affine_float8_non_decomposed(x, scales), scales)


class RandomGraph(torch.nn.Module):
    """Quantizers and moves, each applied to one of the last few tensors."""

    def __init__(self, seed, steps):
        super().__init__()
        self.seed, self.steps = seed, steps
        self.tables = {}
        self(torch.zeros(4, 6, 8))  # makes the buffers

    def table(self, shape):
        """Scales and zero points of this shape."""
        name = "x".join(map(str, shape))
        if name not in self.tables:
            self.tables[name] = None
            self.register_buffer(f"scales{name}", torch.rand(shape) * 0.1 + 0.01)
            self.register_buffer(f"zeros{name}", torch.randint(-3, 4, shape))
        return getattr(self, f"scales{name}"), getattr(self, f"zeros{name}")

    def quantized(self, x, rng):
        axis = rng.randrange(-x.dim(), x.dim())
        block = [rng.choice([length for length in (1, 2, size) if size % length == 0]) for size in x.shape]
        grid = [size // length for size, length in zip(x.shape, block, strict=True)]
        return rng.choice(
            [
                lambda: pair(x, rng.choice([0.02, 0.3]), rng.choice([0, 0, 5])),
                lambda: pair(x, 0.001, 0, torch.int16),
                lambda: dequantize(quantize(x, 0.02), 0.03),
                lambda: dequantize(quantize(x, 0.02).transpose(0, -1), 0.02),
                lambda: dynamic(x),
                *[lambda: per_token(x)] * 2,
                lambda: float8(x, self.table(grid)[0]),
                *[lambda: per_channel(x, *self.table([x.shape[axis]]), axis)] * 3,
                *[lambda: affine(x, block, *self.table(grid))] * 3,
            ]
        )()

    def moved(self, x, rng):
        axis, other = (rng.randrange(-x.dim(), x.dim()) for _ in range(2))
        size = x.shape[axis]
        start = rng.randrange(-size, size)
        factors = [factor for factor in range(1, size + 1) if size % factor == 0]
        return rng.choice(
            [
                lambda: x.permute(rng.sample(range(x.dim()), x.dim())),
                lambda: x.transpose(axis, other),
                lambda: x.movedim(axis, other),
                lambda: x.unsqueeze(axis),
                lambda: x.squeeze(axis),
                lambda: x.flatten(*sorted([axis % x.dim(), other % x.dim()])),
                lambda: x.unflatten(axis, (rng.choice(factors), -1)),
                lambda: x.reshape(rng.sample(x.shape, x.dim())),
                lambda: x.contiguous().view(-1, x.shape[-1]),
                lambda: torch.ops.aten.slice(x, axis, start, None, rng.choice([1, 1, 2])),
                lambda: torch.ops.aten.slice_copy(x, axis, None, start or None),
                lambda: x.narrow(axis, start, 1),
                lambda: x.select(axis, start),
                lambda: rng.choice(x.split(rng.randint(1, size), axis)[:3]) if size < 9 else x,
                lambda: rng.choice(x.chunk(2, axis)),
                lambda: rng.choice(x.unbind(axis)) if size < 5 else x,
                lambda: x.expand(2, *(3 if size == 1 else size for size in x.shape)),
                lambda: x.clone(),
                lambda: x.flip(axis),
                lambda: torch.cat([x, x.clone()], axis),
                lambda: torch.cat([x, pair(x, 0.02)], axis),
                lambda: torch.stack([x, x], axis),
            ]
        )()

    def forward(self, x):
        rng, values = random.Random(self.seed), [x]
        for _ in range(self.steps):
            value, chance = rng.choice(values[-3:]), rng.random()
            if chance < 0.08 or not 0 < value.dim() < 6 or not 1 < value.numel() < 3000:
                values += [(x * rng.uniform(1, 3)).sin()] * 2
            else:
                values.append(self.quantized(value, rng) if chance < 0.33 else self.moved(value, rng))
        return tuple(value.neg() if rng.random() < 0.2 else value for value in values[1:])
