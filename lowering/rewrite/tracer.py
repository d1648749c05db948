"""Splice rules into a graph. A rule is a plain torch function, traced once for each signature."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from lowering.analysis.liveness import symbols_in
from lowering.bridge.fakes import Fakes
from lowering.bridge.recorder import Recorder, Slot, Step, Template
from lowering.bridge.shapes import FRESH_FROM
from lowering.errors import CannotLower, LoweringError, Problem, first_line
from lowering.ir.expressions import Expr, Sym, Symbol
from lowering.ir.graph import Arg, Graph, Node, Value
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.program import Data, Program
from lowering.ir.sizes import Sizes
from lowering.ir.subgraphs import capture
from lowering.ir.types import TensorType, Type, expressions_in, map_expressions, sizes_in

_FRESH = re.compile(rf"(u|zuf)\d{{{len(str(FRESH_FROM))},}}")


class TraceError(CannotLower):
    """A rule could not be traced for these operands. The graph is unchanged."""


class Tracer:
    """Rules are memoised by identity: pass module-level functions, and what varies as arguments.

    Arguments are values, literals of the IR, `Sym`s, and tuples (named ones too), lists and dicts of these.
    The rule receives fake tensors and torch's literals. It may branch on a size only where the answer is
    the same for all valid inputs. After `replace`, call `strides.settle`.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.added: set[Node] = set()
        self.restrided: dict[Value, TensorType] = {}  # new values, with the type that their users were given
        self.sizes = Sizes()
        self._fakes: Fakes | None = None
        self._templates: dict[Any, tuple[Template, frozenset[str]] | TraceError] = {}
        self._tables: dict[Any, Data] = {}
        self._constants: dict[tuple[TensorType, bytes], Value] = {}
        self._constant_of: dict[Data, Value] = {}
        self._shared: dict[tuple[Graph, str, Any], Node] = {}
        self._free_numbers: Any = None

    @property
    def fakes(self) -> Fakes:
        if self._fakes is None:
            self._fakes = Fakes(self.program)
        return self._fakes

    @property
    def constants(self) -> Collection[Value]:
        """The weights that rules added."""
        return self._constants.values()

    def call(
        self,
        rule: Callable[..., Any],
        *args: Any,
        before: Node,
        like: Node | None = None,
        kwargs: dict[str, Any] | None = None,
        share: bool = False,
        expect: Sequence[Type | None] = (),
    ) -> Any:
        """Insert what `rule(*args, **kwargs)` does, and return its result with values for tensors.

        New nodes take the module path and source line of `like`, or else of `before`. With `share`, a pure op
        that an earlier shared call made is used again: for calls made in graph order, on memory that is never
        written. `expect` has a type for each result, from which data-dependent sizes take their names.
        """
        template, fresh, operands = self._template(rule, args, kwargs or {})
        graph = before.graph
        assert graph is not None
        values: dict[int, Arg] = dict(enumerate(operands))
        for slot, name, data in template.constants:
            values[slot.index] = capture(graph, self.constant(name, data))
        names = self._name_symbols(template, fresh, expect) if fresh else {}

        def resolve(leaf: Any) -> Arg:
            if type(leaf) is Slot:
                return values[leaf.index]
            if type(leaf) is Sym:
                return self.sizes.value(leaf.substitute(names), before, list(values.values()))
            return leaf

        share = share and not fresh and all(step.is_pure or not step.returns for step in template.steps)
        for step in template.steps:
            node = self._emit(step, resolve, names, before, like or before, share)
            slots = [slot for slot in leaves_of(step.returns) if slot]
            values.update(zip((slot.index for slot in slots), node.results, strict=True))
        return map_leaves(template.result, resolve)

    def infer(self, rule: Callable[..., Any], *args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        """The rule's result with types for tensors, or None for one that depends on data. Inserts nothing."""
        template, fresh, _ = self._template(rule, args, kwargs or {})

        def describe(leaf: Any) -> Any:
            if type(leaf) is not Slot:
                return leaf
            return None if any(size.symbols & fresh for size in expressions_in(leaf.type)) else leaf.type

        return map_leaves(template.result, describe)

    def replace(self, node: Node, rule: Callable[..., Any], *args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        """Replace a node by a rule that gives the same results. With no arguments, it takes the node's."""
        if not args and kwargs is None:
            args, kwargs = node.args, node.kwargs
        result = self.call(rule, *args, before=node, kwargs=kwargs, expect=[it.type for it in node.results])
        new = [leaf for leaf in leaves_of(result) if leaf is not None]
        for old, value in zip(node.results, new, strict=bool(node.results)):
            self.substitute(old, value)
        assert node.graph is not None
        node.graph.remove(node)
        return result

    def substitute(self, old: Value, new: Arg) -> None:
        """Make the users of `old` take `new`, which has the same dtype and shape and may have other strides."""
        if type(new) is Value and old.is_tensor:
            was, now = old.tensor, new.tensor
            sizes = zip(was.shape, now.shape, strict=False)
            if (was.dtype, was.rank) != (now.dtype, now.rank) or any(
                type(a) is type(b) is int and a != b for a, b in sizes
            ):
                raise AssertionError(f"a rule gave {now} for {old!r}")
            if new.producer in self.added and was.shape != now.shape:
                new.type = replace(now, shape=was.shape)
            if not was.lies_like(now):
                self.restrided.setdefault(new, was)
        old.replace_uses(new)

    def constant(self, name: str, data: Data) -> Value:
        """A weight with these contents. Equal ones are shared."""
        from hashlib import sha256

        if data not in self._constant_of:
            key = (data.type, sha256(data.blob.read()).digest())
            if key not in self._constants:
                self._constants[key] = self.program.add_weight(name, data)
            self._constant_of[data] = self._constants[key]
        return self._constant_of[data]

    def _template(self, rule: Any, args: Any, kwargs: Any) -> tuple[Template, frozenset[str], list[Value]]:
        slots: dict[Value, Slot] = {}

        def abstract(leaf: Any) -> Any:
            return slots.setdefault(leaf, Slot(len(slots), leaf.type)) if type(leaf) is Value else leaf

        args, kwargs = map_leaves((args, kwargs), abstract)
        key = (rule, _key((args, kwargs)))
        if key not in self._templates:
            try:
                template = Recorder(self.fakes, self._tables).record(rule, list(slots.values()), args, kwargs)
                self._templates[key] = template, _fresh_symbols(template)
            except LoweringError as error:
                self._templates[key] = TraceError(error.message, hint=error.hint)
            except (RuntimeError, ValueError, IndexError) as error:  # how torch's kernels refuse their operands
                self._templates[key] = failure = TraceError(first_line(error))
                failure.__cause__ = error
        found = self._templates[key]
        if isinstance(found, TraceError):
            raise found
        return *found, list(slots)

    def _name_symbols(
        self, template: Template, fresh: frozenset[str], expect: Sequence[Type | None]
    ) -> dict[str, Expr]:
        names: dict[str, Expr] = {}
        results = [leaf.type for leaf in leaves_of(template.result) if type(leaf) is Slot]
        for kind, wanted in zip(results, expect, strict=False):
            for size, target in zip(sizes_in(kind), sizes_in(wanted), strict=False):
                if isinstance(size, Sym) and size.name in fresh:
                    names.setdefault(size.name, target.tree if isinstance(target, Sym) else target)
        if self._free_numbers is None:
            taken = symbols_in(self.program) | set(self.program.ranges)
            self._free_numbers = (n for n in count() if not {f"u{n}", f"zuf{n}"} & taken)
        for old in sorted(fresh - names.keys()):
            new = f"{old.rstrip('0123456789')}{next(self._free_numbers)}"
            names[old] = Symbol(new, (("integer", True),) if new[0] == "u" else ())
            self.program.ranges[new] = self.fakes.shapes.range_of(old)
        return names

    def _emit(
        self, step: Step, resolve: Callable[[Any], Arg], names: dict[str, Expr], before: Node, like: Node, share: bool
    ) -> Node:
        graph = before.graph
        assert graph is not None
        arguments = [it._replace(value=map_leaves(it.value, resolve)) for it in step.arguments]
        key = (graph, step.op, _key([it[:2] for it in arguments])) if share and step.is_pure else None
        if key and (earlier := self._shared.get(key)) and earlier.graph is graph:
            return earlier

        def kind(slot: Slot | None) -> Type | None:
            if slot is None:
                return None
            return map_expressions(slot.type, lambda size: size.substitute(names)) if names else slot.type

        returns = map_leaves(step.returns, kind)
        single = len(returns) == 1 and isinstance(returns[0], Type)
        node = graph.add(step.op, arguments, returns[0] if single else returns, before=before, like=like)
        self.added.add(node)
        if key:
            self._shared[key] = node
        return node


def at(node: Node, error: LoweringError) -> Problem:
    """Say of which node an error is."""
    return Problem(f"{node.site.op}: {error.message}", node.site)


def _key(tree: Any) -> Any:
    """Hashable, and telling apart what Python takes for equal: 1, 1.0 and True; 0.0 and -0.0."""
    if isinstance(tree, dict):
        return dict, _key(tuple(tree.items()))
    if isinstance(tree, tuple | list):
        return type(tree), *map(_key, tree)
    return (type(tree), repr(tree)) if isinstance(tree, bool | float | complex) else tree


def _fresh_symbols(template: Template) -> frozenset[str]:
    slots = (slot for step in template.steps for slot in leaves_of(step.returns) if slot)
    symbols = {symbol for slot in slots for size in expressions_in(slot.type) for symbol in size.symbols}
    return frozenset(filter(_FRESH.fullmatch, symbols))
