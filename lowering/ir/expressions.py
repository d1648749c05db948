"""Symbolic sizes. The file spells them as SymPy source; here they are parsed against an allow-list."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

from lowering.archive import limits
from lowering.errors import BadInput

Number = int | float | bool


class Symbol(NamedTuple):
    name: str
    assumptions: tuple[tuple[str, bool], ...] = ()


class Apply(NamedTuple):
    function: str
    args: tuple[Any, ...]  # of Expr


Expr = Symbol | Apply | Number


@dataclass(frozen=True, slots=True)
class Sym:
    """An expression, and its value at the export's sample inputs if it does not depend on data."""

    text: str
    hint: Number | None = None

    @property
    def tree(self) -> Expr:
        return parse(self.text)

    @property
    def symbols(self) -> frozenset[str]:
        return _symbols_of_text(self.text)

    @property
    def name(self) -> str | None:
        """The symbol's name, if the expression is a bare symbol."""
        tree = self.tree
        return tree.name if isinstance(tree, Symbol) else None

    def evaluate(self, bindings: Mapping[str, Number]) -> Number:
        return evaluate(self.tree, bindings)

    def substitute(self, bindings: Mapping[str, Expr]) -> Sym | Number:
        if self.symbols.isdisjoint(bindings):
            return self
        return of_tree(_substitute(self.tree, bindings), self.hint)

    def __str__(self) -> str:
        return show(self.tree)


Dim = int | Sym


def depends_on_data(symbol: str) -> bool:
    """Whether a symbol is unbacked: known only once a tensor's values have been read."""
    return symbol.startswith(("u", "zuf"))


def _check_bits(number: Number) -> Number:
    if isinstance(number, int) and number.bit_length() > limits.INTEGER_BITS:
        raise OverflowError("the number is too large")
    if isinstance(number, complex):
        raise ValueError("the number is not real")
    return number


def _power(base: Number, exponent: Number) -> Number:
    if abs(exponent) * (max(base.bit_length() - 1, 1) if isinstance(base, int) else 1) > limits.INTEGER_BITS:
        raise OverflowError("the exponent is too large")
    return _check_bits(base**exponent)


def _round(number: Number, digits: int | None = None) -> Number:
    if digits and abs(digits) > limits.INTEGER_BITS:
        raise OverflowError("the number of digits is too large")
    return round(number, digits)


