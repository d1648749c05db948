"""Run a program on the CPU: to learn the range of each value, or to measure a narrowed program's error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowering.bridge import operators, tensors
from lowering.bridge.interpreter import Interpreter, Observer, RunError
from lowering.errors import Problem
from lowering.ir.graph import Value
from lowering.ir.leaves import map_leaves
from lowering.ir.program import Program
from lowering.passes.precision import kinds
from lowering.passes.precision.literals import is_float

_SLAB = 1 << 22  # elements
_MASKED = 1e8  # a fill this large in an output says nothing of the size of the rest


def _run(program: Program, inputs: Sequence[Any], observe: Observer, overrides: Any = None) -> list[Any]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        outcome = Interpreter(overrides, observe).run(program, inputs)
    return [*outcome.outputs, *outcome.mutated.values()]


class Ranges:
    """By the names of values, so that it serves every copy of the program."""

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.peaks: dict[str, float] = {}  # the largest finite magnitude
        self.lows: dict[str, float] = {}  # the least number
        self._program = program
        for value, item in zip(program.user_inputs, inputs, strict=True):
            self._observe(value, item)
        for value in program.weight_inputs:
            if value.uses and is_float(value):
                self._observe(value, tensors.to_tensor(program.data_of(value)))
        self.results = _run(program, inputs, self._observe)

    def _observe(self, value: Value, item: Any) -> None:
        if value.graph is not self._program.graph or not is_float(value):
            return
        item = item.float() if item.dtype.itemsize == 1 else item
        low, high = map(float, item.aminmax()) if item.numel() else (0.0, 0.0)
        self.lows[value.name] = low
        if not math.isfinite(low + high):
            slabs = item.reshape(-1).split(_SLAB)
            low, high = 0, max(float(slab.nan_to_num(0, 0, 0).abs().max()) for slab in slabs)
        self.peaks[value.name] = max(-low, high)


def measure_error(program: Program, inputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative error of a result. Raises `RunError` at a node that has no kernel for its new dtype."""

    def check_dtype(value: Value, item: Any) -> None:
        if is_float(value) and value.producer and tensors.from_torch(item.dtype) is not value.tensor.dtype:
            raise RunError("another dtype", problems=[Problem(f"it gives {item.dtype}", value.producer.site)])

    products = {node.op for node in program.graph if node.packet in kinds.MATRIX_WORK}
    results = _run(program, inputs, check_dtype, {op: partial(_multiply_wide, op) for op in products})
    return max((_compare(want, got) for want, got in zip(expected, results, strict=True)), default=0.0)


def _multiply_wide(op: str, *args: Any, **kwargs: Any) -> Any:
    """Hardware sums in float32 too, and most CPUs are very slow to multiply halves."""
    narrow: list[torch.dtype] = []

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16):
            narrow.append(leaf.dtype)
            return leaf.float()
        return leaf

    result = operators.resolve(op)(*map_leaves(args, widen), **map_leaves(kwargs, widen))
    return result.to(narrow[0]) if narrow else result


def _compare(want: Any, got: Any) -> float:
    if not isinstance(want, Tensor):
        return 0.0 if want == got else abs(got - want) / abs(want) if want else math.inf
    if want.shape != got.shape:
        return math.inf
    if not (want.is_floating_point() or want.is_complex()):
        return float((want != got).sum()) / max(want.numel(), 1)
    differs = (want != got) & ~(want.isnan() & got.isnan())
    wide = torch.cdouble if want.is_complex() else torch.double
    error = float((got[differs].to(wide) - want[differs].to(wide)).norm())
    size = float(want[want.abs() < _MASKED].to(wide).norm())
    return 0.0 if not error else error / size if size and math.isfinite(error) else math.inf
