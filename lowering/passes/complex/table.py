"""The table from op to rule, and the one wrapper that every rule is called through."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lowering.bridge import operators
from lowering.errors import CannotLower
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.passes.complex.number import Complex, broadcast, is_zero

F = TypeVar("F", bound=Callable[..., Any])

_PROMOTED = {"Complex", "Complex | None", "Sequence[Complex]", "list[Complex]"}


class Rule(NamedTuple):
    function: Callable[..., Any]
    promoted: Collection[int | str]  # the positions or names of the arguments that arrive as `Complex`
    always: bool


class Held(NamedTuple):
    """A complex value between rules: pairs, perhaps to be conjugated, or planes, where None is zero."""

    pairs: Any = None
    is_conj: bool = False
    re: Any = None
    im: Any = None


class Wanted(NamedTuple):
    """The type of a tensor that the op returns. A size that the op takes from data is None."""

    dtype: Any
    shape: tuple[Any, ...]
    is_used: bool = True


class Call(NamedTuple):
    op: Any
    dtype: torch.dtype  # the real dtype to compute in
    wanted: Sequence[Wanted | None]


_rules: dict[str, Rule] = {}
_call: ContextVar[Call] = ContextVar("call")
notes: ContextVar[list[str]] = ContextVar("notes")


def rule(*ops: Any, always: bool = False, promote: Collection[str] | None = None) -> Callable[[F], F]:
    """Register a function as the real form of ops, given as overloads, packets or names.

    It takes the op's arguments in schema order, with defaults filled in. A complex tensor arrives as a `Complex`.
    So does a real tensor or a number, cast to the result's precision, where the parameter is annotated `Complex`
    or its schema name is in `promote`. Results are cast and broadcast to the op's. With `always`, the rule is
    also used where no operand or result is complex.
    """

    def register(function: F) -> F:
        promoted: set[int | str] = set(promote or ())
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            if str(parameter.annotation).replace(f"{Complex.__module__}.", "") in _PROMOTED or (
                parameter.annotation is Complex
            ):
                promoted.add(parameter.name if parameter.kind is parameter.KEYWORD_ONLY else position)
        for op in map(str, ops):
            if op in _rules:
                raise ValueError(f"{op} already has a complex rule")
            _rules[op] = Rule(function, promoted, always)
        return function

    return register


def aten_ops(names: str) -> list[str]:
    return [f"aten.{name}" for name in names.split()]


def find(op: str) -> Rule | None:
    """An overload's own rule comes before its packet's."""
    return _rules.get(op) or _rules.get(op.rpartition(".")[0])


def current() -> Call:
    """In a rule, the call that it stands for."""
    return _call.get()


def note(text: str) -> None:
    """In a rule, add a line to the report."""
    notes.get([]).append(text)


def unpack(held: Held) -> Complex:
    if held.pairs is not None:
        return Complex.of_pairs(held.pairs, held.is_conj)
    return Complex(*(0 if part is None else part for part in (held.re, held.im)))


def _unpacked(arg: Any) -> Any:
    if type(arg) is Held:
        return unpack(arg)
    return [_unpacked(item) for item in arg] if isinstance(arg, tuple | list) else arg


def apply(name: str, given: dict[str, Any], wanted: Sequence[Wanted | None]) -> list[Any]:
    """What is traced for a node: its rule, from and to `Held` values. Returns the results, flat."""
    op, found = operators.resolve(name), find(name)
    assert found is not None
    given = {key: _unpacked(arg) for key, arg in given.items()}
    dtype = _precision(leaves_of(given), wanted)
    args, kwargs = [], {}
    for position, formal in enumerate(operators.schema_of(op).arguments):
        arg = given.get(formal.name, formal.default_value)
        if formal.name in found.promoted or (position in found.promoted and not formal.kwarg_only):
            arg = map_leaves(arg, lambda leaf: None if leaf is None else Complex.of(leaf).to(dtype))
        if formal.kwarg_only:
            kwargs[formal.name] = arg
        else:
            args.append(arg)
    token = _call.set(Call(op, dtype, wanted))
    try:
        results = [leaf for leaf in leaves_of(found.function(*args, **kwargs)) if leaf is not None]
    finally:
        _call.reset(token)
    return [_finish(result, kind) for result, kind in zip(results, wanted, strict=True)]


def _precision(operands: list[Any], wanted: Sequence[Wanted | None]) -> torch.dtype:
    if wanted and wanted[0] and (wanted[0].dtype.is_complex or wanted[0].dtype.is_floating_point):
        result: torch.dtype = wanted[0].dtype.to_real()
        return result
    inexact = [it for it in operands if isinstance(it, Complex | Tensor) and it.dtype.is_floating_point]
    # As in PyTorch's promotion, a tensor of no dimensions yields to the others.
    dtypes = [it.dtype for it in inexact if it.dim()] or [it.dtype for it in inexact] or [torch.float32]
    return reduce(torch.promote_types, dtypes)


def _finish(result: Any, wanted: Wanted | None) -> Any:
    if wanted is None:
        return result
    z = Complex.of(result)
    if any(isinstance(part, complex) or (isinstance(part, Tensor) and part.is_complex()) for part in z.parts):
        raise CannotLower("it has no real form with a complex value in that argument")
    shape = [own if size is None else size for own, size in zip(z.shape[::-1], wanted.shape[::-1], strict=False)]
    shape = [*wanted.shape[: len(wanted.shape) - len(shape)], *shape[::-1]]
    if z.dim() > len(wanted.shape) or any(
        type(own) is type(size) is int and own not in (1, size)
        for own, size in zip(z.shape[::-1], shape[::-1], strict=False)
    ):
        raise AssertionError(f"a complex rule gave the shape {z.shape} for {wanted.shape}")
    if not wanted.dtype.is_complex:
        plane = (z.re != 0) | (z.im != 0) if wanted.dtype == torch.bool and not z.is_real else z.re
        return broadcast(plane.to(wanted.dtype), shape)
    z = z.to(wanted.dtype.to_real())
    if z.stored is not None:
        return Held(broadcast(z.stored, (*shape, 2)), z.is_conj)
    re, im = (
        None if is_zero(part) else broadcast(getattr(z, key), shape)
        for part, key in zip(z.parts, ("re", "im"), strict=True)
    )
    return Held(re=re, im=im)
