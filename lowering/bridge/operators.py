"""From an op's name to something callable, through the operator registry alone."""

from __future__ import annotations

import contextlib
import importlib
import logging
import math
import operator
import traceback
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace
from torch._subclasses.fake_tensor import UnsupportedOperatorException

from lowering.errors import CannotLower, first_line
from lowering.ir import targets

Overload = OpOverload

_MODULES = {"_operator": operator, "math": math, "torch": torch}
_REGISTERED_BY = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao",
    "lowering": "lowering.authoring.marker",
}
_resolved: dict[str, Callable[..., Any]] = {
    name: getattr(_MODULES[name.partition(".")[0]], name.partition(".")[2].lstrip("_")) for name in targets.ON_NUMBERS
}


class Unavailable(CannotLower):
    """An op that this process cannot, or will not, call."""


def resolve(op: str) -> Any:
    """The callable for "aten.add.Tensor"."""
    if op not in _resolved:
        _resolved[op] = _look_up(op)
    return _resolved[op]


def find_overload(op: str) -> OpOverload | None:
    """None for an op that is not registered here, or has no schema."""
    try:
        found = resolve(op)
    except Unavailable:
        return None
    return found if isinstance(found, Overload) else None


def call(op: str, args: Any, kwargs: Any) -> Any:
    """The op itself as a rule, for a `Tracer`."""
    return resolve(op)(*args, **kwargs)


def _look_up(op: str) -> OpOverload:
    if targets.reaches_outside(op):
        raise Unavailable(f"{op} is never run: it can reach outside the program")
    parts = op.split(".")
    if len(parts) == 3 and not parts[0].startswith("__"):
        namespace, name, overload = parts
        if namespace in _REGISTERED_BY:
            _import_quietly(_REGISTERED_BY[namespace])
        space = getattr(torch.ops, namespace, None)
        packet = getattr(space, name, None) if isinstance(space, _OpNamespace) else None
        if isinstance(packet, OpOverloadPacket) and overload in packet.overloads():
            return getattr(packet, overload)  # type: ignore[no-any-return]
    hint = "--import MODULE loads the module that defines it"
    if op.startswith("torch._functorch."):
        hint = "it comes from a transform of torch.func: call run_decompositions() on the program before saving it"
    raise Unavailable(f"{op} is not a registered operator", hint=hint)


@cache
def _import_quietly(module: str) -> None:
    """torchao reports on its optional extensions as it loads, which says nothing about the user's program."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.suppress(ImportError), warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)
    finally:
        logging.disable(level)


def is_refusal(error: Exception) -> bool:
    """Whether an error is how PyTorch's kernels refuse their operands, and not a slip in the code that called them."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_from_torch = frame.f_globals.get("__name__", "").startswith(("torch.", "torchao.", "lowering.bridge."))
    return isinstance(error, RuntimeError) or (isinstance(error, ValueError | IndexError) and is_from_torch)


def describe_refusal(error: Exception) -> str:
    if isinstance(error, UnsupportedOperatorException):  # whose text is only the op's name
        return f"PyTorch cannot trace {error.func}"
    return first_line(error)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines the op by other ops, so that `op.decompose` works."""
    return bool(op._can_decompose())


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own definition of an op in terms of others, if it has one."""
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)