def _is_dense(*flat: int) -> int:
    rank, expected = len(flat) // 2, 1
    for stride, size in sorted(zip(flat[rank:], flat[:rank], strict=True)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


def _all_of(names: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: reduce(lambda a, b: _check_bits(a * b), (1, *factors)),
    "Max": max,
    "Min": min,
    "Abs": abs,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Xor": lambda *terms: sum(map(bool, terms)) % 2 == 1,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "CeilDiv": lambda a, b: -(-a // b),
    "ModularIndexing": lambda a, b, c: a // b % c,
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *pairs: [value for value, condition in pairs if condition][0],
    "LShift": lambda a, b: _check_bits(a * _power(2, b)),
    "RShift": operator.rshift,
    "TruncToFloat": lambda a: float(math.trunc(a)),
    "TruncToInt": math.trunc,
    "ToFloat": float,
    "Identity": lambda a: a,
    "IsNonOverlappingAndDenseIndicator": _is_dense,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
    **_all_of("Where ITE", lambda condition, a, b: a if condition else b),
    **_all_of("Equality Eq", operator.eq),
    **_all_of("Unequality Ne", operator.ne),
    **_all_of("FloorDiv CleanDiv", operator.floordiv),
    **_all_of("Mod PythonMod", operator.mod),
    **_all_of("Pow PowByNatural FloatPow", _power),
    **_all_of("Rational FloatTrueDiv IntTrueDiv", operator.truediv),
    **_all_of("floor FloorToInt", math.floor),
    **_all_of("ceiling CeilToInt", math.ceil),
    **_all_of("RoundToInt RoundDecimal", _round),
    **{
        f"OpaqueUnaryFn_{name}": getattr(math, name)
        for name in "sqrt cos cosh sin sinh tan tanh asin asinh acos atan exp log log2".split()
    },
}
_NAMED: dict[str, Number] = {"true": True, "false": False, "oo": math.inf, "int_oo": math.inf, "nan": math.nan}
_SYMBOL_NAME = re.compile(r"[a-z]{1,8}[0-9]{1,9}")
_DECIMAL = re.compile(r"[-+]?[0-9]{1,400}\.?[0-9]{0,400}(e[-+]?[0-9]{1,3})?")
_ASSUMPTIONS = frozenset(["integer", "positive", "nonnegative", "negative", "real", "finite", "nonzero"])
_DIVISIONS = frozenset(["FloorDiv", "CleanDiv", "CeilDiv", "Mod", "PythonMod", "ModularIndexing"])
_INFIX = {
    ast.Add: "Add", ast.Mult: "Mul", ast.FloorDiv: "FloorDiv", ast.Mod: "Mod", ast.Pow: "Pow",
    ast.Lt: "StrictLessThan", ast.LtE: "LessThan", ast.Gt: "StrictGreaterThan", ast.GtE: "GreaterThan",
    ast.BitAnd: "And", ast.BitOr: "Or",
}  # fmt: skip


@cache
def parse(text: str) -> Expr:
    """Read an expression as `sympy.srepr` writes it, or as `str` does in the keys of range constraints."""
    try:
        if len(text) > limits.EXPRESSION_CHARS:
            raise ValueError(f"it is over {limits.EXPRESSION_CHARS} characters long")
        tree = _read(ast.parse(text, mode="eval").body, 0)
        _count_terms(tree)
        return tree
    except (ValueError, OverflowError, SyntaxError, RecursionError, MemoryError) as error:
        cause = error if isinstance(error, ValueError | OverflowError) else "it is not an expression"
        raise BadInput(f"the shape expression {text[:80]!r} is not allowed: {cause}") from error


def _read(node: ast.expr, depth: int, is_piece: bool = False) -> Expr:
    if depth > limits.NESTING:
        raise ValueError(f"it is nested more than {limits.NESTING} deep")
    match node:
        case ast.Constant(value=int() | float() as number):
            return _check_bits(number)
        case ast.Name(id=name) if name in _NAMED:
            return _NAMED[name]
        case ast.Name(id=name) if _SYMBOL_NAME.fullmatch(name):
            return Symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _read(operand, depth + 1)
            return -inner if isinstance(inner, int | float) else Apply("Mul", (-1, inner))
        case ast.BinOp(left=left, op=ast.Sub(), right=right):
            return Apply("Add", (_read(left, depth + 1), Apply("Mul", (-1, _read(right, depth + 1)))))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _INFIX:
            return _apply(_INFIX[type(op)], [left, right], depth)
        case ast.Compare(left=left, ops=[relation], comparators=[right]) if type(relation) in _INFIX:
            return _apply(_INFIX[type(relation)], [left, right], depth)
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))], keywords=keywords):
            if _SYMBOL_NAME.fullmatch(name):
                return Symbol(name, tuple(map(_assumption, keywords)))
        case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str(digits))], keywords=keywords):
            if _DECIMAL.fullmatch(digits) and all(map(_is_precision, keywords)):
                return float(digits)
        case ast.Call(func=ast.Name(id="Integer"), args=[argument], keywords=[]):
            if type(whole := _read(argument, depth + 1)) is int:
                return whole
        case ast.Tuple(elts=[_, _] as pair) if is_piece:
            return _apply("ExprCondPair", pair, depth)
        case (
            ast.Call(func=ast.Name(id=name), args=args, keywords=[])
            # A function that torch.export.load does not know is saved again under its name alone.
            | ast.Call(
                func=ast.Call(func=ast.Name(id="Function"), args=[ast.Constant(value=str(name))], keywords=[]),
                args=args,
                keywords=[],
            )
        ) if name in FUNCTIONS:
            if name != "ExprCondPair" or is_piece:
                return _apply(name, args, depth)
    raise ValueError("it holds something other than numbers, symbols and known functions")


def _apply(function: str, args: list[ast.expr], depth: int) -> Apply:
    operands = tuple(_read(arg, depth + 1, function == "Piecewise") for arg in args)
    tree = Apply(function, operands)
    if function in _DIVISIONS and 0 in operands[1:]:
        raise ValueError("it divides by zero")
    if "Pow" in function or function in (
        "LShift",
        "RShift",
        "RoundDecimal",
    ):  # SymPy would compute a tower of constants at any cost
        try:
            evaluate(tree, dict.fromkeys(symbols_of(tree), 2))
        except BadInput as error:
            if isinstance(error.__cause__, OverflowError):
                raise ValueError(str(error.__cause__)) from error
    return tree


def _count_terms(tree: Expr) -> int:
    """How many terms SymPy could make of an expression by multiplying it out."""
    if not isinstance(tree, Apply):
        return 1
    counts = list(map(_count_terms, tree.args))
    count = sum(counts) if tree.function == "Add" else math.prod(counts) if tree.function == "Mul" else 1
    if "Pow" in tree.function and len(counts) == 2 and type(exponent := tree.args[1]) is int:
        count = math.comb(min(abs(exponent), limits.INTEGER_BITS) + counts[0] - 1, counts[0] - 1) if counts[0] else 1
    if count > limits.EXPRESSION_TERMS:
        raise ValueError(f"it multiplies out to over {limits.EXPRESSION_TERMS} terms")
    return count


