"""Which parameters of a rule ask for a `Complex`."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

from lowering.passes.complex.number import Complex

# A rule's module may import these for the type checker only, or inside a function.
_USUAL_NAMES = {**vars(typing), "typing": typing, "Complex": Complex, "lowering": SimpleNamespace(Complex=Complex)}
_COMPOSITES = (typing.Union, UnionType, list, tuple, Sequence, Collection, Iterable)


def asks_for_complex(function: Callable[..., Any], parameter: inspect.Parameter) -> bool:
    """Each annotation is resolved alone, so that one which names an absent type does not spoil the others."""
    names = _USUAL_NAMES | getattr(inspect.unwrap(function), "__globals__", {})
    try:
        hints = typing.get_type_hints(SimpleNamespace(__annotations__={"hint": parameter.annotation}), names, {})
    except Exception:  # an annotation may be any expression, or any text
        return False
    return _admits_only_complex(hints["hint"])


def _admits_only_complex(hint: Any) -> bool:
    """None aside, and in sequences too. `Complex | Tensor` admits a real tensor, so that arrives as it is."""
    hint = getattr(hint, "__value__", hint)  # an alias made by the `type` statement
    if typing.get_origin(hint) in _COMPOSITES:
        members = [member for member in typing.get_args(hint) if member not in (NoneType, None, ...)]
        return bool(members) and all(map(_admits_only_complex, members))
    return hint is Complex
