"""Shape guards: Python expressions over the inputs, such as `L['x'].size()[0] >= 7`.

Stock PyTorch executes them. Here they are parsed against an allow-list, and computed by walking the tree.
"""

from __future__ import annotations

import ast
import contextlib
import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from lowering.archive import limits
from lowering.errors import BadInput
from lowering.ir.expressions import FUNCTIONS
from lowering.ir.trees import Path, is_literal_key
from lowering.ir.types import TensorType

_MATH = "floor ceil trunc sqrt isnan isinf isfinite cos cosh sin sinh tan tanh asin acos atan exp log log2 gcd".split()
_CALLS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (min, max, abs, int, float, bool)},
    "round": FUNCTIONS["RoundDecimal"],
    **{prefix + name: getattr(math, name) for name in _MATH for prefix in ("math.", "torch._sym_")},
    **{"torch.sym_float": float, "torch.sym_int": int, "torch.sym_max": max, "torch.sym_min": min},
    **{"torch.sym_not": operator.not_, "torch.sym_sqrt": math.sqrt, "torch.sym_ite": FUNCTIONS["Where"]},
    "cast_symbool_to_symint_guardless": int,
    # Those that PyTorch's printer has no Python for, and leaves as SymPy spells them.
    **{name: FUNCTIONS[name] for name in ("IsNonOverlappingAndDenseIndicator", "ITE", "Where", "TruncToFloat")},
    **{name: function for name, function in FUNCTIONS.items() if name.startswith("OpaqueUnaryFn_")},
}
_NUMBERS = {"inf": math.inf, "math.inf": math.inf, "math.nan": math.nan}
_METHODS: dict[str, Callable[[TensorType], Any]] = {
    "size": lambda tensor: tensor.shape,
    "stride": lambda tensor: tensor.strides,
    "storage_offset": lambda tensor: tensor.offset,
    "dim": lambda tensor: tensor.rank,
    "numel": lambda tensor: tensor.numel,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: FUNCTIONS["Mul"], ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: FUNCTIONS["Pow"], ast.USub: operator.neg,
    ast.UAdd: operator.pos, ast.Not: operator.not_, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.LShift: FUNCTIONS["LShift"], ast.RShift: operator.rshift, ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
# PyTorch edits a guard as text, prints it anew, and pastes that between double quotes. So no key may hold a quote or
# be spelt in a way that printing would change, and outside the keys there may be no quote, escape or comment.
_KEY = re.compile(r"""(?<=[\[( ])'(?:[^'"\\]|\\[\\nrtxuU])*'(?=[\]),])""")
_UNSAFE_TEXT = re.compile(r"""['"\\#]|[^ -~\w]""")


@cache
def parse(guard: str) -> ast.expr:
    try:
        if len(guard) > limits.EXPRESSION_CHARS or _UNSAFE_TEXT.search(_KEY.sub(_drop_plain_key, guard)):
            raise ValueError("it is too long, or holds a quote, an escape or a comment")
        tree = ast.parse(guard.strip(), mode="eval").body
        _check(tree, 0)
        return tree
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        cause = error if isinstance(error, ValueError) else "it is not an expression"
        raise BadInput(f"the guard {guard[:80]!r} is not allowed: {cause}") from error


def _drop_plain_key(match: re.Match[str]) -> str:
    return "" if repr(ast.literal_eval(match[0])) == match[0] else match[0]


def _path_of(node: ast.expr) -> Path | None:
    """The keys of a reference to an input, such as `L['x'][0].field`."""
    match node:
        case ast.Name(id="L"):
            return ()
        case ast.Subscript(value=inner, slice=index):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                if is_literal_key(key := ast.literal_eval(index)):
                    return None if (path := _path_of(inner)) is None else (*path, key)
        case ast.Attribute(value=inner, attr=name) if not name.startswith("__"):
            return None if (path := _path_of(inner)) is None else (*path, name)
    return None


def _query(node: ast.expr) -> tuple[Path, str, int | None] | None:
    """What a node asks of an input: its path, a method or "" for the value itself, and an index."""
    match node:
        case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=int(index))):
            return (query[0], query[1], index) if (query := _query(call)) else None
        case ast.Call(func=ast.Attribute(value=inner, attr=method), args=[], keywords=[]) if method in _METHODS:
            return (path, method, None) if (path := _path_of(inner)) else None
    return (path, "", None) if (path := _path_of(node)) else None


