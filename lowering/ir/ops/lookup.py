"""From an op to its rules."""

from __future__ import annotations

from typing import Generic, TypeVar

R = TypeVar("R")


class RuleTable(Generic[R]):
    """Rules by overload or packet. `what` names them in messages: "complex", for "a complex rule"."""

    def __init__(self, what: str, *, several: bool = False) -> None:
        self._what = what
        self._several = several
        self._rules: dict[str, list[R]] = {}

    def add(self, rule: R, *ops: object) -> None:
        """Each op is a name, an overload or packet of torch's, or a family. On an error, nothing is added."""
        names = sorted({name for op in ops for name in _names_in(op)})
        for name in names:
            if "." not in name or not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f"a {self._what} rule is for ops such as aten.add, not for {name!r}")
            if name in self._rules and not self._several:
                raise ValueError(f"{name} already has a {self._what} rule")
        for name in names:
            self._rules.setdefault(name, []).append(rule)

    def find(self, op: object) -> R | None:
        """The first of `find_all`."""
        rules = self.find_all(op)
        return rules[0] if rules else None

    def find_all(self, op: object) -> list[R]:
        """An overload's own rules, then its packet's, each in the order in which they were added."""
        name = _name_of(op)
        packet = name.rpartition(".")[0]  # of a packet, this is a namespace, which has no rules
        return [*self._rules.get(name, ()), *self._rules.get(packet, ())]


def _name_of(op: object) -> str:
    return str(op).removeprefix("torch.ops.").replace("::", ".")


def _names_in(op: object) -> list[str]:
    # Not any iterable: a name is one, and so is a packet of torch's.
    return [_name_of(member) for member in op] if isinstance(op, frozenset | set | tuple | list) else [_name_of(op)]
