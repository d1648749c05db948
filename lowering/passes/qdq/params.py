"""Quantization parameters, in one form for every op that carries them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, NamedTuple

from lowering.ir.expressions import Dim
from lowering.ir.graph import Value
from lowering.ir.types import DType, generic_size

Granularity = Literal["tensor", "channel", "token", "group", "block"]


class Held(NamedTuple):
    """Numbers that a value of the graph holds. `weight` names them if they are stored and never written."""

    value: Value
    weight: str = ""
    twin: Value | None = None  # the first value that is computed in the same way


Numbers = int | float | Held


class Axis(NamedTuple):
    """How the scales run along one axis of the quantized tensor."""

    block: int | None = None  # elements that share a scale; None for the whole axis
    blocks: int = 1  # a generic size where it is dynamic
    stride: int = 0  # from one block's scale to the next, in the flattened scales


WHOLE = Axis()


@dataclass(frozen=True, eq=False)
class Params:
    """Block (i, j, ...) has the entry `offset + i * axes[0].stride + j * axes[1].stride + ...` of the scales."""

    op: str
    dtype: DType
    float_dtype: DType
    quant_min: Numbers
    quant_max: Numbers
    scale: Numbers
    zero_point: Numbers
    granularity: Granularity = "tensor"
    axes: tuple[Axis, ...] = ()  # empty for one scale
    offset: int = 0
    entries: int = 1  # how many scales the op was given
    is_dynamic: bool = False  # whether that number depends on a dynamic size

    @property
    def axis(self) -> int | None:
        if self.granularity != "channel":
            return None
        return next(at for at, axis in enumerate(self.axes) if axis.block)

    @property
    def held(self) -> list[Held]:
        parts = self.scale, self.zero_point, self.quant_min, self.quant_max
        return [part for part in parts if isinstance(part, Held)]

    @property
    def uses_all_in_order(self) -> bool:
        """Whether the blocks, in row-major order, have the scales as they are stored."""
        stride = 1
        for axis in reversed(self.axes):
            if axis.blocks != 1 and axis.stride != stride:
                return False
            stride *= axis.blocks
        return (self.offset, stride) == (0, self.entries)

    def block_size(self, shape: Sequence[Dim]) -> list[int | None]:
        """For a tensor of this shape. None stands for the whole of an axis whose size is dynamic."""
        pairs = zip(self.axes, shape, strict=True)
        return [axis.block or (size if isinstance(size, int) else None) for axis, size in pairs]

    def over(self, blocks: Sequence[int | None], shape: Sequence[Dim], granularity: Granularity | None) -> Params:
        """With one scale for each block of a tensor, in row-major order."""
        axes, entries, is_dynamic = [], 1, False
        for block, size in zip(reversed(blocks), reversed(shape), strict=True):
            axes.append(Axis(block, generic_size(size) // block, entries) if block else WHOLE)
            entries *= axes[-1].blocks
            is_dynamic |= bool(block) and not isinstance(size, int)
        laid_out = replace(self, entries=entries, is_dynamic=is_dynamic).along(axes[::-1])
        return replace(laid_out, granularity=granularity, axes=tuple(axes[::-1])) if granularity else laid_out

    def along(self, axes: Sequence[Axis], offset: int | None = None) -> Params:
        """The same scales on other axes, under the plainest name that fits."""
        offset = self.offset if offset is None else offset
        varying = [axis for axis in axes if axis.blocks != 1]
        if not varying and sum(axis.block == 1 for axis in axes) == 1 and self.granularity == "channel":
            return replace(self, axes=tuple(axes), offset=offset)
        if not varying:
            return replace(self, granularity="tensor", axes=(), offset=offset)
        by_rows = all(axis.block == 1 for axis in axes[:-1])
        granularity: Granularity = "block"
        if by_rows and axes[-1] == WHOLE and (len(axes) > 2 or self.granularity == "token"):
            granularity = "token"
        elif len(varying) == 1 and varying[0].block == 1:
            granularity, axes = "channel", [axis if axis.blocks != 1 else WHOLE for axis in axes]
        elif by_rows and axes[-1].block != 1:
            granularity = "group"
        return replace(self, granularity=granularity, axes=tuple(axes), offset=offset)

    @property
    def scales(self) -> int:
        return prod(axis.blocks for axis in self.axes)
