"""Fourier transforms as real matrix products. Importing this adds their rules to the table."""

from lowering.passes.complex.spectral import fft, stft

__all__ = ["fft", "stft"]
