"""Symbolic sizes and the values that carry them: read symbols off shapes, and emit nodes that compute a size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from lowering.errors import BadInput, CannotLower
from lowering.ir.expressions import Apply, Expr, Number, Sym, Symbol, evaluate, show, source, symbols_of
from lowering.ir.graph import Arg, Graph, Node, Value
from lowering.ir.subgraphs import capture
from lowering.ir.types import ScalarType, TensorType, Type, sizes_in

# The function of an expression: the op that computes it, and the kind of its result ("" for the operands').
_OPS = {
    "Add": ("_operator.add", ""), "Mul": ("_operator.mul", ""), "Max": ("torch.sym_max", ""),
    "Min": ("torch.sym_min", ""), "ToFloat": ("torch.sym_float", "float"), "TruncToInt": ("math.trunc", "int"),
    "OpaqueUnaryFn_sqrt": ("torch.sym_sqrt", "float"), "Not": ("torch.sym_not", "bool"),
    "And": ("_operator.and_", "bool"), "Or": ("_operator.or_", "bool"),
    "Equality": ("_operator.eq", "bool"), "Unequality": ("_operator.ne", "bool"),
    "GreaterThan": ("_operator.ge", "bool"), "LessThan": ("_operator.le", "bool"),
    "StrictGreaterThan": ("_operator.gt", "bool"), "StrictLessThan": ("_operator.lt", "bool"),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], ("_operator.floordiv", "")),
    **dict.fromkeys(["Mod", "PythonMod"], ("_operator.mod", "")),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], ("_operator.pow", "")),
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], ("_operator.truediv", "float")),
}  # fmt: skip


class Sizes:
    """Sizes that follow from a graph's inputs are computed once, at its start; others where they are needed."""

    def __init__(self) -> None:
        self._at_start: dict[tuple[Graph, str], Value] = {}
        self._offered: dict[Graph, dict[str, tuple[Value, int | None]]] = {}

    def value(self, size: Sym | Number, before: Node, near: Sequence[Value] = ()) -> Arg:
        """A value equal to `size`, usable at `before`. `near` are values there that may carry it in their types."""
        if not isinstance(size, Sym):
            return size
        graph = before.graph
        assert graph is not None
        found = self._build(size.tree, graph, None, self._inputs_of(graph))
        if found is None:
            found = self._build(size.tree, graph, before, _offered_by(near) | self._inputs_of(graph))
        if found is None and graph.owner is not None:
            found = capture(graph, self.value(size, graph.owner, graph.owner.operands))
        if found is None:
            raise CannotLower(f"the size {show(size.tree)} cannot be computed from the values at hand")
        return found

    def _inputs_of(self, graph: Graph) -> dict[str, tuple[Value, int | None]]:
        offered = self._offered.get(graph)
        if offered is None or not all(value.is_defined for value, _ in offered.values()):
            offered = self._offered[graph] = _offered_by(graph.inputs)
        return offered

    def _build(self, tree: Expr, graph: Graph, before: Node | None, offered: dict[str, Any]) -> Arg:
        """With no `before`, each node goes right after its operands, at the start of the graph."""
        if not symbols_of(tree):
            return evaluate(tree, {})
        key = show(tree)
        if (known := self._at_start.get((graph, key))) and known.producer and known.producer.graph:
            return known
        if key in offered:
            carrier, dim = offered[key]
            if dim is None:
                return carrier
            size_type = ScalarType("int", carrier.tensor.shape[dim])
            like = before or (graph.first if len(graph) else None)
            node = graph.add("aten.sym_size.int", {"self": carrier, "dim": dim}, size_type, before=before, like=like)
        elif isinstance(tree, Symbol):
            solved = _solve(tree, offered)
            return None if solved is None else self._build(solved, graph, before, offered)
        elif isinstance(tree, Apply) and tree.function in _OPS:
            if len(tree.args) > 2:
                tree = reduce(lambda a, b, name=tree.function: Apply(name, (a, b)), tree.args)  # type: ignore[misc]
            assert isinstance(tree, Apply)
            operands = [self._build(arg, graph, before, offered) for arg in tree.args]
            if any(operand is None for operand in operands):
                return None
            node = _add(graph, tree, operands, before)
        else:
            return None
        if before is None:
            self._at_start[graph, key] = node.result
            _hoist(graph, node)
        return node.result


def _offered_by(values: Sequence[Value]) -> dict[str, tuple[Value, int | None]]:
    offered: dict[str, tuple[Value, int | None]] = {}
    for value in values:
        if isinstance(value.type, ScalarType) and isinstance(value.type.value, Sym):
            offered[str(value.type.value)] = value, None
        elif isinstance(value.type, TensorType):
            for dim, size in enumerate(value.type.shape):
                if isinstance(size, Sym):
                    offered.setdefault(str(size), (value, dim))
    return offered


def bind_sizes(pairs: Iterable[tuple[Type, Sequence[int] | None]]) -> dict[str, int]:
    """Read symbols off types, each with its actual shape (one entry for a number), or None for the sample's."""
    bindings: dict[str, int] = {}
    for value_type, actual in pairs:
        for position, size in enumerate(sizes_in(value_type)):
            if isinstance(size, Sym) and (line := _as_line(size)):
                name, slope, offset = line
                if (number := size.hint if actual is None else actual[position]) is not None:
                    bindings.setdefault(name, (int(number) - offset) // slope)
    return bindings


def _as_line(size: Sym) -> tuple[str, int, int] | None:
    """The symbol, slope and offset of a size that is `a*s + b`, the only form that an input's can have."""
    if len(size.symbols) != 1 or not _is_linear(size.tree):
        return None
    (name,) = size.symbols
    offset = int(size.evaluate({name: 0}))
    slope = int(size.evaluate({name: 1})) - offset
    return (name, slope, offset) if slope and size.evaluate({name: 2}) == 2 * slope + offset else None


def _solve(symbol: Symbol, offered: dict[str, tuple[Value, int | None]]) -> Expr | None:
    for value, dim in offered.values():
        size = None if dim is None else value.tensor.shape[dim]
        if isinstance(size, Sym) and (line := _as_line(size)) and line[0] == symbol.name:
            return Apply("FloorDiv", (Apply("Add", (size.tree, -line[2])), line[1]))
    return None


def _is_linear(tree: Expr) -> bool:
    return not isinstance(tree, Apply) or (tree.function in ("Add", "Mul") and all(map(_is_linear, tree.args)))


def _add(graph: Graph, tree: Apply, operands: list[Arg], before: Node | None) -> Node:
    op, kind = _OPS[tree.function]
    types: list[Any] = [operand.type for operand in operands if type(operand) is Value]
    hints = [operand.type.value.hint if type(operand) is Value else operand for operand in operands]  # type: ignore[union-attr]
    try:
        hint = None if None in hints else evaluate(Apply(tree.function, tuple(hints)), {})
    except BadInput:
        hint = None
    is_float = any(scalar.kind == "float" for scalar in types) or float in map(type, operands)
    result = ScalarType(kind or ("float" if is_float else "int"), Sym(source(tree), hint))  # type: ignore[arg-type]
    like = before or (graph.first if len(graph) else None)
    return graph.add(op, dict(zip("ab", operands, strict=False)), result, before=before, like=like)


def _hoist(graph: Graph, node: Node) -> None:
    waiting = {value.producer for value in node.operands} - {None}
    position = graph.first
    while waiting:
        waiting.discard(position)
        position = position.next
    graph.insert(node, position)
