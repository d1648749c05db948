"""Two programs side by side: which inputs, weights, nodes and symbols correspond, and one spelling for both."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from lowering.ir.call_text import input_names
from lowering.ir.graph import Value
from lowering.ir.listing import Listing, names_of
from lowering.ir.program import InputKind, Program
from lowering.ir.types import Type, sizes_in
from lowering.tools.diff.matching import Matching

T = TypeVar("T")


class Alignment:
    """What the two share is spelt with the new program's names, so equal text means equal things.

    A name that only the old program has gets a prime where the new one uses it for something that they share.
    """

    def __init__(self, old: Program, new: Program) -> None:
        self.old, self.new = old, new
        self.matching = Matching()
        self.weights = _pair_weights(old, new)  # the new key, by the old
        self._join_inputs()
        self.matching.match(old.graph, new.graph)
        self._symbols = self._pair_symbols()
        self._new_name, self._old_name = names_of(new), names_of(old)
        self._taken: set[str] | None = None
        self.spell_old, self.spell_new = Listing(self._name, self._symbol), Listing(self._new_name)

    def _join_inputs(self) -> None:
        old, new, join = self.old, self.new, self.matching.join
        paths = input_names(old) | input_names(new)
        types = Listing(str, lambda symbol: "?")
        rules: list[Callable[[Value], Hashable]] = [paths.get, lambda value: types.type(value.type)]
        if len(old.user_inputs) == len(new.user_inputs):
            rules[1] = lambda value: 0
        for pair in pair_by_keys(old.user_inputs, new.user_inputs, rules):
            join(*pair)
        targets = {value: self.weights.get(old.inputs[value].target) for value in old.weight_inputs}
        targets |= {value: new.inputs[value].target for value in new.weight_inputs}
        for pair in pair_by_keys(old.weight_inputs, new.weight_inputs, [targets.get]):
            join(*pair)
        for pair in zip(tokens(old), tokens(new), strict=False):
            join(*pair)

    def _pair_symbols(self) -> dict[str, str]:
        """Symbols correspond where they are the only unknown in two sizes that stand in the same place."""
        found: dict[str, str] = {}
        taken: set[str] = set()
        seen: set[tuple[int, int]] = set()
        for graph in self.new.graph.graphs():
            for value in graph.values():
                if (other := self.matching.values.get(value)) and (key := (id(other.type), id(value.type))) not in seen:
                    seen.add(key)
                    for ours, theirs in zip(_symbols_of(other.type), _symbols_of(value.type), strict=False):
                        ours, theirs = ours - found.keys(), theirs - taken
                        if len(ours) == len(theirs) == 1:
                            found[min(ours)] = min(theirs)
                            taken |= theirs
        return found

    def _symbol(self, symbol: str) -> str:
        return self._symbols.get(symbol) or (f"{symbol}'" if symbol in self._symbols.values() else symbol)

    def _name(self, value: Value) -> str:
        if partner := self.matching.values.get(value):
            return self._new_name(partner)
        if self._taken is None:
            values = (value for graph in self.new.graph.graphs() for value in graph.values())
            self._taken = {self._new_name(value) for value in values if value in self.matching.values}
        name = self._old_name(value)
        return f"{name}'" if name in self._taken else name


def _symbols_of(value_type: Type) -> list[frozenset[str]]:
    return [getattr(size, "symbols", frozenset()) for size in sizes_in(value_type)]


def tokens(program: Program) -> list[Value]:
    return [value for value in program.graph.inputs if program.inputs[value].kind is InputKind.TOKEN]


def pair_by_keys(olds: Sequence[T], news: Sequence[T], rules: Iterable[Callable[[T], Hashable]]) -> list[tuple[T, T]]:
    """Pair items with equal keys, in order, by one rule after another. The key None matches nothing."""
    pairs = []
    for rule in rules:
        if not olds or not news:
            break
        waiting: dict[Hashable, list[T]] = {}
        for item in reversed(olds):
            waiting.setdefault(rule(item), []).append(item)
        waiting.pop(None, None)
        found = [(queue.pop(), item) for item in news if (queue := waiting.get(rule(item)))]
        done = {item for pair in found for item in pair}
        olds, news = ([item for item in items if item not in done] for items in (olds, news))
        pairs += found
    return pairs


def _pair_weights(old: Program, new: Program) -> dict[str, str]:
    """By name, then by contents. Export numbers its constants as it meets them, so their contents come first."""
    weights = {(side, key): weight for side, model in enumerate((old, new)) for key, weight in model.weights.items()}

    def contents(key: tuple[int, str]) -> Hashable:
        weight = weights[key]
        return weight.type and (weight.type.dtype, weight.type.shape), weight.blob.size, weight.blob.crc or weight.blob

    rules: list[Callable[[tuple[int, str]], Hashable]] = [
        lambda key: (key[1], contents(key) if weights[key].is_constant else 0),
        lambda key: contents(key) if weights[key].is_constant else None,
        lambda key: key[1],
        contents,
    ]
    olds, news = ([key for key in weights if key[0] == side] for side in (0, 1))
    return {ours[1]: theirs[1] for ours, theirs in pair_by_keys(olds, news, rules)}