def _assumption(keyword: ast.keyword) -> tuple[str, bool]:
    match keyword:
        case ast.keyword(arg=str(name), value=ast.Constant(value=bool(holds))) if name in _ASSUMPTIONS:
            return name, holds
    raise ValueError("a symbol has an unknown assumption")


def _is_precision(keyword: ast.keyword) -> bool:
    value = keyword.value.value if isinstance(keyword.value, ast.Constant) else None
    return keyword.arg == "precision" and isinstance(value, int) and 0 < value <= 256


def symbols_of(tree: Expr) -> frozenset[str]:
    if isinstance(tree, Apply):
        return frozenset().union(*map(symbols_of, tree.args))
    return frozenset([tree.name] if isinstance(tree, Symbol) else [])


@cache
def _symbols_of_text(text: str) -> frozenset[str]:
    return symbols_of(parse(text))


def _branches_of(tree: Apply) -> list[tuple[Expr, Expr]]:
    """The values that a choice is between, each with its condition. The first that holds decides."""
    if tree.function in ("Where", "ITE") and len(tree.args) == 3:
        return [(tree.args[1], tree.args[0]), (tree.args[2], True)]
    pairs = [arg.args for arg in tree.args if isinstance(arg, Apply) and arg.function == "ExprCondPair"]
    return [(pair[0], pair[1]) for pair in pairs if len(pair) == 2]


def evaluate(tree: Expr, bindings: Mapping[str, Number]) -> Number:
    """Compute an expression. Raises KeyError for a symbol that `bindings` lacks."""
    if isinstance(tree, Symbol):
        return bindings[tree.name]
    if not isinstance(tree, Apply):
        return tree
    for branch, condition in _branches_of(tree):  # one that is not taken may well divide by zero
        if evaluate(condition, bindings):
            return evaluate(branch, bindings)
    args = [evaluate(arg, bindings) for arg in tree.args]
    try:
        return _check_bits(FUNCTIONS[tree.function](*args))
    except (ArithmeticError, TypeError, ValueError, IndexError) as error:
        raise BadInput(f"the shape expression {show(tree)[:80]} cannot be computed: {error}") from error


def _substitute(tree: Expr, bindings: Mapping[str, Expr]) -> Expr:
    if isinstance(tree, Apply):
        return Apply(tree.function, tuple(_substitute(arg, bindings) for arg in tree.args))
    return bindings.get(tree.name, tree) if isinstance(tree, Symbol) else tree


def of_tree(tree: Expr, hint: Number | None) -> Sym | Number:
    """Wrap an expression, or compute it if it has no symbol."""
    return Sym(source(tree), hint) if symbols_of(tree) else evaluate(tree, {})


def multiply(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if a == 0 or b == 0:
        return 0
    factors: list[Expr] = []
    for tree in (size.tree if isinstance(size, Sym) else size for size in (a, b)):
        factors += tree.args if isinstance(tree, Apply) and tree.function == "Mul" else [tree]
    constant = math.prod(factor for factor in factors if isinstance(factor, int))
    factors = ([] if constant == 1 else [constant]) + [factor for factor in factors if not isinstance(factor, int)]
    first, second = (size.hint if isinstance(size, Sym) else size for size in (a, b))
    hint = None if first is None or second is None else first * second
    return Sym(source(factors[0] if len(factors) == 1 else Apply("Mul", tuple(factors))), hint)


def source(tree: Expr) -> str:
    """Spell an expression as the file does."""
    if isinstance(tree, Apply):
        return f"{tree.function}({', '.join(map(source, tree.args))})"
    if isinstance(tree, Symbol):
        return f"Symbol({tree.name!r}{''.join(f', {key}={holds}' for key, holds in tree.assumptions)})"
    if isinstance(tree, bool):
        return str(tree).lower()
    if isinstance(tree, int):
        return f"Integer({tree})"
    return f"Float('{tree!r}', precision=53)" if math.isfinite(tree) else str(tree).replace("inf", "oo")


_SIGNS = {
    "Add": (" + ", 2), "Mul": ("*", 3), "FloorDiv": ("//", 2.5), "Mod": ("%", 2.5), "PythonMod": ("%", 2.5),
    "Pow": ("**", 4), "Equality": (" == ", 1), "Unequality": (" != ", 1), "GreaterThan": (" >= ", 1),
    "LessThan": (" <= ", 1), "StrictGreaterThan": (" > ", 1), "StrictLessThan": (" < ", 1),
}  # fmt: skip


def show(tree: Expr, outer: float = 0) -> str:
    """Spell an expression for people."""
    if not isinstance(tree, Apply):
        return tree.name if isinstance(tree, Symbol) else str(tree)
    if tree.function not in _SIGNS:
        return f"{tree.function}({', '.join(map(show, tree.args))})"
    sign, binding = _SIGNS[tree.function]
    text = sign.join(show(arg, math.ceil(binding)) for arg in tree.args).replace("+ -", "- ")
    return f"({text})" if binding <= outer else text
