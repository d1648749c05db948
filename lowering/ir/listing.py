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
        return show(self._rename_symbols(tree))

    def _rename_symbols(self, tree: Expr) -> Expr:
        if not isinstance(tree, Apply):
            return Symbol(self._symbol(tree.name)) if isinstance(tree, Symbol) else tree
        args = list(map(self._rename_symbols, tree.args))
        if tree.function in _COMMUTATIVE:  # SymPy orders these by the names of their symbols
            is_product = tree.function == "Mul"
            args.sort(
                key=lambda arg: (isinstance(arg, int | float) != is_product, show(arg).startswith("-"), show(arg))
            )
        return Apply(tree.function, tuple(args))

    def size(self, size: Any) -> str:
        return self.expression(size.tree) if type(size) is Sym else str(size)

    def type(self, value_type: Type) -> str:
        """Strides and the sizes at the sample inputs are left out: they follow from the inputs."""
        if (known := self._types.get(id(value_type))) is None:
            known = self._types[id(value_type)] = value_type, self._spell_type(value_type)
        return known[1]

    def _spell_type(self, value_type: Type) -> str:
        if isinstance(value_type, ScalarType):
            return f"{value_type.kind}({self.size(value_type.value)})"
        if not isinstance(value_type, TensorType):
            return str(value_type)
        words = [f"{value_type.dtype}[{', '.join(map(self.size, value_type.shape))}]"]
        words += [str(trait) for trait in (value_type.device, value_type.layout) if trait not in (CPU, Layout.strided)]
        return " ".join([*words, value_type.unknown.decode()] if value_type.unknown else words)

    def stored_type(self, value_type: Type) -> str:
        """The type of an input or weight, with its strides unless it is contiguous."""
        if not isinstance(value_type, TensorType) or value_type.is_contiguous:
            return self.type(value_type)
        return f"{self.type(value_type)} strides [{', '.join(map(self.size, value_type.strides))}]"

    def arg(self, arg: Arg) -> str:
        arg_class = type(arg)
        if arg_class is Value:
            return self.name(arg)
        if arg_class is tuple:
            return f"[{', '.join(map(self.arg, arg))}]"
        if arg_class is dict:
            return f"{{{', '.join(f'{key!r}: {self.arg(item)}' for key, item in arg.items())}}}"
        if arg_class is Graph:
            return f"<graph {arg.owner.subgraphs.index(arg)}>"
        if arg_class is Operator:
            return op_text(arg.target)
        if arg_class is Opaque:
            return json.dumps(arg.raw)
        return repr(arg) if arg_class is str else str(arg)

    def _definition(self, output: Arg) -> str:
        if type(output) is tuple:
            return f"[{', '.join(map(self._definition, output))}]"
        return f"{self.name(output)}: {self.type(output.type)}" if type(output) is Value else self.arg(output)

    def node(self, node: Node) -> str:
        args = ", ".join([(f"{arg.name}=" if arg.keyword else "") + self.arg(arg.value) for arg in node.arguments])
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
    return ("edge." if target.startswith("executorch.") else "") + op_of(target).removesuffix(".default")


def names_of(program: Program) -> Callable[[Value], str]:
    """A weight goes by its key in the state dict, after an @, and any other value by its own name."""
    weights: Mapping[Value, str] = {value: f"@{spec.target}" for value, spec in program.inputs.items() if spec.target}
    return lambda value: weights.get(value) or value.name


def dialect(program: Program) -> str:
    return " ".join(program.fields.get("verifiers", [])) or "ATEN"
