"""Rules: what an op, or a pattern of several, equals in plain tensor maths."""

from __future__ import annotations

import inspect
from bisect import insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from lowering.analysis.memory import Memory
from lowering.errors import CannotLower
from lowering.ir import ops
from lowering.ir.graph import Node
from lowering.ir.leaves import leaves_of
from lowering.ir.ops.lookup import RuleTable
from lowering.rewrite.patterns import Pattern

F = TypeVar("F", bound=Callable[..., Any])

# These change only the dtype or the place of the results, which the driver restores.
_IGNORABLE = frozenset(["out_int32", "layout", "device", "pin_memory", "memory_format", "non_blocking"])


class Match(NamedTuple):
    """A function that gives a node's results, and its arguments."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}
    inner: Sequence[Node] = ()  # the other nodes of a pattern, in graph order
    adjusts: bool = False  # it calls the same op in another form, so is of use only if that meets the objection


# Offers a match for a node, returns None if it has nothing to say, or raises `CannotLower` to say why not.
Matcher = Callable[[Node, Memory], Match | None]


def require(condition: object, reason: str) -> None:
    """In a rule, decline unless the condition holds. The driver then tries the next rule."""
    if not condition:
        raise CannotLower(reason)


class Rules:
    """A set of rules. A node is offered to patterns, then to its op's rules, then to the general matchers.

    A rule is traced, so it may branch on shapes and plain arguments but not on the values of tensors. With a
    keyword parameter `result_shape` or `result_dtype`, it is told that of the first result. Its results are
    cast to the dtypes of the node's. A node is offered to `first`, if given, before any of this set's rules.
    Those are users' rules, whose results are checked.
    """

    def __init__(self, first: Rules | None = None) -> None:
        self._first = first
        self._patterns: dict[int, RuleTable[Matcher]] = {}  # by their number of ops, then by the last
        self._by_op: RuleTable[Matcher] = RuleTable("rule", several=True)
        self._general: list[tuple[int, Matcher]] = []

    def rule(self, *names: Any) -> Callable[[F], F]:
        """Declare what these ops equal.

        The function takes the op's positional arguments in order, with defaults filled in, and its keyword-only
        ones by name. It may leave out arguments, and then applies only where those have their defaults.
        """

        def declare(function: F) -> F:
            parameters = inspect.signature(function).parameters
            self._by_op.add(lambda node, memory: _match_call(function, parameters, node), *names)
            return function

        return declare

    def pattern(self, *codes: Callable[..., Any]) -> Callable[[F], F]:
        """Declare what a piece of torch code equals. The function takes the code's parameters, by name."""

        def declare(function: F) -> F:
            for pattern in map(Pattern, codes):
                table = self._patterns.setdefault(pattern.size, RuleTable("pattern", several=True))
                table.add(_pattern_matcher(function, pattern), *pattern.last_ops)
            return function

        return declare

    def general(self, *, order: int = 0) -> Callable[[Matcher], Matcher]:
        """Declare a function that chooses a rule for any node. Those of a negative `order` go before the op's rules."""

        def declare(matcher: Matcher) -> Matcher:
            insort(self._general, (order, matcher), key=itemgetter(0))
            return matcher

        return declare

    def patterns(self) -> list[RuleTable[Matcher]]:
        """The longest first, so that a part of one is not taken before the whole."""
        return [self._patterns[size] for size in sorted(self._patterns, reverse=True)]

    def matchers_of(self, node: Node) -> Iterator[Matcher]:
        if self._first:
            yield from map(_distrust, self._first.matchers_of(node))
        yield from (matcher for order, matcher in self._general if order < 0)
        yield from self._by_op.find_all(node.op)
        yield from (matcher for order, matcher in self._general if order >= 0)


@cache
def _distrust(matcher: Matcher) -> Matcher:
    """Results of the wrong kind are a bug in a rule of ours, and a reason to refuse the node in a user's."""

    def match(node: Node, memory: Memory) -> Match | None:
        if (found := matcher(node, memory)) is None:
            return None
        shapes = tuple(value.tensor.shape if value.is_tensor else None for value in node.results)
        return found._replace(function=_call_and_check, args=(*found.args, shapes))

    return match


def _call_and_check(function: Callable[..., Any], args: Any, kwargs: Any, dtypes: Any, shapes: Any) -> list[Any]:
    from lowering.bridge.recorder import is_certain

    results = [leaf for leaf in leaves_of(function(*args, **kwargs)) if leaf is not None]
    name = f"its rule {function.__name__}"
    require(len(results) == len(shapes), f"{name} gives {len(results)} results, not {len(shapes)}")
    for result, shape in zip(results, shapes, strict=True):
        if shape is not None:
            require(hasattr(result, "shape"), f"{name} gives {type(result).__name__}, not a tensor")
            differs = result.dim() != len(shape) or any(
                is_certain(a != b) for a, b in zip(result.shape, shape, strict=True)
            )
            require(not differs, f"{name} gives the shape {list(result.shape)}, not {list(shape)}")
    return _call_and_cast(list, [results], {}, dtypes)


def _match_call(function: Callable[..., Any], parameters: Mapping[str, inspect.Parameter], node: Node) -> Match | None:
    given, schema = node.all_arguments(), ops.schema(node.op)
    keywords = [name for name, formal in schema.parameters.items() if formal.is_keyword_only] if schema else node.kwargs
    positional = [name for name in given if name not in keywords]
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        positional = positional[: kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    named = [name for name in keywords if name in parameters or inspect.Parameter.VAR_KEYWORD in kinds]
    for name in given:
        if name not in (*positional, *named, *_IGNORABLE) and not node.has_default(name):
            raise CannotLower(f"its rule takes no {name}")
    args, kwargs = [given[name] for name in positional], {name: given[name] for name in named}
    return match_of(function, node, args, kwargs | _told_of_result(parameters, node))


def _pattern_matcher(function: Callable[..., Any], pattern: Pattern) -> Matcher:
    parameters = inspect.signature(function).parameters

    def match(node: Node, memory: Memory) -> Match | None:
        if (found := pattern.find(node, memory)) is None:
            return None
        kwargs = {name: arg for name, arg in found.arguments.items() if name in parameters}
        return match_of(function, node, (), kwargs | _told_of_result(parameters, node))._replace(inner=found.nodes[:-1])

    return match


def _told_of_result(parameters: Mapping[str, inspect.Parameter], node: Node) -> dict[str, Any]:
    names = ("result_shape", "result_dtype")
    return {name: getattr(node.results[0].tensor, name.removeprefix("result_")) for name in names if name in parameters}


def match_of(function: Callable[..., Any], node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Match:
    """A call of a function, whose results are cast to the dtypes of the node's."""
    dtypes = tuple(value.tensor.dtype if value.is_tensor else None for value in node.results)
    return Match(function.__name__, _call_and_cast, (function, tuple(args), dict(kwargs), dtypes))


def adjustment(function: Callable[..., Any], node: Node, *args: Any) -> Match:
    """A call of `function(op, arguments, *args)`, with the node's arguments by name, that keeps the op."""
    arguments = {argument.name: argument.value for argument in node.arguments}
    return match_of(function, node, (node.op, arguments, *args), {})._replace(adjusts=True)


def _call_and_cast(function: Callable[..., Any], args: Any, kwargs: Any, dtypes: Sequence[Any]) -> list[Any]:
    results = [leaf for leaf in leaves_of(function(*args, **kwargs)) if leaf is not None]
    return [result if dtype is None else result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]
