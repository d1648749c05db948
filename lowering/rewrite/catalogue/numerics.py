"""What the element-wise rules share: a way to declare one for floats, and polynomials."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowering.rewrite.catalogue import rule
from lowering.rewrite.rules import require

F = TypeVar("F", bound=Callable[..., Any])


def float_rule(*ops: Any, is_fitted: bool = False) -> Callable[[F], F]:
    """`rule`, for `Tensor` parameters of one floating dtype. Other operands wait for the rules that promote them.

    Halves are computed in float32, as PyTorch's kernels do. A fitted rule has float32's accuracy, and declines float64.
    """

    def declare(function: F) -> F:
        is_tensor = [formal.annotation == "Tensor" for formal in inspect.signature(function).parameters.values()]

        @wraps(function)
        def on_floats(*args: Any, **kwargs: Any) -> Any:
            operands = [arg for arg, wanted in zip(args, is_tensor, strict=False) if wanted]
            require(are_alike(*operands) and operands[0].is_floating_point(), "")
            require(not is_fitted or operands[0].dtype != torch.float64, "its rule has only the accuracy of float32")
            return function(*(widen(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)

        rule(*ops)(on_floats)
        return function

    return declare


def are_alike(*operands: Any) -> bool:
    """Whether all are real tensors of one dtype."""
    return all(isinstance(x, Tensor) and x.dtype == operands[0].dtype and not x.is_complex() for x in operands)


def is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def widen(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def scalar(number: Any, like: Tensor) -> Tensor:
    return number if isinstance(number, Tensor) else torch.full((), number, dtype=like.dtype, device=like.device)


def choose(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """`where`, with one operand perhaps a number."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    return torch.where(condition, scalar(a, like), scalar(b, like))


def negate_where(condition: Tensor, x: Tensor) -> Tensor:
    return torch.where(condition, -x, x)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's method. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def series(x: Tensor, coefficient: Callable[[int], float], radius: float) -> Tensor:
    """A power series with shrinking terms, cut where it is exact to the dtype for |x| up to `radius`."""
    negligible = abs(coefficient(0)) * torch.finfo(x.dtype).eps / 4
    count = next(k for k in range(2, 64) if abs(coefficient(k)) * radius**k < negligible)
    return polynomial(x, [coefficient(k) for k in range(count)])


def fit(function: Callable[[Tensor], Tensor], low: float, high: float, degree: int) -> Callable[[Tensor], Tensor]:
    """The polynomial through a smooth function's float64 values at the Chebyshev points of an interval."""
    middle, radius = (low + high) / 2, (high - low) / 2
    powers = torch.arange(degree + 1, dtype=torch.float64, device="cpu")
    points = ((powers + 0.5) * math.pi / (degree + 1)).cos()
    coefficients = torch.linalg.solve(points[:, None] ** powers, function(middle + radius * points))
    # Rounded to a grid, so that the last bits of one machine's maths library do not reach the output.
    rounded = (coefficients * 2**30).round().div(2**30).tolist()
    return lambda x: polynomial(x * (1 / radius) - middle / radius, rounded)
