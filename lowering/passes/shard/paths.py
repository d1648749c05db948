"""What a plan's patterns can name: modules, weights and inputs."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from lowering.analysis.structure.scopes import split_path
from lowering.errors import suggestion
from lowering.ir import signature
from lowering.ir.graph import Node, Value
from lowering.ir.program import Data, Program
from lowering.passes.shard.layers import Layers

_WILD = re.compile(r"[*?\[]")
Words = tuple[str, ...]


@dataclass
class Named:
    """All that has one path."""

    path: Words
    tensors: dict[Value, None] = field(default_factory=dict)  # a weight and those tied to it, or an input
    layers: list[Node] = field(default_factory=list)  # of a module: its own calls that apply a weight
    weights: dict[Value, None] = field(default_factory=dict)  # of a module: its weights, and those below it
    own_weight: Named | None = None  # of a module


class Paths:
    def __init__(self, program: Program, layers: Layers) -> None:
        self._named: dict[Words, Named] = {}
        self._by_end: dict[str, list[Named]] = {}
        self._twins: dict[Any, list[Value]] = {}
        self._program = program
        weights = [value for value in program.weight_inputs if value.is_tensor]
        for value in weights:
            self._twins.setdefault(self._identity(value), []).append(value)
        for value in weights:
            self._add_weight(split_path(program.inputs[value].target), value)
        for value, path in zip(program.user_inputs, signature.input_paths(program), strict=True):
            if value.is_tensor:
                self._at((value.name,)).tensors[value] = self._at(tuple(map(str, path))).tensors[value] = None
        for called in dict.fromkeys(module.path for node in program.graph.walk() for module in node.modules):
            self._at(split_path(called))
        for layer in layers.by_step.values():
            module = split_path(layer.step.node.module)
            self._at(module).layers.append(layer.step.node)
            # A frozen quantized weight has lost its name to an unused float one, and a tied one may go by another's.
            if module and len(self._at(module).layers) == 1:
                named = self._at((*module, "weight"))
                if not any(value.uses for value in named.tensors):
                    named.tensors.clear()
                    self._add_weight(named.path, layer.weight)

    def _identity(self, value: Value) -> Any:
        weight = self._program.weights[self._program.inputs[value].target]
        return Data(value.tensor, weight.blob).identity

    def _add_weight(self, path: Words, value: Value) -> None:
        twins = dict.fromkeys(self._twins[self._identity(value)])
        self._at(path).tensors.update(twins)
        for length in range(1, len(path)):
            self._at(path[:length]).weights.update(twins)
        if path[-1:] == ("weight",):
            self._at(path[:-1]).own_weight = self._at(path)

    def _at(self, path: Words) -> Named:
        if path not in self._named:
            self._named[path] = Named(path)
            self._by_end.setdefault("".join(path[-1:]), []).append(self._named[path])
        return self._named[path]

    def matching(self, pattern: str) -> list[Named]:
        """A pattern matches the end of a path. `*` stands for one name, or for a part of one."""
        words = split_path(pattern.removeprefix("**."))
        if not words:
            return []
        found = self._named.values() if _WILD.search(words[-1]) else self._by_end.get(words[-1], [])
        ends = ((named, named.path[-len(words) :]) for named in found)
        return [named for named, end in ends if len(end) == len(words) and all(map(fnmatchcase, end, words))]

    def owner_of(self, named: Named) -> Named:
        """The module whose `weight` this is; or else the same."""
        return self._named[named.path[:-1]] if named.tensors and named.path[1:][-1:] == ("weight",) else named

    def near(self, pattern: str) -> str:
        """A hint with the nearest patterns that do match."""
        words = split_path(pattern)
        is_general = "*" in words
        paths = {tuple("*" if is_general and word.isdecimal() else word for word in path): None for path in self._named}
        ends = (".".join(path[-len(words) :]) for path in paths if path)
        return suggestion(pattern, ends) or suggestion("".join(words[-1:]), self._by_end)
