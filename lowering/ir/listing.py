"""A program as text for people. Two things that differ are never spelt alike, so `diff` can compare the text."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lowering.ir.expressions import Apply, Expr, Sym, Symbol, show
from lowering.ir.graph import Arg, Graph, Node, Opaque, Operator, Value, map_values, op_of
from lowering.ir.program import Program
from lowering.ir.types import CPU, Layout, ScalarType, TensorType, Type

INDENT = "  "
_COMMUTATIVE = ("Add", "Mul", "Max", "Min", "And", "Or", "Equality", "Unequality")
_NODE_FIELDS = ("name", "is_hop_single_tensor_return")

Abridge = Callable[[str, Any], str | None]  # short words for an annotation, given its key and its data


class Listing:
    """Spells types, nodes and annotations. `name` spells a value, and `symbol` a dynamic size's symbol."""

    def __init__(self, name: Callable[[Value], str], symbol: Callable[[str], str] = str) -> None:
        self.name, self._symbol = name, symbol
        self._types: dict[int, tuple[Type, str]] = {}  # by identity, since hashing a type is slow

    def with_names(self, name: Callable[[Value], str]) -> Listing:
        other = Listing(name, self._symbol)
        other._types = self._types
        return other

    def expression(self, tree: Expr) -> str:
        return show(self._renamed(tree))

    def _renamed(self, tree: Expr) -> Expr:
        if not isinstance(tree, Apply):
            return Symbol(self._symbol(tree.name)) if isinstance(tree, Symbol) else tree
        args = list(map(self._renamed, tree.args))
        if tree.function in _COMMUTATIVE:  # SymPy orders these by the names of their symbols
            is_product = tree.function == "Mul"
            args.sort(
                key=lambda arg: (isinstance(arg, int | float) != is_product, show(arg).startswith("-"), show(arg))
            )
        return Apply(tree.function, tuple(args))

    def size(self, size: Any) -> str:
        return self.expression(size.tree) if type(size) is Sym else str(size)

    def type(self, kind: Type) -> str:
        """Strides and the sizes at the sample inputs are left out: they follow from the inputs."""
        if (known := self._types.get(id(kind))) is None:
            known = self._types[id(kind)] = kind, self._spell_type(kind)
        return known[1]

    def _spell_type(self, kind: Type) -> str:
        if isinstance(kind, ScalarType):
            return f"{kind.kind}({self.size(kind.value)})"
        if not isinstance(kind, TensorType):
            return str(kind)
        words = [f"{kind.dtype}[{', '.join(map(self.size, kind.shape))}]"]
        words += [str(it) for it in (kind.device, kind.layout) if it not in (CPU, Layout.strided)]
        return " ".join([*words, kind.unknown.decode()] if kind.unknown else words)

    def stored_type(self, kind: Type) -> str:
        """The type of an input or weight, with its strides unless it is contiguous."""
        if not isinstance(kind, TensorType) or kind.is_contiguous:
            return self.type(kind)
        return f"{self.type(kind)} strides [{', '.join(map(self.size, kind.strides))}]"

    def arg(self, arg: Arg) -> str:
        kind = type(arg)
        if kind is Value:
            return self.name(arg)
        if kind is tuple:
            return f"[{', '.join(map(self.arg, arg))}]"
        if kind is dict:
            return f"{{{', '.join(f'{key!r}: {self.arg(item)}' for key, item in arg.items())}}}"
        if kind is Graph:
            return f"<graph {arg.owner.subgraphs.index(arg)}>"
        if kind is Operator:
            return op_text(arg.target)
        if kind is Opaque:
            return json.dumps(arg.raw)
        return repr(arg) if kind is str else str(arg)

    def _definition(self, output: Arg) -> str:
        if type(output) is tuple:
            return f"[{', '.join(map(self._definition, output))}]"
        return f"{self.name(output)}: {self.type(output.type)}" if type(output) is Value else self.arg(output)

    def node(self, node: Node) -> str:
        args = ", ".join([f"{it.name}=" * bool(it.keyword) + self.arg(it.value) for it in node.arguments])
        if node.target == "output":
            return f"return {args}".rstrip()
        call = f"{op_text(node.target)}({args})"
        return f"{', '.join(map(self._definition, node.outputs))} = {call}" if node.results else call

    def header(self, subgraph: Graph) -> str:
        return f"{self.arg(subgraph)[1:-1]}({', '.join(map(self._definition, subgraph.inputs))}):"

    def data(self, data: Any) -> str:
        """JSON that may hold values."""
        return json.dumps(map_values(data, lambda value: f"%{self.name(value)}"), sort_keys=True, ensure_ascii=False)

    def remarks(self, node: Node, abridge: Abridge | None = None) -> dict[str, str]:
        """What a node carries besides its call: annotations, the user's tags, and fields of a newer schema."""
        found = {
            key: (abridge and abridge(key, map_values(data, self.name))) or self.data(data)
            for key, data in node.annotations.items()
        }
        if (custom := node.metadata.get("custom", "{}")) != "{}":
            found["custom"] = custom
        unknown = {key: entry for key, entry in node.unknown.items() if key not in _NODE_FIELDS}
        for argument in node.arguments:
            if argument.unknown and argument.unknown.keys() != {"kind"}:
                unknown[f"argument {argument.name}"] = argument.unknown
        return found | {"unknown fields": self.data(unknown)} if unknown else found

    def nodes(
        self, nodes: Iterable[Node], depth: int = 0, module: str | None = None, abridge: Abridge | None = None
    ) -> Iterator[str]:
        """Lines for some nodes, with their subgraphs. A comment marks each change of module."""
        indent = INDENT * depth
        for node in nodes:
            if node.module != module and node.target != "output":
                module = node.module
                yield f"{indent}# {module or '(top level)'}"
            yield indent + self.node(node)
            yield from (f"{indent}{INDENT}# {key}: {text}" for key, text in self.remarks(node, abridge).items())
            for subgraph in node.subgraphs:
                yield indent + INDENT + self.header(subgraph)
                yield from self.nodes([*subgraph.nodes(), subgraph.sink], depth + 2, module, abridge)


def op_text(target: str) -> str:
    return "edge." * target.startswith("executorch.") + op_of(target).removesuffix(".default")


def names_of(program: Program) -> Callable[[Value], str]:
    """A weight goes by its key in the state dict, after an @, and any other value by its own name."""
    weights: Mapping[Value, str] = {value: f"@{spec.target}" for value, spec in program.inputs.items() if spec.target}
    return lambda value: weights.get(value) or value.name


def dialect(program: Program) -> str:
    return " ".join(program.fields.get("verifiers", [])) or "ATEN"
