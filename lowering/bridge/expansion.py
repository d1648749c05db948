"""Inside a rule, stand in for ops by PyTorch's own definitions of them, to any depth."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowering.bridge import operators
from lowering.bridge.recorder import trusted
from lowering.errors import CannotLower

aten = torch.ops.aten
_DEPTH = 40
Definition = Callable[..., Any]
# Asked with an op, its arguments, and its result once that is known.
Question = Callable[[Any, Any, Any], bool]


class NoDefinition(CannotLower):
    """An op had to be expanded, and PyTorch does not define it by others."""


class Expansion(TorchDispatchMode):
    """Runs in place of each op the definition that `choose(op, args, kwargs, depth)` gives, and so for the ops in that.

    An op stays whole if it is given None, or if its definition returns NotImplemented.
    """

    def __init__(self, choose: Callable[[Any, Any, Any, int], Definition | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._choose, self._depth = choose, 0
        self.has_decomposed = self.reads_layout = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if definition := self._choose(func, args, kwargs, self._depth):
            self._depth += 1
            try:
                with self:
                    result = definition(*args, **kwargs)
            finally:
                self._depth -= 1
            self.has_decomposed = result is not NotImplemented
            if self.has_decomposed:
                return result
        self.reads_layout |= func is aten.as_strided.default
        return func(*args, **kwargs)


def expand(must_expand: Question, op: Any, args: Any, kwargs: Any) -> Any:
    """Call `op`, expanded until `must_expand` is false of every op that is left.

    An in-place op, or one with `out=`, becomes its functional form and a `copy_`.
    """
    with Expansion(partial(_choose_definition, must_expand)):
        return op(*args, **kwargs)


def has_autocast_rule(op: Any, device: str) -> bool:
    """Whether autocast changes the dtype in which the op runs."""
    key = {"cpu": "AutocastCPU"}.get(device, "AutocastCUDA")
    return isinstance(op, operators.Overload) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _choose_definition(must_expand: Question, op: Any, args: Any, kwargs: Any, depth: int) -> Definition | None:
    if op.namespace == "prim" or op is aten.lift_fresh.default:
        return None
    if op is torch.ops.prims.convert_element_type.default:
        return lambda x, dtype: aten._to_copy.default(x, dtype=dtype)
    if op.namespace == "prims":  # no back end has these
        raise NoDefinition("no real form")
    if not must_expand(op, (args, kwargs), None):
        result = op(*args, **kwargs)
        if not must_expand(op, (args, kwargs), result):
            return lambda *_, **__: result
    if depth > _DEPTH:
        raise NoDefinition("no real form")
    return lambda *_, **__: _define(op, args, kwargs)


def _define(op: Any, args: Any, kwargs: Any) -> Any:
    schema = operators.schema_of(op)
    namespace, name = getattr(torch.ops, op.namespace), op.overloadpacket.__name__
    if name.startswith("_foreach_"):
        return _define_by_entries(op, args, kwargs)
    if outs := [kwargs[formal.name] for formal in schema.arguments if formal.is_out]:
        inputs = {
            formal.name: kwargs[formal.name]
            for formal in schema.arguments
            if formal.name in kwargs and not formal.is_out
        }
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


def _define_by_entries(op: Any, args: Any, kwargs: Any) -> Any:
    """A `_foreach` op is the op of that name on each entry of its lists in turn."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    single = getattr(aten, "linalg_vector_norm" if name == "norm" else name, None)
    takes_value = name.startswith(("addcmul", "addcdiv")) and len(args) == 4
    if single is None or "out" in kwargs or (takes_value and isinstance(args[3], torch.Tensor)):
        raise NoDefinition("no real form")
    count = len(next(arg for arg in args if isinstance(arg, tuple | list)))
    results = []
    for entry in range(count):
        operands = [arg[entry] if isinstance(arg, tuple | list) else arg for arg in args]
        value = {"value": operands.pop()} if takes_value else {}
        results.append(single(*operands, **value, **kwargs))
    return results if operators.schema_of(op).returns else None
