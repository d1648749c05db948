"""The pure op that computes what an op writes."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from lowering.bridge import operators
from lowering.bridge.operators import Overload
from lowering.errors import CannotLower


@cache
def written_names(op: str) -> tuple[str, ...]:
    """The arguments that a registered op writes to."""
    found = operators.resolve(op)
    formals = operators.schema_of(found).arguments if isinstance(found, Overload) else ()
    return tuple(it.name for it in formals if it.alias_info and it.alias_info.is_write)


@cache
def returned_names(op: str) -> tuple[str | None, ...]:
    """For each return, the written argument that it is, or None for a result of its own."""
    schema = operators.schema_of(operators.resolve(op))
    names = {min(it.alias_info.before_set, default=""): it.name for it in schema.arguments if it.alias_info}
    return tuple(
        names.get(min(it.alias_info.before_set, default="")) if it.alias_info else None for it in schema.returns
    )


def changes_only_metadata(op: str) -> bool:
    return torch.Tag.inplace_view in operators.resolve(op).tags


@cache
def counterpart(op: str) -> str | None:
    """By PyTorch's convention it returns the op's own results, then the new contents of what the op writes."""
    namespace, name, _ = op.split(".")
    wanted = [(it.name, str(it.type)) for it in operators.schema_of(operators.resolve(op)).arguments if not it.is_out]
    stem = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    for candidate in (f"{stem}_functional", stem):
        packet: Any = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in (getattr(packet, it) for it in packet.overloads()) if packet else ():
            schema = operators.schema_of(overload)
            formals = [(it.name, str(it.type)) for it in schema.arguments if it.name != "memory_format"]
            if not schema.is_mutable and formals == [it for it in wanted if it[0] != "memory_format"]:
                return str(overload)
    return None


def purely(op: str, given: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """A rule: the op's own results, and the new contents of each tensor that it writes."""
    pure = counterpart(op)
    if pure is None:
        raise CannotLower("PyTorch has no functional form of it")
    function = operators.resolve(pure)
    formals = operators.schema_of(function).arguments
    args = [given.get(it.name, it.default_value) for it in formals if not it.kwarg_only]
    results = function(*args, **{it.name: given[it.name] for it in formals if it.kwarg_only and it.name in given})
    results = list(results) if len(operators.schema_of(function).returns) > 1 else [results]
    own = returned_names(op).count(None)
    contents = []
    for name, new in zip(written_names(op), results[own:], strict=True):
        old: Any = given.get(name)
        pairs = zip(old, new, strict=True) if isinstance(old, tuple) else [(old, new)] * (old is not None)
        contents += [now.to(was.dtype) for was, now in pairs]
    return results[:own], contents
