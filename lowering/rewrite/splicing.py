"""Copy a rule's template into a graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from lowering.analysis.liveness import symbols_in
from lowering.ir.expressions import Expr, Sym, Symbol
from lowering.ir.graph import Arg, Graph, Node, Value, map_values
from lowering.ir.leaves import leaves_of, map_leaves, strict_key
from lowering.ir.sizes import Sizes
from lowering.ir.subgraphs import capture
from lowering.ir.types import Type, map_expressions, sizes_in

if TYPE_CHECKING:
    from lowering.bridge.recorder import Template
    from lowering.rewrite.editor import Editor


class Splicer:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._sizes = Sizes()
        self._shared: dict[tuple[Graph, str, Any], Node] = {}

    def splice(
        self,
        template: Template,
        operands: Sequence[Value],
        before: Node,
        like: Node,
        share: bool,
        expect: Sequence[Type | None],
    ) -> Any:
        """See `Editor.call`."""
        graph = before.graph
        assert graph is not None
        values: dict[Value, Value] = dict(zip(template.graph.inputs, operands, strict=True))
        for value, (name, data) in template.constants.items():
            values[value] = capture(graph, self._editor.constant(name, data))
        names = self._name_symbols(template, expect) if template.fresh else {}

        def resolve(leaf: Any) -> Arg:
            if type(leaf) is Value:
                return values[leaf]
            if type(leaf) is Sym:
                return self._sizes.value(leaf.substitute(names), before, list(values.values()))
            return leaf

        def type_of(value: Value) -> Type:
            return map_expressions(value.type, lambda size: size.substitute(names)) if names else value.type

        share = share and not template.fresh and not any(node.outputs for node in template.impure)
        for node in template.graph.nodes():
            arguments = [argument._replace(value=map_leaves(argument.value, resolve)) for argument in node.arguments]
            key = None
            if share and node not in template.impure:
                key = (graph, node.op, strict_key([argument[:2] for argument in arguments]))
            copy = self._shared.get(key) if key else None
            if copy is None or copy.graph is not graph:
                returns = map_values(node.outputs, type_of)
                is_single = len(returns) == 1 and isinstance(returns[0], Type)
                copy = graph.add(node.op, arguments, returns[0] if is_single else returns, before=before, like=like)
                self._editor.added.add(copy)
                if key:
                    self._shared[key] = copy
            values.update(zip(node.results, copy.results, strict=True))
        return map_leaves(template.result, resolve)

    @cached_property
    def _free_numbers(self) -> Iterator[int]:
        program = self._editor.program
        taken = symbols_in(program) | set(program.ranges)
        return (number for number in count() if not {f"u{number}", f"zuf{number}"} & taken)

    def _name_symbols(self, template: Template, expect: Sequence[Type | None]) -> dict[str, Expr]:
        """A size that depends on data takes the name that it has in `expect`, or else a new one."""
        names: dict[str, Expr] = {}
        results = [leaf.type for leaf in leaves_of(template.result) if type(leaf) is Value]
        for given, wanted in zip(results, expect, strict=False):
            for size, target in zip(sizes_in(given), sizes_in(wanted), strict=False):
                if isinstance(size, Sym) and size.name in template.fresh:
                    names.setdefault(size.name, target.tree if isinstance(target, Sym) else target)
        numbers = self._free_numbers
        for old in sorted(template.fresh - names.keys()):
            new = f"{old.rstrip('0123456789')}{next(numbers)}"
            names[old] = Symbol(new, (("integer", True),) if new[0] == "u" else ())
            self._editor.program.ranges[new] = self._editor.tracer.fakes.shapes.range_of(old)
        return names
