"""Windows and frequency axes become constants.

They are real, but come with transforms and stop at the same back ends: ExecuTorch has few of them, and
ONNX's Hamming window has other coefficients than PyTorch's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowering.bridge.recorder import constant
from lowering.ir.ops import families
from lowering.passes.complex.spectral.transform import check_lengths
from lowering.passes.complex.table import current, rule

_OPS = families.aten("""
    hann_window.default hann_window.periodic blackman_window.default blackman_window.periodic
    bartlett_window.default bartlett_window.periodic kaiser_window.default kaiser_window.periodic kaiser_window.beta
    hamming_window.default hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta
    fft_fftfreq.default fft_rfftfreq.default
""")


def _compute(op: Any, dtype: torch.dtype, *args: Any) -> Tensor:
    result: Tensor = op(*args, dtype=dtype)
    return result


@rule(_OPS, always=True)
def table(*args: Any, device: Any, **_: Any) -> Tensor:
    """The schemas of these ops take no dynamic number."""
    check_lengths(args[0])
    op, dtype = current().op, current().dtype
    name = "fft_frequencies" if "freq" in str(op) else "fft_window"
    return constant(name, _compute, op, dtype, *args, device=device or "cpu")
