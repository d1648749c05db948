"""Fourier transforms as real matrix products. Importing this adds their rules to the table."""

from lowering.passes.complex.spectral import fft, stft, windows

__all__ = ["fft", "stft", "windows"]
