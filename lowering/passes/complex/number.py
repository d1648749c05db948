"""A complex tensor, as rules see it: real tensors, with arithmetic that skips what is known to be zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Part = Any  # a real tensor, or a number; the number 0 is a part that is known to be zero


def is_zero(part: Part) -> bool:
    return isinstance(part, int | float) and part == 0


def plus(a: Part, b: Part) -> Part:
    return b if is_zero(a) else a if is_zero(b) else a + b


def minus(a: Part, b: Part) -> Part:
    return a if is_zero(b) else -b if is_zero(a) else a - b


def times(a: Part, b: Part) -> Part:
    if is_zero(a) or is_zero(b):
        return 0
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, int | float) and abs(factor) == 1:
            return other if factor == 1 else -other
    return a * b


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def broadcast(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """`expand`, only where needed, and without comparing dynamic sizes."""
    new = len(shape) - x.dim()
    kept = [
        size if _is_one(own) and not _is_one(size) else None for own, size in zip(x.shape, shape[new:], strict=True)
    ]
    if not new and all(size is None for size in kept):
        return x
    return x.expand([*shape[:new], *(-1 if size is None else size for size in kept)])


class Complex:
    """Made from planes, `Complex(re, im)`, or from pairs. The other form is computed only if it is read."""

    def __init__(self, re: Part, im: Part = 0) -> None:
        self._parts: tuple[Part, Part] | None = (re, im)
        self.stored: Tensor | None = None  # the pairs that it was made from
        self.is_conj = False  # whether the value is the conjugate of `stored`

    @classmethod
    def of_pairs(cls, pairs: Tensor, is_conj: bool = False) -> Complex:
        z = cls(0)
        z._parts, z.stored, z.is_conj = None, pairs, is_conj
        return z

    @classmethod
    def of(cls, x: Any) -> Complex:
        """From a real tensor, or any number."""
        if isinstance(x, Complex):
            return x
        return cls(x.real, x.imag) if isinstance(x, complex) else cls(int(x) if isinstance(x, bool) else x)

    @property
    def parts(self) -> tuple[Part, Part]:
        """The planes as they are: either may be a number, or not yet broadcast."""
        if self._parts is None:
            assert self.stored is not None
            im = self.stored.select(-1, 1)
            self._parts = self.stored.select(-1, 0), -im if self.is_conj else im
        return self._parts

    @property
    def _tensors(self) -> list[Tensor]:
        return [part for part in (self.parts if self.stored is None else [self.stored]) if isinstance(part, Tensor)]

    @property
    def is_number(self) -> bool:
        return not self._tensors

    @property
    def is_real(self) -> bool:
        return self.stored is None and is_zero(self.parts[1])

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.stored is not None:
            return tuple(self.stored.shape[:-1])
        shapes = sorted((tuple(tensor.shape) for tensor in self._tensors), key=len) or [()]
        short, long = (1,) * (len(shapes[-1]) - len(shapes[0])) + shapes[0], shapes[-1]
        return tuple(a if _is_one(b) else b for a, b in zip(short, long, strict=True))

    def dim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        """Of the parts."""
        return self._tensors[0].dtype

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    def _plane(self, part: Part) -> Any:
        if isinstance(part, Tensor):
            return broadcast(part, self.shape)
        return part if self.is_number else torch.full(self.shape, part, dtype=self.dtype, device=self.device)

    @property
    def re(self) -> Any:
        """A tensor of the full shape; a number only if the whole value is one."""
        return self._plane(self.parts[0])

    @property
    def im(self) -> Any:
        return self._plane(self.parts[1])

    @property
    def pairs(self) -> Tensor:
        """A real tensor with a last axis of 2."""
        if self.stored is not None and not self.is_conj:
            return self.stored
        return torch.stack([self.re, self.im], -1)

    def map(self, linear: Callable[[Tensor], Tensor]) -> Complex:
        """Apply a real linear function to each plane."""
        return Complex(*(0 if is_zero(part) else linear(self._plane(part)) for part in self.parts))

    def to(self, dtype: torch.dtype) -> Complex:
        """With parts of this real dtype."""
        if all(tensor.dtype == dtype for tensor in self._tensors):
            return self
        if self.stored is not None:
            return Complex.of_pairs(self.stored.to(dtype), self.is_conj)
        return Complex(*(part.to(dtype) if isinstance(part, Tensor) else part for part in self.parts))

    def conj(self) -> Complex:
        if self.stored is not None:
            return Complex.of_pairs(self.stored, not self.is_conj)
        return Complex(self.parts[0], -self.parts[1])

    def __neg__(self) -> Complex:
        return Complex(-self.parts[0], -self.parts[1])

    def __add__(self, other: Any) -> Complex:
        return Complex(*map(plus, self.parts, Complex.of(other).parts))

    def __sub__(self, other: Any) -> Complex:
        return Complex(*map(minus, self.parts, Complex.of(other).parts))

    def __rsub__(self, other: Any) -> Complex:
        return Complex.of(other) - self

    def __mul__(self, other: Any) -> Complex:
        other = Complex.of(other)
        if any(factor.is_number and all(map(is_zero, factor.parts)) for factor in (self, other)):
            (a, b), (c, d) = self.parts, other.parts  # a product with 0 keeps the shape, and any NaN
            return Complex(a * c - b * d, a * d + b * c)
        return bilinear(times, self, other)

    def __matmul__(self, other: Any) -> Complex:
        return product(torch.matmul, self, Complex.of(other))

    def __rmatmul__(self, other: Any) -> Complex:
        return Complex.of(other) @ self

    def __truediv__(self, other: Any) -> Complex:
        (a, b), (c, d) = self.parts, (other := Complex.of(other)).parts
        if is_zero(d):
            return Complex(0 if is_zero(a) and not is_zero(b) else a / c, 0 if is_zero(b) else b / c)
        if other.is_number:
            return self * (1 / complex(c, d))
        # Smith's method: scale by the divisor's larger part, so that nothing is squared.
        c, d = other.re, other.im
        swap = c.abs() < d.abs()
        large, small = torch.where(swap, d, c), torch.where(swap, c, d)
        ratio = torch.where(small == 0, small, small / large)
        scaled = self * Complex(torch.where(swap, ratio, 1.0), -torch.where(swap, 1.0, ratio))
        return scaled / Complex(large + small * ratio)

    def __rtruediv__(self, other: Any) -> Complex:
        return Complex.of(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def bilinear(multiply: Callable[[Part, Part], Part], x: Complex, y: Complex) -> Complex:
    """Extend a real bilinear function to complex operands."""

    def term(p: Part, q: Part) -> Part:
        return 0 if is_zero(p) or is_zero(q) else multiply(p, q)

    (a, b), (c, d) = x.parts, y.parts
    return Complex(minus(term(a, c), term(b, d)), plus(term(a, d), term(b, c)))


def product(multiply: Callable[[Tensor, Tensor], Tensor], x: Complex, y: Complex) -> Complex:
    """`bilinear`, for a function that needs whole tensors, such as a matrix product."""
    return bilinear(multiply, x.map(lambda plane: plane), y.map(lambda plane: plane))


def where(condition: Tensor, a: Any, b: Any) -> Complex:
    """Two parts that are both numbers take the dtype of the operand that holds a tensor."""
    a, b = Complex.of(a), Complex.of(b)
    dtype = (b if a.is_number else a).dtype

    def choose(p: Part, q: Part) -> Part:
        if not isinstance(p, Tensor) and not isinstance(q, Tensor):
            if is_zero(p) and is_zero(q):
                return 0
            p = torch.full((), p, dtype=dtype, device=condition.device)
        return torch.where(condition, p, q)

    return Complex(*map(choose, a.parts, b.parts))