def _operands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(op=op) | ast.UnaryOp(op=op) if type(op) in _OPERATORS:
            return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            return [left, *rest]
        case ast.BoolOp(values=values):
            return values
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return [test, body, orelse]
        case ast.Call(func=function, args=args, keywords=[]) if ast.unparse(function) in _CALLS:
            return args
        case ast.Constant(value=int() | float()):
            return []
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _NUMBERS:
            return []
    raise ValueError("it holds something other than sizes of inputs, numbers and known functions")


def _check(node: ast.expr, depth: int) -> None:
    if depth > limits.GUARD_NESTING:
        raise ValueError(f"it is nested more than {limits.GUARD_NESTING} deep")
    if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value.bit_length() > limits.INTEGER_BITS:
        raise ValueError("the number is too large")
    if not _query(node):
        for operand in _operands(node):
            _check(operand, depth + 1)


def paths_in(guard: str) -> list[Path]:
    def search(node: ast.expr) -> list[Path]:
        return [query[0]] if (query := _query(node)) else [path for child in _operands(node) for path in search(child)]

    return search(parse(guard))


def _answer(found: Any, method: str, index: int | None) -> Any:
    answer = _METHODS[method](found) if method else found
    if not isinstance(answer := answer if index is None else answer[index], int | float):
        raise TypeError("it is not a number")
    return answer


@contextlib.contextmanager
def _explain_misfit(guard: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise BadInput(f"the guard {guard[:80]!r} does not fit the program's inputs") from error


def holds(guard: str, lookup: Callable[[Path], Any]) -> bool:
    """Compute a guard. `lookup` gives an input's static `TensorType`, or its value if it is a number."""

    def compute(node: ast.expr) -> Any:
        if query := _query(node):
            return _answer(lookup(query[0]), *query[1:])
        operands = _operands(node)
        match node:
            case ast.BoolOp(op=op):
                return (all if isinstance(op, ast.And) else any)(map(compute, operands))
            case ast.IfExp():
                return compute(operands[1] if compute(operands[0]) else operands[2])
            case ast.Compare(ops=ops):
                sides = [compute(operand) for operand in operands]
                return all(_OPERATORS[type(op)](*sides[at : at + 2]) for at, op in enumerate(ops))
            case ast.BinOp(op=sign) | ast.UnaryOp(op=sign):
                return _OPERATORS[type(sign)](*map(compute, operands))
            case ast.Call(func=function):
                return _CALLS[ast.unparse(function)](*map(compute, operands))
        return node.value if isinstance(node, ast.Constant) else _NUMBERS[ast.unparse(node)]

    with _explain_misfit(guard), contextlib.suppress(ArithmeticError):
        return bool(compute(parse(guard)))
    return False


def rewrite(guard: str, change: Callable[[Path], Any]) -> str:
    """`change` maps an input's path to None (no change), its new flat position as a `range`, or its value."""

    def spell(path: Path, method: str, index: int | None) -> str | None:
        if (new := change(path)) is None:
            return None
        return spell_query(new.start, method, index) if isinstance(new, range) else repr(_answer(new, method, index))

    return guard if all(change(path) is None for path in paths_in(guard)) else respell(guard, spell)


def spell_query(position: int, method: str, index: int | None) -> str:
    return f"L['flat_args'][{position}]" + (f".{method}()" if method else "") + ("" if index is None else f"[{index}]")


def respell(guard: str, spell: Callable[[Path, str, int | None], str | None]) -> str:
    """`spell` gives new text, or None, for what the guard asks of an input: a method and an index, or its value."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if not isinstance(node, ast.expr) or not (query := _query(node)):
                return self.generic_visit(node)
            text = spell(*query)
            return node if text is None else ast.parse(text, mode="eval").body

    with _explain_misfit(guard):
        return ast.unparse(Rewriter().visit(ast.parse(guard.strip(), mode="eval")))
