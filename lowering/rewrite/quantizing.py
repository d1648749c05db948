"""The Q/DQ pair that passes put on an edge."""

from __future__ import annotations

from typing import Any

import torch

from lowering.bridge import operators


def round_trip(x: torch.Tensor, *grid: Any) -> Any:
    """`grid` is the scale, the zero point, both bounds and the dtype of the codes."""
    codes = operators.call("quantized_decomposed.quantize_per_tensor.default", (x, *grid), {})
    options = {} if x.dtype == torch.float32 else {"out_dtype": x.dtype}
    return operators.call("quantized_decomposed.dequantize_per_tensor.default", (codes, *grid), options)
