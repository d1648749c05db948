"""Ops that make a tensor from numbers. All come down to `full` and `arange`, or to a small constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import constant
from lowering.ir.graph import Node, values_in
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import general, rule
from lowering.rewrite.rules import Match, match_of, require

Shape = Sequence[int]
_MOST_STORED = 2**18  # elements of a constant that stands for an op
_TABLES = aten("""
    arange range linspace logspace eye tril_indices triu_indices fft_fftfreq fft_rfftfreq
    bartlett_window blackman_window hamming_window hann_window kaiser_window
""")


def _declare_filled(names: set[str] | frozenset[str], position: int | None = None, number: int = 0) -> None:
    """The ops fill their result with the argument at `position`, or else with `number`."""

    @rule(names)
    def as_full(*args: Any, result_shape: Shape, result_dtype: torch.dtype, **options: Any) -> Tensor:
        require(options.get("out") is None and options.get("layout") in (None, torch.strided), "")
        device = options.get("device") or (args[0].device if isinstance(args[0], Tensor) else None)
        value = number if position is None else args[position]
        return torch.full(result_shape, value, dtype=result_dtype, device=device)


# What `empty` holds is undefined, and zeros are the same on every run.
_declare_filled(aten("zeros new_zeros zeros_like zero empty new_empty empty_like empty_permuted"))
_declare_filled(aten("empty_strided new_empty_strided") | {"prims.empty_strided", "prims.empty_permuted"})
_declare_filled(aten("ones new_ones ones_like"), number=1)
_declare_filled(aten("scalar_tensor") | {"prims.scalar_tensor"}, position=0)
_declare_filled(aten("full_like fill.Scalar"), position=1)
_declare_filled(aten("new_full"), position=2)


@rule(aten("full.default"))
def expand_a_constant(shape: Shape, value: Any, *, dtype: Any, device: Any, result_dtype: torch.dtype) -> Tensor:
    require(type(value) in (bool, int, float), "its value is dynamic")
    element = constant("filling", _fill, value, math.copysign(1, value), result_dtype, device=device or "cpu")
    return element.reshape([1] * len(shape)).expand(shape).clone() if shape else element.clone()


def _fill(value: float, sign: float, dtype: torch.dtype) -> Tensor:
    """`sign` keeps 0.0 and -0.0, which are equal, from sharing a constant."""
    return torch.full((), value, dtype=dtype)


@rule(aten("copy.default fill.Tensor"))
def expand_the_source(x: Tensor, source: Tensor) -> Tensor:
    return source.to(x.device, x.dtype).reshape(source.shape[max(source.dim() - x.dim(), 0) :]).expand(x.shape).clone()


@general(order=-5)
def store_the_table(node: Node, memory: Memory) -> Match | None:
    if node.packet not in _TABLES or values_in((*node.args, *node.kwargs.values())):
        return None
    result = node.result.tensor
    if not result.is_static or result.numel > _MOST_STORED:
        return None
    return match_of(as_constant, node, (node.op, node.args, node.kwargs), {"dtype": result.dtype})


def as_constant(op: str, args: Sequence[Any], options: dict[str, Any], *, dtype: torch.dtype) -> Tensor:
    name, device = op.split(".")[1], options.get("device") or "cpu"
    kept = tuple((key, arg) for key, arg in (options | {"dtype": dtype}).items() if key not in ("device", "pin_memory"))
    return constant(name, _compute, op, tuple(args), kept, device=device).clone()


def _compute(op: str, args: Sequence[Any], options: Sequence[tuple[str, Any]]) -> Any:
    return operators.call(op, args, dict(options))


@rule(aten("arange.default arange.start arange.start_step"))
def scale_whole_numbers(*bounds: Any, dtype: Any, device: Any, result_shape: Shape, result_dtype: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    require(result_dtype.is_floating_point or not any(isinstance(bound, float) for bound in bounds), "")
    places = torch.ops.aten.arange.start_step(0, result_shape[0], 1, device=device)
    places = places.to(torch.promote_types(result_dtype, torch.float32)) if result_dtype.is_floating_point else places
    places = places if type(step) is int and step == 1 else places * step
    result: Tensor = places if type(start) is int and start == 0 else places + start
    return result
