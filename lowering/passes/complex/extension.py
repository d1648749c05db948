"""Complex rules that are not ours: from `--import`, or from the entry points of installed packages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lowering.passes.complex import rules, table  # noqa: F401  (ours come first, so that a clash is the plug-in's)
from lowering.support import plugins

F = TypeVar("F", bound=Callable[..., Any])


def complex_rule(*ops: Any) -> Callable[[F], F]:
    """Make a function the real form of ops, such as `torch.ops.mylib.rotate` or "mylib.rotate".

    It takes the op's arguments in order. Each complex tensor arrives as a `Complex`, and so does any other
    argument whose parameter is annotated `Complex`. It returns what the op does, with `Complex` for complex.
    """
    names = [str(op).removeprefix("torch.ops.").replace("::", ".") for op in ops]
    if not names or not all(all(map(str.isidentifier, name.split("."))) and "." in name for name in names):
        raise TypeError("complex_rule takes ops, as in @complex_rule(torch.ops.mylib.rotate)")

    def declare(function: F) -> F:
        table.rule(*names)(plugins.guard_rule(function))
        return function

    return declare


def load_installed() -> list[str]:
    return plugins.load_rules(plugins.COMPLEX_RULES)
