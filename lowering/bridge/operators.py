"""From an op's name to something callable, through the operator registry alone."""

from __future__ import annotations

import contextlib
import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace

from lowering.errors import CannotLower

Overload = OpOverload
Packet = OpOverloadPacket

_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_ xor lshift rshift"
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in "not int float ite max min sqrt".split()},
    "torch._sym_sqrt": torch.sym_sqrt,
}
# These reach files, the network, devices or the Python interpreter.
_NEVER_RUN = (
    "aten.from_file.", "aten.save.", "aten.load.", "debugprims.", "c10d", "_c10d", "_dtensor.", "symm_mem.",
    "profiler.", "prim.", "inductor.", "streams.", "cuda.", "export.", "higher_order.",
)  # fmt: skip
_REGISTERED_BY = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed", "torchao": "torchao"}
_resolved: dict[str, Callable[..., Any]] = dict(_ON_NUMBERS)


class Unavailable(CannotLower):
    """An op that this process cannot, or will not, call."""


def resolve(op: str) -> Any:
    """The callable for "aten.add.Tensor"."""
    if op not in _resolved:
        _resolved[op] = _look_up(op)
    return _resolved[op]


def _look_up(op: str) -> OpOverload:
    if op.startswith(_NEVER_RUN):
        raise Unavailable(f"{op} is never run: it can reach outside the program")
    parts = op.split(".")
    if len(parts) == 3 and not parts[0].startswith("__"):
        namespace, name, overload = parts
        if namespace in _REGISTERED_BY:
            with contextlib.suppress(ImportError):
                importlib.import_module(_REGISTERED_BY[namespace])
        space = getattr(torch.ops, namespace, None)
        packet = getattr(space, name, None) if isinstance(space, _OpNamespace) else None
        if isinstance(packet, OpOverloadPacket) and overload in packet.overloads():
            return getattr(packet, overload)  # type: ignore[no-any-return]
    raise Unavailable(f"{op} is not a registered operator", hint="--import MODULE loads the module that defines it")


def schema_of(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines the op by other ops, so that `op.decompose` works."""
    return bool(op._can_decompose())


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own definition of an op in terms of others, if it has one."""
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)
