"""The tree of modules, rebuilt from the nodes' module stacks and the weights' names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from lowering.ir.graph import Node, Value
from lowering.ir.ops.families import QUANTIZING_PREFIXES
from lowering.ir.origins import Module
from lowering.ir.paths import common_module
from lowering.ir.program import Program
from lowering.ir.subgraphs import WRAPPERS

# Strict export spells a block of `self.layers[2:]` as `layers.slice(2, None, None).0`.
_SLICE = re.compile(r"slice\((\d+|None), (?:-?\d+|None), (\d+|None)\)\.(?:_modules\.)?(\d+)")


@dataclass(eq=False, repr=False)
class Scope:
    """A module. One that is never called, such as a `ModuleList`, has no class name."""

    path: str
    parent: Scope | None = None
    class_name: str = ""  # without its package
    children: dict[str, Scope] = field(default_factory=dict)  # by attribute name, in the order of first call
    nodes: list[Node] = field(default_factory=list)  # those that its own `forward` made
    weights: list[Value] = field(default_factory=list)  # those that it holds itself
    kinds: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def lineage(self) -> Iterator[Scope]:
        """This module, then each that holds it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def walk(self) -> Iterator[Scope]:
        """This module and all below it, each before its children."""
        pending = [self]
        while pending:
            yield (scope := pending.pop())
            pending += reversed(scope.children.values())

    def holds(self, kind: str) -> bool:
        """Whether a module below this one is of the kind."""
        return any(kind in scope.kinds for scope in self.walk() if scope is not self)

    def __repr__(self) -> str:
        return f"<{self.path}: {self.class_name}>"


class Scopes:
    """The modules of a program as it is now. It can still be asked about nodes that are added later."""

    def __init__(self, program: Program) -> None:
        self.root = Scope("")
        self.by_path = {"": self.root}
        self._callers: dict[tuple[Module, ...], tuple[Scope, ...]] = {}
        self._placed: dict[Node, tuple[Scope, ...]] = {}  # nodes for which export recorded no module
        nodes = list(program.graph.walk())
        for node in nodes:  # in the order of the calls, which becomes that of the children
            self.callers(node)
            if node.op.startswith("higher_order.") and node.op not in WRAPPERS and node.graph is program.graph:
                self._place_by_weights(node, program)
        for node in reversed(nodes):
            if node.op.startswith(QUANTIZING_PREFIXES) and not node.module:
                self._place_by_neighbours(node)
        for node in nodes:
            self.of(node).nodes.append(node)
        for value in program.weight_inputs:
            self._at(program.inputs[value].target.rpartition(".")[0]).weights.append(value)

    def _place_by_weights(self, node: Node, program: Program) -> None:
        """The branches of a `cond` do not say which modules they call, but their weights do."""
        targets = [program.inputs[value].target for value in node.operands if program.weight_of(value)]
        path = common_module(target.rpartition(".")[0] for target in targets)
        if path and path.startswith(f"{node.module}." if node.module else ""):
            unplaced = [
                inner for graph in node.subgraphs for inner in graph.walk() if inner.module in ("", node.module)
            ]
            self._placed |= dict.fromkeys([node, *unplaced], (*self.callers(node), self._at(path)))

    def _place_by_neighbours(self, node: Node) -> None:
        """A Q/DQ node that a quantizer inserted belongs to the module that reads it, or else to the one before."""
        around = [
            *(user for value in node.results for user in value.uses),
            *(value.producer for value in node.operands),
        ]
        if host := next((other for other in around if other is not None and self.of(other) is not self.root), None):
            self._placed[node] = self.callers(host)

    def callers(self, node: Node) -> tuple[Scope, ...]:
        """The modules whose `forward` was running, outermost first."""
        if (found := self._placed.get(node) or self._callers.get(node.modules)) is None:
            # Strict export also lists global modules, as `G['name']`. They are no part of the model.
            modules = [module for module in node.modules if not module.path.startswith("G[")]
            found = self._callers[node.modules] = tuple(self._at(plain_path(module.path)) for module in modules)
            for scope, module in zip(found, modules, strict=True):
                scope.class_name = scope.class_name or module.class_name.rpartition(".")[2]
        return found

    def runs_in(self, scope: Scope, node: Node) -> bool:
        return any(scope in caller.lineage() for caller in self.callers(node))

    def of(self, node: Node) -> Scope:
        return callers[-1] if (callers := self.callers(node)) else self.root

    def _at(self, path: str) -> Scope:
        if path in self.by_path:
            return self.by_path[path]
        scope = self.root
        for name in path.split("."):
            if name not in scope.children:
                child = scope.children[name] = Scope(f"{scope.path}.{name}" if scope.path else name, scope)
                self.by_path.setdefault(child.path, child)
            scope = scope.children[name]
        return scope


def plain_path(path: str) -> str:
    """A module's path as `named_modules` spells it."""

    def index(match: re.Match[str]) -> str:
        start, step = (default if text == "None" else int(text) for text, default in ((match[1], 0), (match[2], 1)))
        return str(start + step * int(match[3]))

    return _SLICE.sub(index, path) if "slice(" in path else path


_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_module", "base_layer")


def split_path(path: str) -> tuple[str, ...]:
    """Its names, without those of wrappers."""
    return tuple(word for word in plain_path(path).split(".") if word and word not in _WRAPPERS)
