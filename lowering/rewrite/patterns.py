"""Patterns over several ops, written as the torch code that they match.

    lambda x, weight: torch.matmul(x, weight.t()).relu()

A parameter matches any operand or literal, and the same one wherever it stands. An argument that the code leaves
out must have its default, unless the call ends in `...`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowering.analysis.memory import Memory
from lowering.ir import views
from lowering.ir.graph import Arg, Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _Call([f"aten.{name}"], args, kwargs)


class _Term:
    """Stands for a tensor while a pattern's code runs, and so records the calls that are made on it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Call:
        name = str(function) if function.__module__.startswith("torch._ops") else f"aten.{function.__name__}"
        return _Call([name], args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _method(name)(self, *args, **kwargs)

    __add__, __sub__, __mul__, __truediv__ = map(_method, ["add", "sub", "mul", "div"])
    __matmul__, __pow__, __neg__ = map(_method, ["matmul", "pow", "neg"])


@dataclass(eq=False)
class _Parameter(_Term):
    parameter: str


@dataclass(eq=False)
class _Call(_Term):
    names: Collection[str]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass(eq=False)
class _Relabelled(_Term):
    source: Any


def any_of(family: Collection[str], *args: Any, **kwargs: Any) -> Any:
    """In a pattern, a call of any of these ops."""
    return _Call(family, args, kwargs)


def relabelled(source: Any) -> Any:
    """In a pattern, a tensor after any number of ops that keep its elements and their order, such as reshapes."""
    return _Relabelled(source)


@dataclass
class Found:
    arguments: dict[str, Arg] = field(default_factory=dict)  # by the name of the code's parameter
    nodes: list[Node] = field(default_factory=list)  # the last is the one that gives the result


class Pattern:
    def __init__(self, code: Callable[..., Any]) -> None:
        self._last = code(*map(_Parameter, inspect.signature(code).parameters))
        if not isinstance(self._last, _Call):
            raise TypeError("a pattern returns the result of an op")
        self.last_ops, self.size = self._last.names, _count_calls(self._last)

    def find(self, node: Node, memory: Memory) -> Found | None:
        """The nodes before the last must serve only the match, and read memory that is not written meanwhile.

        Nor may they draw random numbers, since their work moves to the last node's place.
        """
        found = Found()
        if not _match_node(self._last, node, found, memory):
            return None
        given = {leaf for leaf in leaves_of(found.arguments) if type(leaf) is Value}
        for inner in found.nodes[:-1]:
            if effects.is_random(inner) or not given.isdisjoint(inner.results):
                return None
            if inner.annotations or any(value.mentions or value.uses.keys() - found.nodes for value in inner.results):
                return None
            if any(memory.is_written(value, after=inner, before=node) for value in inner.operands):
                return None
        return found


def _count_calls(term: Any) -> int:
    if isinstance(term, _Call):
        return 1 + _count_calls([*term.args, *term.kwargs.values()])
    if isinstance(term, _Relabelled):
        return _count_calls(term.source)
    return sum(map(_count_calls, term)) if isinstance(term, tuple | list) else 0


def _match_node(call: _Call, node: Node, found: Found, memory: Memory) -> bool:
    if node.op not in call.names and node.packet not in call.names:
        return False
    given = node.all_arguments()
    is_open = bool(call.args) and call.args[-1] is Ellipsis
    args = list(call.args[:-1] if is_open else call.args)
    if len(given) == 2 and type(node.arg(1, None)) is tuple and len(args) > 2:  # x.permute(0, 2, 1)
        args[1:] = [args[1:]]
    wanted = dict(zip(given, args, strict=False)) | dict(call.kwargs)
    if len(args) > len(given) or not wanted.keys() <= given.keys():
        return False
    if not is_open and not all(node.has_default(name) for name in given.keys() - wanted.keys()):
        return False
    if not all(_match(term, given[name], found, memory) for name, term in wanted.items()):
        return False
    if node not in found.nodes:
        found.nodes.append(node)
    return True


def _match(term: Any, arg: Arg, found: Found, memory: Memory) -> bool:
    if isinstance(term, _Parameter):
        return bool(found.arguments.setdefault(term.parameter, arg) == arg)
    if isinstance(term, _Call):
        node = arg.producer if type(arg) is Value else None
        return node is not None and len(node.results) == 1 and _match_node(term, node, found, memory)
    if isinstance(term, _Relabelled):
        return _match_relabelled(term.source, arg, found, memory)
    if isinstance(term, tuple | list):
        if type(arg) is not tuple or len(arg) != len(term):
            return False
        return all(_match(part, item, found, memory) for part, item in zip(term, arg, strict=True))
    return bool(term == arg) or str(term) == f"torch.{arg}"  # dtypes and layouts are named alike on both sides


def _match_relabelled(source: Any, arg: Arg, found: Found, memory: Memory) -> bool:
    """Relabellings of a parameter may have other users, and stay. Those of a matched call go with it."""
    passed = []
    while type(arg) is Value and arg.producer and views.is_relabelling(arg.producer):
        if memory.is_written(arg) or memory.is_written(arg.producer.operands[0]):  # a `view_copy` parts the two
            break
        passed.append(arg.producer)
        arg = arg.producer.operands[0]
    if not _match(source, arg, found, memory):
        return False
    if isinstance(source, _Call):
        found.nodes += [node for node in reversed(passed) if node not in found.nodes]
    return True
