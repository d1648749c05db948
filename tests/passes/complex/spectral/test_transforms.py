"""The mathematics of the transforms, run eagerly against PyTorch's own in double precision."""

import pytest
import torch

from lowering.passes.complex.number import Complex
from lowering.passes.complex.spectral.fft import from_half, to_half, whole
from lowering.passes.complex.spectral.transform import FORWARD, INVERSE

# One matrix, stages, a prime stage, stages with twiddles apart (last, and not last), and Bluestein's.
LENGTHS = [1, 2, 7, 128, 243, 251, 257, 400, 2 * 257, 6 * 251, 4096, 2 * 3**9, 251 * 251, 65536, 65537, 1 << 19]
KINDS = {"fft": (whole, FORWARD), "ifft": (whole, INVERSE), "rfft": (to_half, FORWARD), "irfft": (from_half, INVERSE)}


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def computed(name, x, n):
    kind, sign = KINDS[name]
    z = kind(Complex(x.real, x.imag) if x.is_complex() else Complex(x), [(-1, n)], sign, int(sign == INVERSE))
    return z.re if name == "irfft" else torch.view_as_complex(z.pairs.contiguous())


@pytest.mark.parametrize("n", LENGTHS)
def test_every_kind_of_length_is_within_1e_6(n):
    for name in KINDS:
        for size in (n, n // 3 + 1, n + 2) if n < 5000 else (n,):
            x = torch.randn(2, size, dtype=torch.float32 if name == "rfft" else torch.complex64)
            exact = getattr(torch.fft, name)(x.to(torch.promote_types(x.dtype, torch.float64)), n)
            assert relative_error(computed(name, x, n), exact) < 1e-6, (name, size)


def test_every_length_up_to_600_is_within_1e_6():
    for n in range(1, 601):
        x = torch.randn(2, n)
        assert relative_error(computed("rfft", x, n), torch.fft.rfft(x.double())) < 1e-6, n


@pytest.mark.parametrize("n", [30, 400, 2 * 257, 2 * 3**9, 65536])
def test_the_first_and_last_bins_of_a_real_signal_have_pytorchs_phase(n):
    x = torch.randn(16, n)
    assert torch.equal(computed("rfft", x, n)[:, [0, -1]].angle(), torch.fft.rfft(x)[:, [0, -1]].angle().abs())


@pytest.mark.parametrize("n", [60, 1000, 1009])
def test_double_precision_stays_double(n):
    x = torch.randn(2, n, dtype=torch.complex128)
    assert relative_error(computed("fft", x, n), torch.fft.fft(x)) < 1e-14
