"""How a program failed, and whether two failures are the same one."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple

from lowering.errors import Site

Kind = Literal["refused", "crashed", "hung", "wrong", "failed"]  # the last is of a command
_OP = re.compile(r"\b(?:aten|prims|quantized_decomposed|torchao)(?:\.|::)(\w+)")
_OPENING_WORDS = 3


class Fault(NamedTuple):
    kind: Kind
    line: str  # the one that matters, of all that was said
    stage: str = ""  # what was being done, such as converting
    site: Site | None = None  # a guess at the node

    def __str__(self) -> str:
        return f"{self.stage}: {self.line}" if self.stage else self.line

    def is_like(self, first: Fault) -> bool:
        """A smaller program gives other names and numbers in a message, and may have fewer of the ops that it lists."""
        if (self.kind, self.stage) != (first.kind, first.stage):
            return False
        if self.kind != "refused":
            return True
        is_about_same_ops = set(_OP.findall(self.line)) <= set(_OP.findall(first.line))
        return is_about_same_ops and _opening(self.line) == _opening(first.line)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "message": str(self)}


def _opening(line: str) -> list[str]:
    return [word for word in line.split() if word.rstrip(":,").isalpha()][:_OPENING_WORDS]
