"""Rules of `legalize` that are not ours: from `--import`, or from the entry points of installed packages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lowering.rewrite import catalogue
from lowering.support import plugins

F = TypeVar("F", bound=Callable[..., Any])


def rule(*ops: Any) -> Callable[[F], F]:
    """Make a function say what ops equal, such as `torch.ops.mylib.swish` or "aten.gelu", in other torch ops.

    It takes the op's arguments in order, and returns what the op does. It may raise `CannotLower` to decline.
    """
    if not ops or not all("." in str(op).replace("::", ".") and " " not in str(op) for op in ops):
        raise TypeError("rule takes ops, as in @rule(torch.ops.mylib.swish)")

    def declare(function: F) -> F:
        catalogue.plugged_in.rule(*ops)(plugins.guard_rule(function))
        return function

    return declare
