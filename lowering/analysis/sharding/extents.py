"""Exact products and quotients of sizes. Results are canonical, so equal ones compare equal, and have no hints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cache
from math import prod

from lowering.ir.expressions import Apply, Dim, Expr, Sym, Symbol, depends_on_data, parse, source

# From a sorted tuple of factors, each the source of a symbol or of some other function, to its coefficient.
Polynomial = dict[tuple[str, ...], int]
_MAX_TERMS, _MAX_POWER = 32, 4
_COMPUTABLE = ("Add", "Mul", "FloorDiv", "Pow", "Mod", "PythonMod", "Max", "Min")


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    terms: Counter[tuple[str, ...]] = Counter()
    for left, x in a.items():
        for right, y in b.items():
            terms[tuple(sorted(left + right))] += x * y
    return {factors: count for factors, count in terms.items() if count}


def _expand(tree: Expr) -> Polynomial:
    match tree:
        case int():
            return {(): tree} if tree else {}
        case Apply("Add", args):
            terms: Counter[tuple[str, ...]] = Counter()
            for arg in args:
                terms.update(_expand(arg))
            return {factors: count for factors, count in terms.items() if count}
        case Apply("Pow", (base, int(power))) if 0 < power <= _MAX_POWER:
            return _expand(Apply("Mul", (base,) * power))
        case Apply("Mul", args):
            result: Polynomial = {(): 1}
            for arg in args:
                result = _times(result, _expand(arg))
                if len(result) > _MAX_TERMS or any(len(factors) > _MAX_TERMS for factors in result):
                    break
            else:
                return result
    return {(source(tree),): 1}


@cache
def _polynomial(size: Dim) -> Polynomial:
    return _expand(size.tree if isinstance(size, Sym) else size)


def _size(polynomial: Polynomial) -> Dim:
    def joined(function: str, args: list[Expr]) -> Expr:
        return args[0] if len(args) == 1 else Apply(function, tuple(args))

    if not any(polynomial):
        return polynomial.get((), 0)
    terms = [
        joined("Mul", [*map(parse, factors)] if count == 1 and factors else [count, *map(parse, factors)])
        for factors, count in sorted(polynomial.items(), reverse=True)
    ]
    return Sym(source(joined("Add", terms)))


def product(sizes: Iterable[Dim]) -> Dim:
    return _product(tuple(sizes))


@cache
def _product(sizes: tuple[Dim, ...]) -> Dim:
    result: Polynomial = {(): prod(size for size in sizes if isinstance(size, int))}
    for size in sizes:
        if isinstance(size, Sym):
            result = _times(result, _polynomial(size))
    return _size(result)


def same(a: Dim, b: Dim) -> bool:
    return a == b or _polynomial(a) == _polynomial(b)


@cache
def quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if that is whole for every input, as far as the two expressions show."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if a > 0 and b > 0 and a % b == 0 else None
    rest, divisor = dict(_polynomial(a)), _polynomial(b)
    if not rest or not divisor:
        return None
    result: Polynomial = {}
    lead = _leading(divisor)
    while rest:
        top = _leading(rest)
        if Counter(lead) - Counter(top) or rest[top] % divisor[lead]:
            return None
        factors = tuple(sorted((Counter(top) - Counter(lead)).elements()))
        result[factors] = rest[top] // divisor[lead]
        for term, count in _times({factors: result[factors]}, divisor).items():
            rest[term] = rest.get(term, 0) - count
        rest = {term: count for term, count in rest.items() if count}
    return _size(result)


def _leading(polynomial: Polynomial) -> tuple[str, ...]:
    return max(polynomial, key=lambda factors: (len(factors), factors))


def predecessor(size: Dim) -> Dim:
    return Sym(source(Apply("Add", (size.tree, -1)))) if isinstance(size, Sym) else size - 1


def rounded_up(size: Sym, count: int) -> Sym:
    """`ceil(size / count)`."""
    return Sym(source(Apply("FloorDiv", (Apply("Add", (size.tree, count - 1)), count))))


@cache
def follows_from_inputs(size: Dim) -> bool:
    """Whether every rank can compute the size from the shapes of the program's inputs."""

    def computable(tree: Expr) -> bool:
        if isinstance(tree, Apply):
            return tree.function in _COMPUTABLE and all(map(computable, tree.args))
        return not depends_on_data(tree.name) if isinstance(tree, Symbol) else isinstance(tree, int)

    return isinstance(size, int) or computable(size.tree)
