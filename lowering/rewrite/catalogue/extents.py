"""The lesser of two sizes, for a back end that can only add, multiply and divide them."""

from __future__ import annotations

from typing import Any

from lowering.bridge.recorder import is_certain
from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require


@rule("torch.sym_min")
def take_lesser_by_dividing(a: Any, b: Any) -> Any:
    a, b = (b, a) if type(a) is int else (a, b)
    require(type(b) is int and b > 0 and is_certain(a >= 0), "it is not of a size and a positive number")
    is_less = 1 // (a // b + 1)
    return a * is_less + b * (1 - is_less)
