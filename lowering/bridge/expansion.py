"""Inside a rule, stand in for ops by PyTorch's own definitions of them, to any depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowering.bridge import operators
from lowering.bridge.recorder import trusted
from lowering.errors import CannotLower

aten = torch.ops.aten
_DEPTH = 40
# Asked with an op, its arguments, and its result once that is known.
Question = Callable[[Any, Any, Any], bool]


class NoDefinition(CannotLower):
    """An op had to be expanded, and PyTorch does not define it by others."""


def expand(must_expand: Question, op: Any, args: Any, kwargs: Any) -> Any:
    """Call `op`, expanded until `must_expand` is false of every op that is left.

    An in-place op, or one with `out=`, becomes its functional form and a `copy_`.
    """
    with _Expansion(must_expand):
        return op(*args, **kwargs)


def has_autocast_rule(op: Any, device: str) -> bool:
    """Whether autocast changes the dtype in which the op runs."""
    key = {"cpu": "AutocastCPU"}.get(device, "AutocastCUDA")
    return isinstance(op, operators.Overload) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


class _Expansion(TorchDispatchMode):
    def __init__(self, must_expand: Question) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._must_expand, self._depth = must_expand, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func is aten.lift_fresh.default:
            return func(*args, **kwargs)
        if func.namespace == "prims":  # no back end has these
            if func is not torch.ops.prims.convert_element_type.default:
                raise NoDefinition("no real form")
            func, args, kwargs = aten._to_copy.default, args[:1], {"dtype": args[1]}
        if not self._must_expand(func, (args, kwargs), None):
            result = func(*args, **kwargs)
            if not self._must_expand(func, (args, kwargs), result):
                return result
        if self._depth > _DEPTH:
            raise NoDefinition("no real form")
        self._depth += 1
        try:
            with self:
                return _define(func, args, kwargs)
        finally:
            self._depth -= 1


def _define(op: Any, args: Any, kwargs: Any) -> Any:
    schema = operators.schema_of(op)
    namespace, name = getattr(torch.ops, op.namespace), op.overloadpacket.__name__
    if outs := [kwargs[it.name] for it in schema.arguments if it.is_out]:
        inputs = {it.name: kwargs[it.name] for it in schema.arguments if it.name in kwargs and not it.is_out}
        results = op.overloadpacket(*args, **inputs)
        pairs = list(zip(outs, results if len(outs) > 1 else [results], strict=True))
        if any(out.shape != result.shape for out, result in pairs):
            raise CannotLower("it resizes its `out` argument")
        written = tuple(out.copy_(result) for out, result in pairs)
        return written if len(outs) > 1 else written[0]
    if schema.is_mutable and name.endswith("_"):
        functional = getattr(namespace, f"{name}functional", None) or getattr(namespace, name[:-1], None)
        if functional is None:
            raise NoDefinition("no real form")
        result = functional(*args, **kwargs)
        return result if torch.Tag.inplace_view in op.tags else args[0].copy_(result)
    result = NotImplemented
    if operators.is_composite(op):
        with trusted():
            result = op.decompose(*args, **kwargs)
    elif (definition := operators.decomposition_of(op)) is not None:
        result = definition(*args, **kwargs)
    if result is NotImplemented:
        raise NoDefinition("no real form")
    return result
