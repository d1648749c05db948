"""Give symbols their values, in the types of a program."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.ir.expressions import Apply, Expr, Number, Sym, Symbol, depends_on_data
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import ScalarType, TensorType, Type, expressions_in, map_expressions


class Symbols:
    """What is known of a program's symbols. `resolve` and `apply` write it into types."""

    def __init__(self, program: Program, sizes: Mapping[str, int] | None = None) -> None:
        self.bindings: dict[str, Expr] = dict(sizes or {})
        self._program = program
        self._examples = bind_sizes((value.type, None) for value in program.graph.inputs)
        self._numbers: dict[str, Number] = {}  # by an expression's text; long sums recur in many types

    def resolve(self, value: Value) -> None:
        if self.bindings and any(expressions_in(value.type)):
            value.type = map_expressions(value.type, self._substitute)

    def apply(self) -> None:
        for graph in self._program.graph.graphs() if self.bindings else ():
            for value in graph.values():
                self.resolve(value)

    def _substitute(self, size: Sym) -> Sym | Number:
        if size.text in self._numbers:
            return self._numbers[size.text]
        new = size.substitute(self.bindings)
        if not isinstance(new, Sym):
            self._numbers[size.text] = new
        elif new is not size:
            return Sym(new.text, new.evaluate(self._examples) if new.symbols <= self._examples.keys() else None)
        return new

    def learn(self, recorded: Type, actual: Type, among: set[str]) -> None:
        """Read the symbols in `among` off a value's recorded type and the type that it turned out to have."""
        for size, found in zip(_entries(recorded), _entries(actual), strict=False):
            if not isinstance(size, Sym) or len(size.symbols) != 1 or not size.symbols <= among:
                continue
            if size.name is not None:
                self.bindings.setdefault(size.name, found.tree if isinstance(found, Sym) else found)
            elif isinstance(found, bool):
                match size.tree:  # how export spells a bool that was read from a tensor
                    case Apply("Equality", (Symbol(name), 1)):
                        self.bindings.setdefault(name, int(found))
            elif isinstance(found, int):
                for name, number in bind_sizes([(ScalarType("int", size), [found])]).items():
                    self.bindings.setdefault(name, number)


def data_symbols(value_type: Type) -> set[str]:
    return {name for size in expressions_in(value_type) for name in size.symbols if depends_on_data(name)}


def _entries(value_type: Type) -> tuple[Sym | Number, ...]:
    if isinstance(value_type, TensorType):
        return (*value_type.shape, *value_type.strides, value_type.offset)
    return (value_type.value,) if isinstance(value_type, ScalarType) else ()
