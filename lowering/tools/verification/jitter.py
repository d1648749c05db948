"""Other rounding for a run of the original. How far its results move tells how well it is conditioned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families

_LARGEST = 1 / 8  # no number is put off by more than this share of itself
_LARGEST_DRIFT = 2**-8  # half a step of 8 bits at the end of their range; more would be an error of its own


class Jitter:
    """Puts numbers off by `gain` times about their last bit. With `as_single`, a double's is that of a float32.

    `loss` is the bound of a lossy pass, which may move a number that far before it is quantized.
    """

    def __init__(self, seed: int, *, gain: float = 1, as_single: bool = False, loss: float = 0) -> None:
        self._drift = min(loss, _LARGEST_DRIFT)
        self._generator, self._gain = torch.Generator().manual_seed(seed), gain
        self._least = torch.finfo(torch.float32).eps if as_single else 0

    def perturb_operands(self, node: Node, values: Mapping[Value, Any]) -> dict[Value, Any]:
        """What the node is to read in place of some operands, where no error in its result stands for theirs."""
        if _mixes_parts(node):
            return {value: self.perturb(values[value], whole=True) for value in dict.fromkeys(node.operands)}
        if self._drift and (node.op in families.QUANTIZE or "fake_quant" in node.op):  # some numbers cross a step
            return {value: self.perturb(values[value], least=self._drift) for value in node.operands[:1]}
        return {}

    def perturb(self, item: Any, *, whole: bool = False, mixed: bool = False, least: float = 0) -> Any:
        """Without `whole`, whole numbers stay as they are: they may be indices, counts or masks.

        With `mixed`, each part of a complex number is off by a share of its magnitude, as after a Fourier transform.
        """
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or not has_fine_rounding(item):
            return item
        result = item.resolve_conj().clone()
        parts = torch.view_as_real(result) if item.is_complex() else result
        last_bit = max(torch.finfo(parts.dtype).eps, self._least)
        amplitude = min(max(self._gain * last_bit * (4 if parts.dtype.itemsize > 2 else 0.5), least), _LARGEST)
        noise = torch.empty(parts.shape, dtype=torch.float64).uniform_(-amplitude, amplitude, generator=self._generator)
        if not whole:
            noise.masked_fill_(parts == parts.round(), 0)
        sizes = result.abs().unsqueeze(-1) if mixed and item.is_complex() else parts
        parts.copy_(parts.double() + (noise * sizes).nan_to_num_(0, 0, 0))
        return result


def has_fine_rounding(tensor: torch.Tensor) -> bool:
    """Whether it holds real or complex numbers of more than 8 bits."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype.itemsize > 1


def _mixes_parts(node: Node) -> bool:
    """Whether terms may cancel inside the op, as in `z * z.conj()` or the spectrum of a constant.

    No error in proportion to the result stands for the rounding of those terms, so the operands are perturbed too.
    """
    return effects.is_transform(node) or sum(value.is_complex for value in node.operands) > 1
