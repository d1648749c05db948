"""The IR's symbolic sizes as torch's, in an environment that can never specialise the program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from lowering.errors import BadInput, CannotLower
from lowering.ir.expressions import Apply, Expr, Number, Sym, Symbol, depends_on_data, show
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes

FRESH_FROM = 1_000_000  # the numbers of the data-dependent symbols that a trace makes
_WRAPPERS: dict[str, Any] = {
    "int": (torch.SymInt, int),
    "float": (torch.SymFloat, float),
    "bool": (torch.SymBool, bool),
}


class Specialises(CannotLower):
    """A rule asked a question about a size whose answer differs between the program's valid inputs."""


class Shapes(ShapeEnv):
    """Records no guards. A question that the ranges do not settle is an error, unless it is `trusted`."""

    def __init__(self, program: Program) -> None:
        super().__init__(assume_static_by_default=True, should_record_events=False)
        self.unbacked_symint_counter = self.unbacked_symfloat_counter = FRESH_FROM
        self._program = program
        self._examples = bind_sizes((value.type, None) for value in program.graph.inputs)
        self._symbols: dict[str, sympy.Symbol] = {}
        self._exprs: dict[str, Any] = {}
        self._texts: dict[Any, str] = {}
        self._trusting = False

    @contextlib.contextmanager
    def trusted(self) -> Iterator[None]:
        """Answer questions from the sample sizes. For PyTorch's own kernels, which work at any size."""
        before, self._trusting = self._trusting, True
        try:
            yield
        finally:
            self._trusting = before

    def evaluate_expr(
        self,
        orig_expr: Any,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **_: Any,
    ) -> Any:
        if orig_expr.is_number or orig_expr in (sympy.true, sympy.false):
            return orig_expr
        if self._trusting and isinstance(hint, bool):
            return sympy.true if hint else sympy.false
        known = self._maybe_evaluate_static(orig_expr)
        if known is not None:
            return known
        if fallback_value is not None:
            return fallback_value
        raise Specialises(f"it depends on the dynamic size in {orig_expr}")

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        return orig_expr is not sympy.false  # the kernel checks it again when the program runs

    def to_torch(self, number: Sym | Number, kind: str = "int") -> Any:
        if not isinstance(number, Sym):
            return number
        if number.text not in self._exprs:
            self._exprs[number.text] = expr = self._build(number.tree)
            self._texts.setdefault(expr, number.text)
        wrapper, python_type = _WRAPPERS[kind]
        expr = self._exprs[number.text]
        if not expr.free_symbols:
            return python_type(expr)
        return wrapper(SymNode(expr, self, python_type, number.hint))

    def from_torch(self, number: Any) -> Sym | Number:
        if isinstance(number, int | float):
            return number
        node = number.node
        if not (expr := node.expr).free_symbols:
            return node.pytype(expr)  # type: ignore[no-any-return]
        if expr not in self._texts:
            self._texts[expr] = sympy.srepr(expr)
        return Sym(self._texts[expr], None if node.hint is None else node.pytype(node.hint))

    def range_of(self, name: str) -> tuple[int | None, int | None]:
        """The range of a symbol that a trace made."""
        bounds = next(bounds for symbol, bounds in self.var_to_range.items() if symbol.name == name)
        low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (bounds.lower, bounds.upper))
        return low, high

    def _build(self, tree: Expr) -> Any:
        if isinstance(tree, Symbol):
            return self._symbols.get(tree.name) or self._declare(tree)
        if isinstance(tree, Apply):
            function = getattr(functions, tree.function, None) or getattr(sympy, tree.function, None)
            args = list(map(self._build, tree.args))
            try:
                return (function or sympy.functions.elementary.piecewise.ExprCondPair)(*args)
            except (ArithmeticError, TypeError, ValueError, AssertionError) as error:
                raise BadInput(f"the shape expression {show(tree)[:80]} cannot be computed: {error}") from error
        return sympy.sympify(tree, strict=True)

    def _declare(self, tree: Symbol) -> sympy.Symbol:
        symbol = self._symbols[tree.name] = sympy.Symbol(tree.name, **dict(tree.assumptions))
        low, high = self._program.ranges.get(tree.name, (None, None))
        if not depends_on_data(tree.name):
            example = self._examples.get(tree.name, max(low or 2, 2))
            low = max(low or 0, min(example, 2))  # as in export, a dynamic size counts as neither 0 nor 1
            examples = getattr(self, "backed_var_to_val", None)
            (self.var_to_val if examples is None else examples)[symbol] = sympy.Integer(example)
        if symbol.is_integer:
            self.var_to_range[symbol] = ValueRanges(-int_oo if low is None else low, int_oo if high is None else high)
        else:
            self.var_to_range[symbol] = ValueRanges.unknown()
        return symbol
