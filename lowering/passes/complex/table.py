"""The table from op to rule, and the one wrapper that every rule is called through."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lowering.bridge import operators
from lowering.errors import CannotLower
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.ops.lookup import RuleTable
from lowering.passes.complex.annotations import asks_for_complex
from lowering.passes.complex.number import Complex, broadcast, is_zero

F = TypeVar("F", bound=Callable[..., Any])


class Rule:
    def __init__(self, function: Callable[..., Any], promote: Collection[str], always: bool) -> None:
        self.function, self.always, self._promote = function, always, promote
        self._parameters = inspect.signature(function).parameters.values()

    @cached_property
    def promoted(self) -> set[int | str]:
        """The positions or names of the arguments that arrive as `Complex`. Late, since an alias may follow its use."""
        return {*self._promote} | {
            parameter.name if parameter.kind is parameter.KEYWORD_ONLY else position
            for position, parameter in enumerate(self._parameters)
            if asks_for_complex(self.function, parameter)
        }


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


_rules: RuleTable[Rule] = RuleTable("complex")
find = _rules.find
_call: ContextVar[Call] = ContextVar("call")


def rule(*ops: Any, always: bool = False, promote: Collection[str] = ()) -> Callable[[F], F]:
    """Register a function as the real form of ops, given as overloads, packets, names or families.

    It takes the op's arguments in schema order, with defaults filled in. A complex tensor arrives as a `Complex`.
    So does a real tensor or a number, cast to the result's precision, where the parameter is annotated `Complex`
    or its schema name is in `promote`. Results are cast and broadcast to the op's. With `always`, the rule is
    also used where no operand or result is complex.
    """

    def register(function: F) -> F:
        _rules.add(Rule(function, promote, always), *ops)
        return function

    return register


def current() -> Call:
    """In a rule, the call that it stands for."""
    return _call.get()


def unpack(held: Held) -> Complex:
    if held.pairs is not None:
        return Complex.of_pairs(held.pairs, held.is_conj)
    return Complex(*(0 if part is None else part for part in (held.re, held.im)))


def _unpack_all(arg: Any) -> Any:
    if type(arg) is Held:
        return unpack(arg)
    return [_unpack_all(item) for item in arg] if isinstance(arg, tuple | list) else arg


def apply(name: str, given: dict[str, Any], wanted: Sequence[Wanted | None]) -> list[Any]:
    """What is traced for a node: its rule, from and to `Held` values. Returns the results, flat."""
    op, found = operators.resolve(name), find(name)
    assert found is not None
    given = {key: _unpack_all(arg) for key, arg in given.items()}
    dtype = _choose_precision(leaves_of(given), wanted)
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
    return [_finish(result, like) for result, like in zip(results, wanted, strict=True)]


def _choose_precision(operands: list[Any], wanted: Sequence[Wanted | None]) -> torch.dtype:
    if wanted and wanted[0] and (wanted[0].dtype.is_complex or wanted[0].dtype.is_floating_point):
        result: torch.dtype = wanted[0].dtype.to_real()
        return result
    inexact = [arg for arg in operands if isinstance(arg, Complex | Tensor) and arg.dtype.is_floating_point]
    # As in PyTorch's promotion, a tensor of no dimensions yields to the others.
    dtypes = [arg.dtype for arg in inexact if arg.dim()] or [arg.dtype for arg in inexact] or [torch.float32]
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
