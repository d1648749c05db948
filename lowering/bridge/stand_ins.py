"""Ops of other libraries that the interpreter can run without them.

Nothing is registered with PyTorch, so the library may still be imported later, and its own op then takes over.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lowering.bridge import operators


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Each expert multiplies the rows up to its offset. Rows past the last offset are zeros."""
    output, ends = input.new_zeros(input.shape[0], weight.shape[2]), offs.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        output[start:end] = input[start:end] @ weight[expert]
    return output


def _call_torchao(name: str, count: int, *args: Any, **kwargs: Any) -> Any:
    """Earlier releases of PyTorch had the op too. torchao's takes its first `count` arguments."""
    options = {"output_dtype": kwargs.pop("output_dtype")} if "output_dtype" in kwargs else {}
    if any(extra not in ("INT", True, None) for extra in (*args[count:], *kwargs.values())):
        raise RuntimeError(f"pt2e_quant.{name} can be run only with integer zero points")
    return operators.call(f"torchao.{name}.default", args[:count], options)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "transformers.grouped_mm_fallback.default": _grouped_mm,
    **{
        f"pt2e_quant.{name}.default": partial(_call_torchao, name, count)
        for name, count in (("quantize_affine", 7), ("dequantize_affine", 7), ("choose_qparams_affine", 9))
    },
}


def resolve(op: str) -> Any:
    """As `operators.resolve`, with a stand-in for an op that is not registered."""
    if op in _STAND_INS and operators.find_overload(op) is None:
        return _STAND_INS[op]
    return operators.resolve(op)
