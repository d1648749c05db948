"""The pure op that computes what an op writes."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from lowering.bridge import operators
from lowering.errors import CannotLower
from lowering.ir import ops

_IMPLIED_BY_OUT = frozenset(["dtype", "layout", "device", "pin_memory"])


@cache
def written_names(op: str) -> tuple[str, ...]:
    """The arguments that a registered op writes to."""
    found = None if op.startswith("higher_order.") else operators.find_overload(op)
    formals = operators.schema_of(found).arguments if found else ()
    return tuple(formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write)


@cache
def returned_names(op: str) -> tuple[str | None, ...]:
    """For each return, the written argument that it is, or None for a result of its own."""
    schema = operators.schema_of(operators.resolve(op))
    names = {_alias_set(formal): formal.name for formal in schema.arguments if formal.alias_info}
    return tuple(names.get(_alias_set(result)) if result.alias_info else None for result in schema.returns)


def _alias_set(formal: Any) -> str:
    return str(min(formal.alias_info.before_set, default=""))


def changes_only_metadata(op: str) -> bool:
    return torch.Tag.inplace_view in operators.resolve(op).tags


@cache
def counterpart(op: str) -> str | None:
    """By PyTorch's convention it returns the op's own results, then the new contents of what the op writes."""
    namespace, name, _ = op.split(".")
    own = operators.schema_of(operators.resolve(op))
    wanted = _types_by_name(own)
    implied = _IMPLIED_BY_OUT - wanted.keys() if any(formal.is_out for formal in own.arguments) else set()
    for candidate in ops.pure_names(name):
        packet: Any = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in (getattr(packet, form) for form in packet.overloads()) if packet else ():
            schema = operators.schema_of(overload)
            formals = {key: spelling for key, spelling in _types_by_name(schema).items() if key not in implied}
            if not schema.is_mutable and formals == wanted:
                return str(overload)
    return None


def _types_by_name(schema: Any) -> dict[str, str]:
    """Their order may differ, as between `polygamma_(self, n)` and `polygamma(n, self)`."""
    formals = (formal for formal in schema.arguments if not formal.is_out and formal.name != "memory_format")
    return {formal.name: str(formal.type) for formal in formals}


def _complete_arguments(op: str, given: dict[str, Any]) -> dict[str, Any]:
    """Add the op's own defaults, which its counterpart may lack, and what a factory takes from its `out`."""
    formals = operators.schema_of(operators.resolve(op)).arguments
    names = {formal.name for formal in formals}
    defaults = {formal.name: formal.default_value for formal in formals if not formal.kwarg_only}
    if isinstance(out := given.get("out"), torch.Tensor):
        defaults |= {name: getattr(out, name) for name in ("dtype", "device") if name not in names}
    if "generator" in names:
        defaults["generator"] = None
    return defaults | given


def compute_purely(op: str, given: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """A rule: the op's own results, and the new contents of each tensor that it writes."""
    pure = counterpart(op)
    if pure is None:
        raise CannotLower("PyTorch has no functional form of it")
    function, given = operators.resolve(pure), _complete_arguments(op, given)
    formals = operators.schema_of(function).arguments
    args = [given.get(formal.name, formal.default_value) for formal in formals if not formal.kwarg_only]
    keywords = [formal.name for formal in formals if formal.kwarg_only]
    results = function(*args, **{name: given[name] for name in keywords if name in given})
    results = list(results) if len(operators.schema_of(function).returns) > 1 else [results]
    own = returned_names(op).count(None)
    contents = []
    for name, new in zip(written_names(op), results[own:], strict=True):
        old: Any = given.get(name)
        if old is not None:
            pairs = zip(old, new, strict=True) if isinstance(old, tuple) else [(old, new)]
            contents += [now.to(was.dtype) for was, now in pairs]
    return results[:own], contents
